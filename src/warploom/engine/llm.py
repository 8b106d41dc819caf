"""`LLM`: text or ids in, text and ids out."""

import dataclasses
import functools
import os
from collections.abc import Generator, Iterable, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from warploom.engine.completion import Completion, FinishReason
from warploom.engine.params import SamplingParams
from warploom.engine.prompts import as_python, checked_ids
from warploom.engine.runner import Runner, Sequence, random_seed
from warploom.engine.text_stream import TextStream
from warploom.engine.tokenizer import Message, Tokenizer
from warploom.models.checkpoints import open_checkpoint
from warploom.models.loading import load_decoder, resolve_dtype
from warploom.runtime.device import resolve_device
from warploom.runtime.errors import InputError

Prompt = str | list[int]


class LLM:
    """A model on a device, with its KV cache. Threads and open streams may share one.

    Args:
        model: A hub name or a folder in transformers' layout; or XingLing's `.pth` or export.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        dtype: "bfloat16", "float16" or "float32". By default the checkpoint's own.
        tokenizer: A hub name, a folder or a transformers tokenizer. By default the model's own,
            and Qwen3's for XingLing. It loads when text is first needed.
        max_context: The most tokens that a prompt and its answer may have together. By default
            the model's limit, or as much of it as fits in memory.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        tokenizer: Any = None,
        *,
        max_context: int | None = None,
    ) -> None:
        self.device, wanted_dtype = resolve_device(device), resolve_dtype(dtype)
        checkpoint = open_checkpoint(model)
        self._runner = Runner(load_decoder(checkpoint, self.device, wanted_dtype), max_context)
        self.dtype, self.max_context = self._runner.decoder.dtype, self._runner.context
        self._vocabulary, self._stop_ids = checkpoint.config.vocabulary, checkpoint.stop_ids
        source = checkpoint.tokenizer if tokenizer is None else tokenizer
        self._tokenizer = Tokenizer(source, self.max_context, checkpoint.plain_chatml)

    @property
    def can_chat(self) -> bool:
        """Whether the model has a chat format. This loads the tokenizer."""
        return self._tokenizer.has_chat_format

    def generate(
        self, prompts: Prompt | Iterable[Prompt], params: SamplingParams | None = None
    ) -> list[Completion]:
        """Continues one prompt or several, as they are. All are checked before any is run."""
        prompts, params = as_python(prompts), _checked(params)
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            listed: list[Any] = [prompts]
        else:
            listed = list(prompts)
            listed = [listed] if listed and isinstance(listed[0], Integral) else listed
        encoded = [self._encode(prompt) for prompt in listed]
        return [_join(self._stream(ids, params)) for ids in encoded]

    def chat(self, messages: list[Message], params: SamplingParams | None = None) -> Completion:
        """The assistant's next turn, for messages such as `{"role": "user", "content": "Hi"}`."""
        ids = self._encode(self._tokenizer.encode_chat(messages))
        return _join(self._stream(ids, _checked(params)))

    def stream(
        self, prompt_or_messages: Prompt | list[Message], params: SamplingParams | None = None
    ) -> Generator[Completion, None, None]:
        """A Completion for each token, holding only what is new. Closing it cancels the request."""
        prompt: Any = prompt_or_messages
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = self._tokenizer.encode_chat(prompt)
        return self._stream(self._encode(prompt), _checked(params))

    def logits(self, token_ids: list[int]) -> Tensor:
        """float32 `[tokens, vocabulary]` on the model's device: row i scores token i + 1."""
        return self._runner.logits(checked_ids(token_ids, self._vocabulary, self.max_context))

    def _encode(self, prompt: Prompt) -> list[int]:
        ids = self._tokenizer.encode(prompt) if isinstance(prompt, str) else as_python(prompt)
        if isinstance(ids, bytes | Mapping) or not isinstance(ids, Iterable):
            advice = " (messages go to `chat`)" if isinstance(ids, Mapping) else ""
            raise InputError(
                f"prompt: expected a string or a list of token ids, "
                f"got a {type(ids).__name__}{advice}"
            )
        return checked_ids(ids, self._vocabulary, self.max_context - 1)

    def _stream(self, ids: list[int], params: SamplingParams) -> Generator[Completion, None, None]:
        prompt_tokens = len(ids)
        budget = min(params.max_tokens, self.max_context - prompt_tokens)
        text = TextStream(self._tokenizer.decode, ids, params.stop_strings)
        seed = random_seed() if params.seed is None else params.seed
        sequence = Sequence(tokens=ids, penalised=ids, seed=seed)
        try:
            for count in range(1, budget + 1):
                token, logprobs = self._runner.draw(sequence, params)
                ids.append(token)
                ended = token in self._stop_ids and not params.ignore_eos
                stopped = text.push(None if ended else token, last=ended or count == budget)
                reason: FinishReason | None = "length" if count == budget else None
                reason = "stop" if ended or stopped else reason
                spell = functools.partial(text.text, count - 1, count)
                listed = None if logprobs is None else [logprobs]
                yield Completion([token], reason, listed, prompt_tokens, spell)
                if reason is not None:
                    return
        finally:
            sequence.lease.release()


def _checked(params: SamplingParams | None) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise InputError(f"params: expected SamplingParams, got a {type(params).__name__}")
    return params or SamplingParams()


def _join(stream: Iterable[Completion]) -> Completion:
    pieces = list(stream)
    return dataclasses.replace(
        pieces[-1],
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=[entry for piece in pieces for entry in piece.logprobs or ()] or None,
        _spell=functools.partial(_joined_text, pieces),
    )


def _joined_text(pieces: list[Completion]) -> str:
    return "".join(piece.text for piece in pieces)
