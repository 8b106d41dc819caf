"""`warploom chat`."""

import re

import pytest

from tests.engine.helpers import byte_tokenizer, save_talker, script, spell
from warploom.engine.request import Request


@pytest.fixture
def chat(cli, model, monkeypatch):
    """Chats with a model that says "ok". Gives the result, and the messages of each request."""
    prompts, tokenizer = script(monkeypatch, spell("ok")), byte_tokenizer()

    def run(stdin, *options):
        result = cli("chat", "--model", model, "--max-tokens", 2, *options, stdin=stdin)
        turns = [re.findall(r"\n(.*)<\|im_end\|>", tokenizer.decode(ids)) for ids in prompts]
        return result, [messages for messages in turns if messages]

    return run


def test_a_conversation_is_remembered_until_it_is_cleared(chat):
    result, asked = chat(b"a\n\nb\n/clear\nc\n/exit\nd\n", "--system", "s")
    assert result[:2] == (0, "ok\n" * 3)
    assert asked == [["s", "a"], ["s", "a", "ok", "b"], ["s", "c"]]


def test_a_turn_that_is_too_long_is_forgotten(chat):
    result, asked = chat(b"a\n" + b"x" * 100 + b"\nb", "--max-context", 64)
    assert (result.status, asked) == (0, [["a"], ["a", "ok", "b"]])
    assert "error: the prompt is too long" in result.err


def test_ctrl_c_cancels_only_the_answer(chat, monkeypatch):
    scripted, [mark] = Request.accept, spell("!")

    def accept(request, *drawn):
        if mark in request.tokens:
            raise KeyboardInterrupt
        scripted(request, *drawn)

    monkeypatch.setattr(Request, "accept", accept)
    result, asked = chat(b"a\n!\nb\n")
    assert (result.status, asked) == (0, [["a"], ["a", "ok", "!"], ["a", "ok", "b"]])
    assert "Cancelled" in result.err


def test_input_that_is_not_text(chat):
    result, _ = chat(b"\xff\n")
    assert result.status == 1
    assert result.err.endswith("error: the input is not utf-8 text\n")


def test_a_model_with_no_chat_template(cli, tmp_path):
    status, _, err = cli("chat", "--model", save_talker(tmp_path, chat_template=None))
    assert status == 1
    assert err.endswith("has no chat template: use `warploom generate`\n")


def test_the_first_turn_is_what_generate_answers(cli, model, device):
    options = ["--model", model, "--device", device, "--max-tokens", 20, "--seed", 0]
    assert cli("chat", *options, stdin=b"Hi\n")[:2] == (0, cli("generate", "Hi", *options).out)


def test_a_byte_order_mark_is_not_part_of_the_first_turn(chat):
    assert chat("a\r\n".encode("utf-8-sig"))[1] == [["a"]]
