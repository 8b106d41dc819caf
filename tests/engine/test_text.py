"""From ids to text: whole characters, and stop strings."""

import pickle
import random

import pytest

from tests.engine.helpers import (
    BOS,
    EOS,
    IM_START,
    byte_tokenizer,
    greedy,
    in_threads,
    script,
    sentencepiece_tokenizer,
    spell,
    user,
)
from warploom import LLM, SamplingParams
from warploom.engine.text.detokenizer import Detokenizer
from warploom.engine.text.tokenizer import Spelling, Tokenizer

BAD = "\N{REPLACEMENT CHARACTER}"
EURO = ["<0xE2>", "<0x82>", "<0xAC>"]


def literally(token):
    """A token is its own text or bytes. One in angle brackets is special."""
    utf8 = token if isinstance(token, bytes) else token.encode()
    return Spelling(utf8, utf8, utf8.startswith(b"<"))


def pieces_of(tokens, spell=literally, stops=(), prompt=()):
    detokenizer = Detokenizer(spell, prompt, stops)
    for count, token in enumerate(tokens, 1):
        if detokenizer.push([token], last=count == len(tokens)):
            break
    return [detokenizer.text(index, index + 1) for index in range(count)]


@pytest.mark.parametrize(
    ("tokens", "stops", "pieces"), [
        ([" Alice", ":", "x"], ["\n", "Alice:"], [" ", ""]),
        ([" Alice", "</s>"], ["\n", "Alice:"], [" ", "Alice"]),
        ([" Alice", " is", "\nBob"], ["\n", "Alice:"], [" ", "Alice is", ""]),
        (["a", "a", "a", "b", "c"], ["aab"], ["", "", "a", ""]),
        (["one two three"], ["three", "two"], ["one "]),
        (["a", "<|im_start|>", "b"], ["<|im_start|>"], ["a", ""]),
        (["a\n", "<|im_start|>", "user", "b"], ["\n<|im_start|>user"], ["a", "", ""]),
        (["a\n", "<|im_start|>", "b"], ["\n<|im_start|>user"], ["a", "", "\nb"]),
        (["xa", "<s>", "b", "c"], ["ab"], ["x", "", ""]),
    ]
)
def test_text_that_may_begin_a_stop_string_is_held_back(tokens, stops, pieces):
    assert pieces_of(tokens, stops=stops) == pieces


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_the_pieces_add_up_to_the_decoded_text(make):
    theirs, rng = make(), random.Random(0)
    ours = Tokenizer(theirs, 256)
    for _ in range(50):
        ids = theirs.encode("".join(rng.choices([*"ab é语🙂\ufffd", "Hi", "</s>"], k=12)))
        text = theirs.decode(ids, skip_special_tokens=True)
        assert "".join(pieces_of(ids, ours.spell)) == text
        assert "".join(pieces_of(ids, ours.spell, ["语a"])) == text.split("语a")[0]


@pytest.mark.parametrize(
    ("prompt", "drawn", "pieces"), [
        (["a"], ["▁world", "▁", *EURO, "▁world"], [" world", " ", "", "", "€", " world"]),
        (["a"], ["▁Hello", *EURO, "<0xE2>"], [" Hello", "", "", "€", BAD]),
        (["a"], [*EURO, "<0xE2>", "a", *EURO], ["", "", "€", "", BAD + "a", "", "", "€"]),
        (["a", *EURO[:2]], [EURO[2], "▁world"], ["€", " world"]),
        (["a", *EURO[:2]], ["▁world"], [" world"]),
        (["a", *["<s>"] * 20], ["▁world"], [" world"]),
        (["<s>"], ["<s>", "▁Hello", "▁world"], ["", "Hello", " world"]),
    ]
)
def test_spaces_and_bytes_of_sentencepiece(prompt, drawn, pieces):
    theirs = sentencepiece_tokenizer()
    prompt, drawn = map(theirs.convert_tokens_to_ids, (prompt, drawn))
    assert pieces_of(drawn, Tokenizer(theirs, 256).spell, prompt=prompt) == pieces


def test_any_bytes_decode_as_python_decodes_them_and_tokens_line_up():
    rng = random.Random(0)
    alphabet = [b"a", b"b\xe2", b"\x82", b"\xac", b"\xe2", b"\xac ab", b"\xf0\x9f", b"\xff", b"<s>"]
    for _ in range(2000):
        tokens, stops = rng.choices(alphabet, k=8), rng.choice([[], ["ab"], ["€ "], [BAD + "a"]])
        whole = b"".join(token for token in tokens if token != b"<s>").decode(errors="replace")
        text = whole.split(stops[0])[0] if stops else whole
        assert "".join(pieces_of(tokens, stops=stops)) == text

        detokenizer, streamed = Detokenizer(literally, [], stops), []
        for count, token in enumerate(tokens, 1):
            stopped = detokenizer.push([token], last=count == len(tokens))
            streamed += detokenizer.token_texts(len(streamed))
            if stopped:
                break
        assert streamed == list(detokenizer.token_texts(0))
        parts = list(filter(None, streamed))
        assert "".join(part.text for part in parts) == text
        assert b"".join(part.utf8 for part in parts).decode(errors="replace") == text
        assert all(text.startswith(part.text, part.offset) for part in parts)


@pytest.mark.parametrize("token", ["<s>", b"\xff", b"\xe2", BAD])
def test_a_long_run_of_tokens_without_text_is_read_once(token):
    spelled = []
    pieces_of(["a", *[token] * 2000], lambda t: (spelled.append(t), literally(t))[1], ["ab"])
    assert len(spelled) <= 2 * 2001


@pytest.mark.parametrize(
    ("drawn", "text", "length", "reason"), [
        (spell(" Alice: hi"), " ", 7, "stop"),
        ([*spell(" Alice"), EOS, *spell("abc")], " Alice", 7, "stop"),
        (spell("Bob, Alice"), "Bob, Alice", 10, "length"),
        (spell("Hi Alice.\n"), "Hi Alice.", 10, "stop"),
        ([*spell("Hi"), IM_START, *spell("user")], "Hi", 3, "stop"),
        ([BOS, *spell("语🙂ab")], "语🙂ab", 10, "length"),
    ]
)
def test_streamed_and_whole_text_agree(talker, monkeypatch, drawn, text, length, reason):
    script(monkeypatch, drawn)
    llm, params = LLM(talker, "cpu"), greedy(10, stop=["\n", "Alice:", "<|im_start|>"])
    [whole], pieces = llm.generate("Hi", params), list(llm.stream("Hi", params))
    assert whole.text == "".join(piece.text for piece in pieces) == text
    assert (whole.token_ids, whole.finish_reason) == (drawn[:length], reason)
    assert [piece.finish_reason for piece in pieces] == [None] * (length - 1) + [reason]


def test_text_may_be_read_in_any_order_from_any_thread(talker, device):
    llm, params = LLM(talker, device), SamplingParams(max_tokens=200, seed=0, ignore_eos=True)
    [whole], pieces = llm.generate("Hi", params), list(llm.stream("Hi", params))
    expected = byte_tokenizer().decode(whole.token_ids, skip_special_tokens=True)
    read = in_threads(lambda _: [piece.text for piece in reversed(pieces)], range(4))
    assert ["".join(reversed(texts)) for texts in read] == [expected] * 4
    assert pickle.loads(pickle.dumps(whole)).text == expected


@pytest.mark.hub
def test_smollm2_streams_whole_characters(smollm2, monkeypatch):
    llm = LLM(smollm2, "cpu")
    for drawn in ([34978, 120], [10813, 38887]):
        script(monkeypatch, drawn)
        first, second = (piece.text for piece in llm.stream(user("Hi"), greedy(2)))
        assert (first, len(second)) == ("", 1)
        assert second != "\N{REPLACEMENT CHARACTER}"
