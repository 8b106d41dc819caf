"""Text to ids, and ids to bytes, on a transformers tokenizer that loads when it is first needed."""

import functools
import os
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from warploom.engine.parsing.reply_format import ReplyFormat
from warploom.engine.text.chat_options import ChatOptions
from warploom.engine.text.chat_template import ChatTemplate
from warploom.engine.text.loading import load_tokenizer
from warploom.engine.text.messages import Message
from warploom.runtime.errors import CheckpointError, ContextLengthError, InputError

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # Of SentencePiece's byte fallback.

# Long text is counted a chunk at a time. A cut may split a token, into at most so many.
_CHUNK_CHARACTERS, _TOKENS_A_CUT = 2**15, 128
_BYTES_A_TOKEN = 4  # In usual text.

_loading = threading.Lock()  # transformers' lazy imports are not safe from threads.


class ChatPrompt(list[int]):
    """The ids of a conversation. Unless it continues a message, its answer is a text of its own."""

    reply_format: ReplyFormat


class Spelling(NamedTuple):
    """What a token adds to a text, in UTF-8. It may be part of a character."""

    within: bytes
    first: bytes  # At the start of a text, where SentencePiece drops a space.
    is_special: bool  # Then these are its name, and it adds nothing.


class Tokenizer:
    """`source` is a hub name, a folder, or a tokenizer that transformers has loaded.

    No call changes that tokenizer's settings, so threads need no lock. `keeps_turns` is as in `TurnEncoder`.
    """
    def __init__(
        self, source: Any, max_tokens: int, plain_chatml: bool = False, revision: str | None = None,
        keeps_turns: bool = False
    ) -> None:
        if type(source).__name__ == "MistralCommonBackend":  # It has no template: read its files.
            source = source._tokenizer_path.parent
        if isinstance(source, str | os.PathLike):
            self._name, self._tokenizer = os.fspath(source), None
        elif hasattr(source, "apply_chat_template"):
            self._name, self._tokenizer = source.name_or_path or type(source).__name__, source
        else:
            raise InputError(
                f"tokenizer: expected a hub name, a folder or a transformers tokenizer, "
                f"got a {type(source).__module__}.{type(source).__name__}"
            )
        self._max_tokens, self._plain_chatml, self._revision = max_tokens, plain_chatml, revision
        self._keeps_turns = keeps_turns
        self._spellings: dict[int, Spelling] = {}

    @property
    def has_chat_format(self) -> bool:
        return self._plain_chatml or self._loaded.chat_template is not None

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """Its end-of-text id. A model that only works on ids may have no tokenizer."""
        try:
            return frozenset({self._loaded.eos_token_id}) - {None}
        except CheckpointError:
            return frozenset()

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """A raw prompt. The names of special tokens count as those tokens."""
        self._check_text(text)
        ids = self._encode(text, add_special)
        written_twice = ids[:2] == [self._loaded.bos_token_id] * 2
        return ids[1:] if written_twice and ids != self._encode(text) else ids

    def encode_chat(self, messages: Sequence[Message], options: ChatOptions | None = None) -> ChatPrompt:
        """A conversation, up to where the assistant speaks. What messages say stays text."""
        if isinstance(messages, Sequence) and len(messages) > self._max_tokens:
            raise self._too_long(f"{len(messages):,} messages")
        if not self.has_chat_format:
            raise InputError(f"the tokenizer {self._name} has no chat template")
        ids, reply_format = self._template.encode(messages, options or ChatOptions(), self._check_text)
        prompt = ChatPrompt(ids)
        prompt.reply_format = reply_format
        return prompt

    def spell(self, token: int) -> Spelling:
        return self._spellings.get(token) or self._spellings.setdefault(token, self._spell(token))

    def _spell(self, token: int) -> Spelling:
        """`decode` gives U+FFFD for part of a character, so such bytes come from the vocabulary."""
        decode = functools.partial(self._loaded.decode, clean_up_tokenization_spaces=False)
        alone, name = decode([token]), self._loaded.convert_ids_to_tokens(token) or ""
        within = decode([*self._anchor, token]).removeprefix(decode(self._anchor))
        is_special = not within or decode([token], skip_special_tokens=True) != alone
        if REPLACEMENT in alone and REPLACEMENT not in name:
            byte = _BYTE_TOKEN.fullmatch(name)
            raw = bytes.fromhex(byte[1]) if byte else name.translate(_bytes()).encode("latin-1")
            return Spelling(raw, raw, is_special)
        return Spelling(within.encode(), alone.encode(), is_special)

    def _encode(self, text: str, add_special: bool = False) -> list[int]:
        return self._loaded.encode(text, add_special_tokens=add_special, split_special_tokens=False, verbose=False)

    def _check_text(self, text: str) -> None:
        """Text that is far too long is refused after about one context of it."""
        if not text:
            raise InputError("the prompt is empty")
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode at character {error.start}") from None
        if size <= _BYTES_A_TOKEN * self._max_tokens + _CHUNK_CHARACTERS:
            return
        fewest = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            fewest += len(self._encode(text[start:start + _CHUNK_CHARACTERS])) - _TOKENS_A_CUT
            if fewest > self._max_tokens:
                raise self._too_long(f"{len(text):,} characters")

    def _too_long(self, size: str) -> ContextLengthError:
        return ContextLengthError(
            f"the prompt is too long: it has {size}, "
            f"and the context has room for {self._max_tokens:,} tokens"
        )

    @functools.cached_property
    def _anchor(self) -> list[int]:
        return self._encode("a")

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._loaded, self._name, self._plain_chatml, self._keeps_turns)

    @property
    def _loaded(self) -> Any:
        if self._tokenizer is None:
            with _loading:
                if self._tokenizer is None:
                    self._tokenizer = load_tokenizer(self._name, self._revision)
        return self._tokenizer


@functools.cache
def _bytes() -> dict[int, int]:
    """From the characters in which byte-level BPE writes its tokens, to their bytes."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {ord(character): byte for byte, character in bytes_to_unicode().items()}
