"""`InferenceEngine`: XingLing's token-at-a-time interface, on the same runner as `LLM`."""

import os
from numbers import Integral
from typing import NamedTuple

import torch

from warploom.engine.cache.allocation import Allocation
from warploom.engine.cache.manager import CacheManager
from warploom.engine.limits import EngineArgs
from warploom.engine.model_runner import ModelRunner
from warploom.engine.params import SamplingParams
from warploom.engine.request import as_python, checked_ids, random_seed
from warploom.models.checkpoints import open_checkpoint, xingling
from warploom.models.decoder import Decoder
from warploom.models.loading import load_decoder, move_decoder, resolve_dtype
from warploom.ops.sample import NO_TOKEN
from warploom.runtime.device import resolve_device
from warploom.runtime.errors import InputError


class _Sequence(NamedTuple):
    tokens: list[int]
    penalised: list[int]
    seed: int


class _Session:
    """A runner whose whole cache belongs to one sequence."""
    def __init__(self, decoder: Decoder) -> None:
        self.runner = ModelRunner(decoder, EngineArgs(max_batch=1, prefix_cache=False).limits(decoder))
        self._cached: tuple[CacheManager, Allocation] | None = None  # If the cache is known to hold its tokens.

    def draw(self, sequence: _Sequence, params: SamplingParams) -> int:
        cached, self._cached = self._cached, None  # A step that fails may have changed a recurrent state.
        if cached is None or cached[1].tokens != sequence.tokens[:-1]:
            cached = CacheManager(self.runner.limits, prefix_cache=False), Allocation([])
        cache, allocation = cached
        allocation.tokens = sequence.tokens
        cache.request_slots.assign(0, params, sequence.seed, sequence.penalised)
        for step in cache.alone(allocation, 0):
            draws = self.runner.launch(step)
        token = draws.read()[0][0]
        if token == NO_TOKEN:
            raise self.runner.nan_error()
        self._cached = cached
        return token


class InferenceEngine:
    """One sequence, as ids, with no tokenizer. A call that raises changes nothing.

    The `*_id` attributes are for building chat turns: `im_start_id`, a role, `nl_id`, the text, `im_end_id`, `nl_id`.
    They can be set, and the engine itself does not read them.
    """
    def __init__(self, device: str | torch.device = "cpu", dtype: str | torch.dtype | None = None) -> None:
        self._device, self._dtype = resolve_device(device), resolve_dtype(dtype)
        self._session: _Session | None = None
        self._sequence: _Sequence | None = None
        self.im_start_id = xingling.IM_START
        self.im_end_id = xingling.IM_END
        self.nl_id = xingling.NEWLINE
        self.role_id_user = xingling.USER
        self.role_id_assistant = xingling.ASSISTANT

    def load(self, path: str | os.PathLike[str]) -> None:
        """Loads any model that `LLM` takes, and forgets the current sequence."""
        session = _Session(load_decoder(open_checkpoint(path), self._device, self._dtype))
        self._session, self._sequence = session, None

    def device(self) -> str:
        """Either "cpu" or "cuda"."""
        return self._device.type

    def to(self, device: str | torch.device) -> "InferenceEngine":
        """Moves the model. A sequence goes on where it was: its next step rebuilds the cache."""
        target = resolve_device(device)
        if target != self._device and self._session is not None:
            self._session = _Session(move_decoder(self._session.runner.decoder, target))
        self._device = target
        return self

    def next_token(
        self, input_ids: list[int] | int | None = None, temperature: float = 0.7, top_p: float = 0.9,
        repetition_penalty: float = 1.1, *, token: int | None = None
    ) -> int:
        """Draws one id. A list starts a new sequence; one id, or `token=`, extends the current one.

        The penalty covers the ids drawn since the last list, and not the prompt. A temperature of 0 is greedy.
        `torch.manual_seed` makes the draws repeatable.
        """
        if self._session is None:
            raise InputError("no model is loaded: call load(path) first")
        if (input_ids is None) == (token is None):
            raise InputError("expected either input_ids or token")
        given = as_python(token if input_ids is None else input_ids)
        limits = self._session.runner.limits
        params = SamplingParams(temperature=temperature, top_p=top_p,
                                repetition_penalty=repetition_penalty).with_defaults(
                                    {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
                                )

        if isinstance(given, Integral):
            added = checked_ids([given], limits.vocabulary, 1)
            current = self._sequence or _Sequence([], [], random_seed())
            if len(current.tokens) >= limits.context:
                raise InputError(f"the context of {limits.context:,} tokens is full: start again with a list")
            sequence = current._replace(tokens=current.tokens + added)
        else:
            tokens = checked_ids(given, limits.vocabulary, limits.context)
            sequence = _Sequence(tokens, [], random_seed())

        drawn = self._session.draw(sequence, params)
        self._sequence = sequence._replace(penalised=[*sequence.penalised, drawn])
        return drawn
