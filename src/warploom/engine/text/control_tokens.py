"""Tokenizes a text in which only some mentions of a control token's name stand for that token."""

import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tokenizers


def pattern_of(names: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest name. As a trie: a list of a thousand would be tried at every "<"."""
    def trie(suffixes: list[str]) -> str:
        groups = itertools.groupby(filter(None, suffixes), lambda suffix: suffix[0])
        branches = [re.escape(head) + trie([s[1:] for s in group]) for head, group in groups]
        branches += [""] * ("" in suffixes)
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

    listed = sorted(set(names))
    return re.compile(f"({trie(listed) if listed else '(?!)'})")


class ControlTokens:
    """`tokens` are those of the tokenizer's added tokens that no message may write, by id.

    A name that must stay text is *escaped* before a template sees it. Escapes are digits, which survive a change of
    case and JSON, and they start with a secret. `encode` takes a text with none.
    """
    def __init__(self, tokenizer: Any, tokens: Mapping[int, Any], encode: Callable[[str], list[int]]) -> None:
        self._tokenizer, self._tokens, self._encode = tokenizer, tokens, encode
        self._ids = {token.content: id for id, token in tokens.items()}
        self.pattern = pattern_of(self._ids)
        self._escape, self._alias = (str(10**19 + secrets.randbelow(10**19)) for _ in range(2))
        if tokenizer.is_fast:
            self._backend, self._real_ids = self._with_aliases(tokenizer.backend_tokenizer)

    def escape(self, text: str, names: re.Pattern[str] | None = None) -> str:
        return (names or self.pattern).sub(lambda n: f"{self._escape}{self._ids[n[0]]:09}", text)

    def encode(self, text: str) -> list[int]:
        """As transformers would, if the escaped names were no tokens of its."""
        if self._escape not in text:
            return self._encode(text)
        if self._tokenizer.is_fast:
            aliased = self.pattern.sub(lambda name: self._alias_of(self._ids[name[0]]), text)
            return self.encode_as_text(self._unescape(aliased))
        ids = []  # A Python tokenizer cuts the text at added tokens too.
        for index, piece in enumerate(self.pattern.split(text)):
            ids += [self._ids[piece]] if index % 2 else self.encode_as_text(self._unescape(piece))
        return ids

    def encode_as_text(self, text: str) -> list[int]:
        if not self._tokenizer.is_fast:
            return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return [real for id in encoding.ids for real in self._real_ids.get(id, (id,))]

    def _unescape(self, text: str) -> str:
        return re.sub(rf"{self._escape}(\d{{9}})", lambda n: self._tokens[int(n[1])].content, text)

    def _alias_of(self, id: int) -> str:
        return f"<{self._alias}{id:09}>"

    def _with_aliases(self, original: Any) -> tuple[Any, dict[int, list[int]]]:
        """A tokenizer on the same model that knows control tokens by secret names alone.

        It takes the whole text in one call. Cut into pieces, each would count as a start of text, where SentencePiece
        adds a space, and no token could strip the spaces beside it.
        """
        backend = tokenizers.Tokenizer(original.model)
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        real_ids = {
            # A Unigram model, for one, may make a control token of plain text. Spell it out.
            id: [piece.id for letter in name for piece in original.model.tokenize(letter)]
            for name, id in self._ids.items() if original.model.token_to_id(name) == id != self._tokenizer.unk_token_id
        }
        added = original.get_added_tokens_decoder()
        for id in added.keys() & self._tokens.keys():
            flags = {key: getattr(added[id], key) for key in ("lstrip", "rstrip", "normalized")}
            added[id] = tokenizers.AddedToken(self._alias_of(id), **flags)
        backend.add_tokens(list(added.values()))
        own_ids = {token.content: id for id, token in backend.get_added_tokens_decoder().items()}
        return backend, real_ids | {own_ids[token.content]: [id] for id, token in added.items()}
