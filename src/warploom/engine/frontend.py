"""The part of an `LLM` that needs no device: it turns prompts into requests, and their tokens into text."""

from typing import Any, NamedTuple

from warploom.engine.chat_grammar import chat_grammar
from warploom.engine.grammar import Grammar, GrammarCompiler, Matcher
from warploom.engine.outputs import OutputProcessor
from warploom.engine.params import SamplingParams
from warploom.engine.reply import ReplyReader
from warploom.engine.request import Request, as_python, check_one_prompt, checked_ids
from warploom.engine.text.detokenizer import Detokenizer, TokenText, prompt_texts
from warploom.engine.text.tokenizer import ChatPrompt, Tokenizer
from warploom.runtime.errors import InputError

Prompt = str | list[int]


class FrontendArgs(NamedTuple):
    """From these, another process can make the same `Frontend`."""

    tokenizer: Any  # This and the next three are as in `Tokenizer`.
    plain_chatml: bool
    revision: str | None
    keeps_turns: bool
    asks_tokenizer_for_eos: bool
    stop_ids: frozenset[int]
    vocabulary: int
    sampling_defaults: dict[str, Any]
    max_context: int
    max_batch: int


class Frontend:
    def __init__(self, args: FrontendArgs) -> None:
        self.frontend_args, self.sampling_defaults = args, args.sampling_defaults
        self.max_context, self.max_batch = args.max_context, args.max_batch
        self._vocabulary, self._stop_ids = args.vocabulary, args.stop_ids
        self._asks_tokenizer_for_eos = args.asks_tokenizer_for_eos
        self.tokenizer = Tokenizer(args.tokenizer, args.max_context, args.plain_chatml, args.revision, args.keeps_turns)
        self.grammars = GrammarCompiler(self.tokenizer, args.stop_ids, args.vocabulary)

    @property
    def can_chat(self) -> bool:
        """Whether the model has a chat format. This loads the tokenizer."""
        return self.tokenizer.has_chat_format

    def make_request(
        self, prompt: Prompt, params: SamplingParams | None, grammar: Grammar | None = None
    ) -> OutputProcessor:
        """Checks a request. Its `matcher`, if it has a grammar, has yet to be compiled."""
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else as_python(prompt)
        check_one_prompt(ids)
        params, stop_ids = checked_params(params).with_defaults(self.sampling_defaults), self._stop_ids
        ids = checked_ids(ids, self._vocabulary, self.max_context - min(params.max_tokens, 1))
        params.check_ids(self._vocabulary)
        form = prompt.reply_format if isinstance(prompt, ChatPrompt) else None
        grammar = grammar or (chat_grammar(form, params, self.grammars) if form else Grammar.of(params))
        matcher = Matcher(grammar, len(ids)) if grammar else None
        if matcher or (self._asks_tokenizer_for_eos and not params.ignore_eos):
            stop_ids |= self.tokenizer.stop_ids
        detokenizer = Detokenizer(
            self.tokenizer.spell, ids if form is None or form.continues else [], params.stop_strings
        )
        request, parser = Request(ids, params, self.max_context, stop_ids, matcher), form and form.parser()
        reply = ReplyReader(parser, request, detokenizer, self.tokenizer.spell) if parser else None
        return OutputProcessor(request, detokenizer, reply)

    def token_texts(self, token_ids: list[int]) -> list[TokenText]:
        """For the server: each token's part in the text of a prompt."""
        return prompt_texts(self.tokenizer.spell, checked_ids(token_ids, self._vocabulary, self.max_context))


def checked_params(params: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise InputError(f"params: expected SamplingParams, got a {type(params).__name__}")
    return params or SamplingParams()
