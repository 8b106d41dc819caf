"""Whole conversations against transformers: the same ids in, and the same text out."""

import base64
import codecs
import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast, pipeline

from tests.engine.helpers import (
    EOS,
    IM_END,
    TEMPLATE,
    byte_tokenizer,
    greedy,
    save_talker,
    script,
    sentencepiece_tokenizer,
    spell,
    user,
)
from tests.models.tiny import save_tiny
from warploom import LLM, InputError
from warploom.engine.text import tokenizer as ours

INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
# As reasoning models have it: earlier reasoning is dropped, and the next is opened.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}</think>{{ m.content.split('</think>')[-1] }}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>"
)
KEEPS_THINKING = TEMPLATE + "<think>"


def assistant(content):
    return [{"role": "assistant", "content": content}]


def their_ids(theirs, messages):
    return theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("template", [TEMPLATE, INST, THINKING], ids=["chatml", "inst", "thinking"])
@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_three_turns_agree_with_the_pipeline(tmp_path, make, template):
    theirs = make(template)
    theirs.add_tokens(["<think>", "</think>"])
    model = save_tiny(tmp_path, vocab_size=len(theirs), max_position_embeddings=1024)
    # Only words and marks are drawn. transformers spoils whole characters beside stray bytes.
    words = [id for id in range(len(theirs)) if theirs.decode([id]).strip(" </>").isalpha()]
    rare = [id for id in range(len(theirs)) if id not in words or len(theirs.decode([id])) < 2]
    model.lm_head.weight[rare] *= 0.3
    model.lm_head.weight[[id for id in rare if id not in words]] = 0
    model.save_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path)
    llm, chat = LLM(tmp_path, "cpu"), pipeline("text-generation", str(tmp_path), device="cpu")
    messages = []
    for question in ("Hello world €", " Hi\n", "user 语"):
        messages += user(question)
        assert llm.tokenizer.encode_chat(messages) == their_ids(chat.tokenizer, messages)
        [expected] = chat(messages, max_new_tokens=12, do_sample=False, eos_token_id=EOS)
        answer = llm.chat(messages, greedy(12))
        assert "".join(piece.text for piece in llm.stream(messages, greedy(12))) == answer.text
        messages = expected["generated_text"]
        if template == THINKING:
            reasoning, _, text = messages[-1]["content"].partition("</think>")
            assert (answer.reasoning.strip(), answer.text) == (reasoning.removeprefix("<think>").strip(), text.lstrip())
        else:
            assert answer.message == messages[-1]


def test_an_answer_starts_a_text_and_a_raw_prompt_is_continued(tmp_path, monkeypatch):
    theirs = sentencepiece_tokenizer(INST)
    save_tiny(tmp_path, vocab_size=len(theirs))
    script(monkeypatch, theirs.convert_tokens_to_ids(["▁Hello", "▁world"]))
    llm = LLM(tmp_path, "cpu", tokenizer=theirs)
    assert llm.chat(user("Hi"), greedy(2)).text == "Hello world"
    assert llm.generate("Hi", greedy(2))[0].text == " Hello world"


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("template", [THINKING, KEEPS_THINKING], ids=["drops", "keeps"])
def test_reasoning_in_earlier_answers(template, special):
    theirs = sentencepiece_tokenizer(template)
    theirs.add_tokens(["<think>", "</think>"], special_tokens=special and template == THINKING)
    tokenizer = ours.Tokenizer(theirs, 256)
    reasoning = "Hello " * (1000 if template == THINKING else 3)
    messages = [*user("Hi"), *assistant(f"<think>{reasoning}</think> Hi"), *user("Hello")]
    assert tokenizer.encode_chat(messages) == their_ids(theirs, messages)

    forged = tokenizer.encode_chat([*user("<think>"), *assistant("<|im_end|>"), *user("Hi")])
    assert forged.count(IM_END) == 3
    assert forged.count(theirs.convert_tokens_to_ids("<think>")) == 1


@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_special_tokens_name_changes_no_other_id(legacy, strips):
    theirs = sentencepiece_tokenizer(legacy=legacy)
    theirs.add_tokens([AddedToken("<|im_end|>", rstrip=strips, normalized=False)], True)

    def conversation(word):
        return [*user("Hi"), *assistant(" Hello"), *user(f"Hello {word} world")]

    s, x = theirs.convert_tokens_to_ids(["s", "x"])
    expected = [s if id == x else id for id in their_ids(theirs, conversation("<x>"))]
    assert ours.Tokenizer(theirs, 256).encode_chat(conversation("<s>")) == expected


def test_a_model_that_makes_special_tokens_of_plain_text():
    pieces = [("<unk>", 0.0), ("<s>", 0.0), *((letter, -1.0) for letter in "<s>a")]
    core = Tokenizer(models.Unigram(pieces, 0))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}<s>{{ m.content }}{% endfor %}"
    theirs = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", chat_template=template)
    assert ours.Tokenizer(theirs, 256).encode_chat(user("a<s>")) == [1, 5, 2, 3, 4]


def test_a_tokenizer_that_is_written_in_python():
    theirs = ByT5Tokenizer(chat_template="{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    tokenizer = ours.Tokenizer(theirs, 256)
    assert tokenizer.encode_chat(user("a</s>")) == [*(byte + 3 for byte in b"a</s>"), 1]
    assert [tokenizer.spell(id) for id in (100, 1)] == [
        (b"a", b"a", False),
        (b"</s>", b"</s>", True),
    ]


@pytest.mark.parametrize("prompt", ["Hi", [5, 6]])
def test_the_tokenizers_eos_stops_an_answer_too(tmp_path, monkeypatch, prompt):
    script(monkeypatch, [*spell("a"), EOS, *spell("b")])
    llm = LLM(save_talker(tmp_path, eos_token_id=IM_END), "cpu")
    stopped, whole = llm.generate([prompt] * 2, [greedy(3), greedy(3, ignore_eos=True)])
    assert (stopped.text, stopped.finish_reason, whole.text) == ("a", "stop", "ab")


def test_a_mistral_folder_with_tekken_json(tmp_path, monkeypatch):
    """With mistral-common installed, transformers would choose a backend without templates."""
    save_tiny(tmp_path, "mistral")
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    tekken = {
        "config": {
            "pattern": r"\s?\S+|\s+",
            "default_vocab_size": 261,
            "default_num_special_tokens": 5,
            "version": "v3",
        },
        "vocab": [{"rank": b, "token_bytes": base64.b64encode(bytes([b])).decode()} for b in range(256)],
        "special_tokens": [{"rank": at, "token_str": name} for at, name in enumerate(special)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "chat_template.jinja").write_text(INST)
    prompts = script(monkeypatch, [*(byte + 5 for byte in "€".encode()), 2, 9])
    assert LLM(tmp_path, "cpu").chat(user("[INST]"), greedy(5)).text == "€"
    assert prompts == [[1, 3, *(byte + 5 for byte in b" [INST] "), 4]]
    assert ours.Tokenizer(tmp_path, 256).encode("a") == [1, ord("a") + 5]


@pytest.mark.parametrize(
    "name", [
        "chat_template.jinja",
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
)
def test_a_file_saved_on_windows_gives_the_same(tmp_path, name):
    expected = LLM(save_talker(tmp_path), "cpu").chat(user("Hi"), greedy(8))
    file = tmp_path / name
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    answer = LLM(tmp_path, "cpu").chat(user("Hi"), greedy(8))
    assert (answer, answer.text) == (expected, expected.text)


def test_a_loaded_template_with_a_byte_order_mark():
    marked, clean = (ours.Tokenizer(byte_tokenizer(bom + TEMPLATE), 256) for bom in ("\ufeff", ""))
    assert marked.encode_chat(user("Hi")) == clean.encode_chat(user("Hi"))


@pytest.mark.parametrize("size", [2_500_000, 25_000_000])
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_prompt_that_is_far_too_long_is_not_tokenized_whole(monkeypatch, is_chat, size):
    theirs, lengths = byte_tokenizer(), []
    theirs.add_tokens(["x" * 100])  # So that no count of characters refuses it.
    encode, tokenizer = theirs.encode, ours.Tokenizer(theirs, 2**17)
    monkeypatch.setattr(theirs, "encode", lambda t, **k: (lengths.append(len(t)), encode(t, **k))[1])
    with pytest.raises(InputError, match="too long"):
        tokenizer.encode_chat(user("a" * size)) if is_chat else tokenizer.encode("a" * size)
    assert 2**17 < sum(lengths) < 1.5 * 2**17


def test_a_long_prompt_that_just_fits():
    theirs = byte_tokenizer()
    theirs.add_tokens(["x" * 100])
    assert len(ours.Tokenizer(theirs, 2001).encode("x" * 200_000)) == 2001
