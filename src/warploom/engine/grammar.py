r"""Grammars, by llguidance: compiles them, and says which tokens each allows next.

A grammar is text in llguidance's dialect of Lark. `LLM.prepare` makes one of `json_schema` or `regex`, or takes a whole
one as `grammar=`, which then stands in for those. `grammar_rules` gives the parts, checked:

    lark = f'''
    start: /(.|\\n)*/ <[{end_of_reasoning}]> /\\s{{0,4}}/ (call | answer)
    call: <[{call_start}]> arguments <[{call_end}]>
    arguments: {json_rule(parameters, "tools[0].parameters")}
    answer: {answer_rule(params)}
    '''
    llm.prepare(ids, params, grammar=Grammar(lark, "tools"))

`<[id]>` is one token, and the only way to a token that `llm.grammars.is_special`: text never matches its name. An
end-of-text token is allowed wherever the grammar may end, and nothing else where it must.

llguidance is imported on first use. It compiles and fills masks without the GIL, so both may run beside steps. Only
`llm.grammars.load()` holds it, once, for a second or so: a server calls that before it listens. It also keeps `prepare`
off its event loop if there is a grammar, since a short one may take a second to compile.
"""

import functools
import itertools
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from warploom.engine.grammar_rules import answer_rule
from warploom.engine.params import SamplingParams
from warploom.engine.text.tokenizer import Tokenizer
from warploom.runtime.errors import CheckpointError, InputError

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

# Forcing would tokenize all of a fixed text again for each mask, however long it is.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_MOST_PARSER_ITEMS = 5000  # Enough for an object with as many optional properties as `grammar_rules` lets pass.
_KEPT_GRAMMARS = 16
_MANY_MATCHERS, _MOST_THREADS = 16, 32
# A mask skips the tokens of a *slice* if all of them are allowed. llguidance's own have up to 10 and 30 characters of a
# JSON string. These shorten the slowest masks, near a `maxLength`.
_SLICES = [rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (*range(3, 10), 11, 12, 16)]
_LONGEST_CAUSE = 300  # Characters.


class Grammar(NamedTuple):
    lark: str
    name: str  # Of the argument that it comes from, for errors.

    @classmethod
    def of(cls, params: SamplingParams) -> "Grammar | None":
        if (rule := answer_rule(params)) is None:
            return None
        return cls(f"start: {rule}", "json_schema" if params.regex is None else "regex")


class Matcher:
    """One answer's place in its grammar. It follows the request's tokens, so pre-emption does not concern it.

    Each compiles for itself. Copies of an `LLMatcher` share a lexer, so they would take turns to fill their masks, and
    would all fail when one did.
    """
    def __init__(self, grammar: Grammar, prompt_tokens: int) -> None:
        self.grammar, self._prompt_tokens = grammar, prompt_tokens
        self._consumed: int | None = prompt_tokens  # None while `state` changes, which an interrupt may cut short.

    def compile(self, tokenizer: "LLTokenizer") -> None:
        """Until then it can be pickled."""
        self.vocabulary, self._start = tokenizer.vocab_size, _compile(tokenizer, self.grammar)
        self.state = self._start.deep_copy()

    def unread(self, tokens: list[int]) -> list[int]:
        """Those that `state` has yet to consume. Until `has_read`, it counts as lost."""
        consumed, self._consumed = self._consumed, None
        if consumed is None:
            self.state, consumed = self._start.deep_copy(), self._prompt_tokens
        return tokens[consumed:]

    def has_read(self, tokens: list[int]) -> None:
        self._consumed = len(tokens)

    def restart(self) -> None:
        """Has `follow` start from the answer's first token."""
        self._consumed = None

    @property
    def error(self) -> InputError | None:
        return _error(self.state, f"{self.grammar.name}: the grammar failed") if self.state.is_error() else None


class GrammarCompiler:
    """For one model. Any thread may call it."""
    def __init__(self, tokenizer: Tokenizer, stop_ids: frozenset[int], vocabulary: int) -> None:
        """The tokenizer's own end-of-text id joins `stop_ids`."""
        self._source, self._stop_ids, self._vocabulary = tokenizer, stop_ids, vocabulary
        self._loading = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._checked = functools.lru_cache(_KEPT_GRAMMARS)(_check)

    def load(self) -> "LLTokenizer":
        """Indexes the vocabulary, unless that is done. Raises `CheckpointError` if no grammar can work with it."""
        with self._loading:
            if self._tokenizer is None:
                self._tokenizer = _index(self._source._loaded, self._stop_ids, self._vocabulary)
            return self._tokenizer

    def is_special(self, token: int) -> bool:
        """Also true of added tokens in angle brackets, such as `<think>`."""
        return self.load().is_special_token(token)

    def check(self, grammar: Grammar) -> None:
        """Raises what compiling it would."""
        self._checked(self.load(), grammar)

    def compile(self, matchers: Sequence[Matcher]) -> None:
        """Side by side."""
        if len(matchers) > 1:
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                list(threads.map(Matcher.compile, matchers, itertools.repeat(self.load())))
        elif matchers:
            matchers[0].compile(self.load())


def follow(matchers: Sequence[tuple[Matcher, list[int]]]) -> None:
    """Brings each to the end of its request's tokens. Where many have one new token, that goes side by side."""
    unread = [(matcher.unread(tokens), matcher.state) for matcher, tokens in matchers]
    singles = [(state, new[0]) for new, state in unread if len(new) == 1]
    if len(singles) >= _MANY_MATCHERS:
        _executor().consume_token_par(singles)
        unread = [(new, state) for new, state in unread if len(new) > 1]
    for new, state in unread:
        if new:
            state.consume_tokens(new)
    for matcher, tokens in matchers:
        matcher.has_read(tokens)


def fill_bitmask(matchers: Sequence[tuple[Matcher, int]], bitmask: np.ndarray) -> None:
    """Fills each matcher's line, side by side. Token t is allowed if bit `t % 32` of int32 word `t // 32` is set."""
    from llguidance.numpy import fill_next_token_bitmask_par

    fill_next_token_bitmask_par(_executor(), [(matcher.state, line) for matcher, line in matchers], bitmask)


def fill_draft_bitmask(drafts: Sequence[tuple[Matcher, int, list[int]]], bitmask: np.ndarray) -> None:
    """Fills the lines after each matcher's: one for each token of its draft. Where the grammar fails, they are 0.

    The matchers stay where they are, and no draft makes one fail.
    """
    from llguidance.numpy import fill_next_token_bitmask_par_with_draft_tokens as fill

    valid = [(matcher.state, line, draft[:matcher.state.validate_tokens(draft)]) for matcher, line, draft in drafts]
    if any(draft for *_, draft in valid):
        fill(_executor(), [each for each in valid if each[2]], bitmask)
    for (matcher, line, draft), (state, _, tokens) in zip(drafts, valid, strict=True):
        if state.is_error():
            matcher.restart()
        bitmask[line + 1 + (0 if state.is_error() else len(tokens)):line + 1 + len(draft)] = 0


@functools.cache
def _executor() -> "LLExecutor":
    import llguidance

    return llguidance.LLExecutor(min(os.cpu_count() or 1, _MOST_THREADS))


def _index(tokenizer: Any, stop_ids: frozenset[int], vocabulary: int) -> "LLTokenizer":
    import llguidance

    if not (ends := sorted(each for each in (stop_ids | {tokenizer.eos_token_id}) - {None} if 0 <= each < vocabulary)):
        raise CheckpointError("a grammar needs an end-of-text token, and this model names none")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CheckpointError(f"a grammar needs a tokenizer with a tokenizer.json, got a {type(tokenizer).__name__}")
    try:
        size, slices = max(vocabulary, len(tokenizer)), llguidance.LLTokenizer.general_slices() + _SLICES
        return llguidance.LLTokenizer(tokenizer.backend_tokenizer.to_str(), n_vocab=size, eos_token=ends, slices=slices)
    except ValueError as error:
        raise CheckpointError(f"a grammar cannot use this tokenizer: {error}") from error


def _check(tokenizer: "LLTokenizer", grammar: Grammar) -> None:
    _compile(tokenizer, grammar)


def _compile(tokenizer: "LLTokenizer", grammar: Grammar) -> "LLMatcher":
    import llguidance

    limits = llguidance.LLParserLimits(max_items_in_row=_MOST_PARSER_ITEMS, verbose_errors=False)
    start = llguidance.LLMatcher(tokenizer, _OPTIONS + grammar.lark, log_level=0, limits=limits)
    if not start.is_error():
        start.compute_bitmask()  # The first takes longest, and shows a grammar that allows nothing.
    if start.is_error():
        raise _error(start, grammar.name)
    return start


def _error(state: "LLMatcher", name: str) -> InputError:
    """Without the place in the Lark text, which the caller never saw, nor a backtrace."""
    first, *others = state.get_error().splitlines()
    cause = first.partition("): ")[2] if first.startswith("at ") else first
    if reasons := [line.removeprefix("error: ") for line in others if line.startswith("error: ")]:  # Of a regex.
        cause = f"invalid regex: {reasons[0]}"
    if cause == "NoExtensionBias":
        cause = "no token can come next"
    return InputError(f"{name}: {cause:.{_LONGEST_CAUSE}}")
