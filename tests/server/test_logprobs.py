"""Every field of log-probabilities lines up with the answer's text, streamed or whole."""

import json
import tracemalloc

import pytest

from tests.engine.helpers import script, sentencepiece_tokenizer, user
from tests.models.tiny import save_tiny
from tests.server.helpers import NAME
from warploom import LLM, SamplingParams

EURO = ["<0xE2>", "<0x82>", "<0xAC>"]


@pytest.fixture
def drawing(threaded, tmp_path, monkeypatch):
    def start(names):
        tokenizer = sentencepiece_tokenizer()
        save_tiny(tmp_path, vocab_size=len(tokenizer))
        script(monkeypatch, tokenizer.convert_tokens_to_ids(names))
        return threaded(llm=LLM(tmp_path, "cpu", tokenizer=tokenizer))[1].client

    return start


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "tokens", "offsets"), [
        (None, [" Hello", "", "", "€", " world"], [0, 6, 6, 6, 7]),
        ("rld", [" Hello", "", "", "€", " wo"], [0, 6, 6, 6, 7]),
        ("€ w", [" Hello"], [0]),
        ("€ x", [" Hello", "", "", "€", " world"], [0, 6, 6, 6, 7]),
    ]
)
def test_tokens_offsets_and_bytes(drawing, stream, stop, tokens, offsets):
    client = drawing(["▁Hello", *EURO, "<s>", "▁world", "</s>"])
    call = {"model": NAME, "stop": stop, "stream": stream}

    reply = client.completions.create(**call, prompt="Hi", logprobs=3)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert all("".join(choice.logprobs.tokens) == choice.text for choice in choices)
    got = {key: [x for c in choices for x in getattr(c.logprobs, key)] for key in vars(choices[0].logprobs)}
    assert (got["tokens"], got["text_offset"]) == (tokens, offsets)
    own = [top[token] for top, token in zip(got["top_logprobs"], tokens, strict=True)]
    assert own == got["token_logprobs"]

    reply = client.chat.completions.create(**call, messages=user("Hi"), logprobs=True, top_logprobs=3)
    choices = [chunk.choices[0] for chunk in (list(reply)[1:] if stream else [reply])]
    text = "".join((choice.delta if stream else choice.message).content for choice in choices)
    entries = [entry for choice in choices for entry in choice.logprobs.content]
    assert [entry.token for entry in entries] == ["Hello", *tokens[1:]]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == text
    assert text == "".join(tokens).lstrip()
    assert all(len(entry.top_logprobs) == 3 for entry in entries)


def test_a_large_reply_is_never_whole_in_memory(threaded, model):
    _, server = threaded(llm=LLM(model, "cpu", max_batch=16))
    body = {
        "messages": user("Hi"),
        "n": 16,
        "logprobs": True,
        "top_logprobs": 20,
        "ignore_eos": True,
    }
    reply = server.ask("/v1/chat/completions", body | {"max_tokens": 40})[1]
    assert [choice["index"] for choice in reply["choices"]] == list(range(16))

    tracemalloc.start()
    try:
        response = server.send("/v1/chat/completions", body | {"max_tokens": 120}).getresponse()
        size = sum(map(len, iter(lambda: response.read(2**14), b"")))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 2_000_000
    assert peak < size


def test_unset_settings_are_the_checkpoints(threaded, tmp_path):
    tokenizer = sentencepiece_tokenizer()
    save_tiny(tmp_path, vocab_size=len(tokenizer))
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    client = threaded(llm=(llm := LLM(tmp_path, "cpu", tokenizer=tokenizer)))[1].client
    texts = [
        client.completions.create(model=NAME, prompt="Hi", seed=0, extra_body=extra).choices[0].text
        for extra in ({}, {"top_k": -1})
    ]
    each = [SamplingParams(max_tokens=16, seed=0, top_k=top_k) for top_k in (1, 0)]
    assert texts == [answer.text for answer in llm.generate(["Hi"] * 2, each)]
    assert texts[0] != texts[1]
