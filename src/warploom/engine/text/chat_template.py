"""A conversation's ids: those of transformers' template, except that no message opens a turn."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warploom.engine.text.control_tokens import ControlTokens, pattern_of
from warploom.engine.text.messages import Message, check_turns_are_kept, read_messages
from warploom.runtime.errors import CheckpointError, InputError

_CHATML = ("<|im_start|>", "<|im_end|>")
_USER, _ASSISTANT = "9041726358", "8530617249"  # Contents that no template has of its own.


class ChatTemplate:
    """Control tokens are the special ones, and the others that the template puts around turns.

    Their names stay text in a message. The exception is what models write themselves, such as `<think>`: in an
    assistant's message that is the token again, and the template can find it.
    """
    def __init__(self, tokenizer: Any, name: str, plain_chatml: bool) -> None:
        self._tokenizer, self._name, self._plain_chatml = tokenizer, name, plain_chatml
        self._source = "" if plain_chatml else _source_of(tokenizer, name)
        opening, dialogue = self._probe("system", "user"), self._probe("user", "assistant", "user")
        control = {
            id: token
            for id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in opening + dialogue)
        }
        self._control = ControlTokens(tokenizer, control)

        before_others = opening.rpartition(_USER)[0] + dialogue.partition(_USER)[0]
        before_others += dialogue.partition(_ASSISTANT)[2].partition(_USER)[0]
        reasoning = {name for t in control.values() if self._ends_reasoning(name := t.content)}
        reasoning |= {name.replace("/", "") for name in reasoning}
        self._barred_to_assistant = pattern_of(
            t.content for t in control.values()
            if t.content in before_others or (t.special and t.content not in reasoning)
        )

    def encode(self, given: Sequence[Message], check_text: Callable[[str], None]) -> list[int]:
        messages = read_messages(given, self._source)
        if self._plain_chatml:
            check_text("".join(f"{m['role']}\n{m['content']}\n" for m in messages))
            return self._encode_chatml(messages)
        check_text(text := self._render(messages))
        check_turns_are_kept(messages, self._source, self._render)
        escaped = [self._escaped(message) for message in messages]
        return self._control.encode(text if escaped == messages else self._render(escaped))

    def _escaped(self, message: Message) -> Message:
        names = self._barred_to_assistant if message["role"] == "assistant" else None
        try:
            return _with_strings(functools.partial(self._control.escape, names=names), message)
        except RecursionError:
            raise InputError("a message is nested too deeply") from None

    def _render(self, messages: Sequence[Message]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._source, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program, and a key may hold anything.
            raise InputError(f"the model's chat template refuses the messages: {error}") from error

    def _probe(self, *roles: str, answer: str = _ASSISTANT) -> str:
        """What the template makes of these turns; nothing if it refuses them."""
        turns = [{"role": r, "content": answer if r == "assistant" else _USER} for r in roles]
        with contextlib.suppress(InputError):
            return self._render(turns) if self._source else ""
        return ""

    def _ends_reasoning(self, name: str) -> bool:
        """Whether the template drops what an earlier answer has before this name."""
        if name not in self._source:
            return False
        answer = f"{_ASSISTANT}0{name}{_ASSISTANT}1"
        text = self._probe("user", "assistant", "user", answer=answer)
        return f"{_ASSISTANT}1" in text and f"{_ASSISTANT}0" not in text

    def _encode_chatml(self, messages: Sequence[Message]) -> list[int]:
        """XingLing was trained on turns whose parts were encoded one by one."""
        start, end, newline = map(self._control.encode, (*_CHATML, "\n"))
        if len(start) != 1 or len(end) != 1:
            raise CheckpointError(f"the tokenizer {self._name} lacks {' or '.join(_CHATML)}")
        ids = []
        for message in messages:
            role, content = (self._control.encode_as_text(message[k]) for k in ("role", "content"))
            ids += [*start, *role, *newline, *content, *end, *newline]
        return [*ids, *start, *self._control.encode("assistant"), *newline]


def _source_of(tokenizer: Any, name: str) -> str:
    try:
        return tokenizer.get_chat_template().removeprefix("\ufeff")
    except (ValueError, AttributeError) as error:  # Several and no default, or not a string.
        raise CheckpointError(f"the tokenizer {name} has no usable chat template") from error


def _with_strings(change: Callable[[str], str], value: Any) -> Any:
    """`value`, with every string in it changed."""
    if isinstance(value, Mapping):
        return dict(_with_strings(change, list(value.items())))
    if isinstance(value, list | tuple):
        return [_with_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
