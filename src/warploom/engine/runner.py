"""Runs the model for one sequence at a time: prefill eagerly, decode from a graph."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warploom.engine.kv_cache import PAGE_SIZE, KVCache, Lease, affordable_context
from warploom.engine.params import SamplingParams, check_whole_number
from warploom.engine.step_inputs import StepInputs
from warploom.models.decoder import Batch, Decoder
from warploom.ops.sample import sample
from warploom.runtime.backends import forced_backend
from warploom.runtime.device import needs_memory
from warploom.runtime.errors import CheckpointError, InputError
from warploom.runtime.graph import Graph

# Tokens that prefill takes at once. It bounds the memory that activations take.
PREFILL_CHUNK = {"cpu": 288, "cuda": 2048}


def random_seed() -> int:
    """A seed that follows `torch.manual_seed`."""
    return int(torch.randint(2**62, (), device="cpu"))


@dataclass(eq=False)
class Sequence:
    """All that is needed to go on with a text, on any runner.

    Both lists only ever grow. The lease must be released before another runner takes over.
    """

    tokens: list[int]
    penalised: list[int]
    seed: int
    lease: Lease = field(default_factory=Lease)


class Draw(NamedTuple):
    token: int
    logprobs: dict[int, float] | None


class Runner:
    """Threads may share a runner: they take turns, a step at a time."""

    @torch.inference_mode()
    def __init__(self, decoder: Decoder, max_context: int | None = None) -> None:
        if max_context is not None:
            check_whole_number("max_context", max_context, 2)
            if max_context > decoder.config.context:
                raise InputError(
                    f"max_context: expected at most the model's {decoder.config.context:,} tokens, "
                    f"got {max_context:,}"
                )
        self.decoder = decoder
        self.context = max_context or affordable_context(decoder)
        self.cache = KVCache(decoder, self.context)
        self._inputs = StepInputs(self.cache.pages, decoder.config.vocabulary, decoder.device)
        self._graph: Graph[tuple[Tensor, Tensor]] | None = None
        self._turn = threading.Lock()

    @torch.inference_mode()
    def draw(self, sequence: Sequence, params: SamplingParams) -> Draw:
        """Runs the tokens that the cache lacks, and draws the next. The caller appends it.

        If this is interrupted, calling it again gives the same result.
        """
        with self._turn, needs_memory("the model's activations", self.decoder.device):
            tokens, lease = sequence.tokens, sequence.lease
            self.cache.reserve(lease, len(tokens))
            lease.filled = min(lease.filled, len(tokens) - 1)
            self._inputs.write(tokens, lease.pages, sequence.seed, params)
            if params.repetition_penalty != 1:
                self._inputs.mark_seen(sequence.penalised)

            if lease.filled < len(tokens) - 1:
                for hidden in self._prefill(tokens, lease):
                    last = hidden[-1:]
                logits, drawn = self._sample(last)
            elif forced_backend() is not None:
                logits, drawn = self._decode()
            else:
                self._graph = self._graph or Graph(self._decode, self.decoder.device)
                logits, drawn = self._graph.replay()

            token = int(drawn.item())
            lease.filled = len(tokens)
            if token == 0:  # What `sample` gives for a row of NaN.
                self._check_finite(logits)
            wanted = params.logprobs
            return Draw(token, None if wanted is None else _logprobs(logits[0], token, wanted))

    @torch.inference_mode()
    def logits(self, tokens: list[int]) -> Tensor:
        """float32 `[tokens, vocabulary]`, on the model's device."""
        shape, device = (len(tokens), self.decoder.config.vocabulary), self.decoder.device
        what = f"the logits of {len(tokens):,} tokens"
        with self._turn, needs_memory(what, device, 4 * shape[0] * shape[1]):
            with torch.inference_mode(False):  # The caller may want to change them in place.
                logits = torch.empty(shape, dtype=torch.float32, device=device)
            lease = Lease()
            try:
                self.cache.reserve(lease, len(tokens))
                chunks = logits.split(PREFILL_CHUNK[device.type])
                for hidden, out in zip(self._prefill(tokens, lease), chunks, strict=True):
                    self.decoder.logits(hidden, out)
                self._check_finite(logits[-1])  # Also waits, before the pages are given back.
            finally:
                lease.release()
            return logits

    def _prefill(self, tokens: list[int], lease: Lease) -> Iterator[Tensor]:
        """The hidden states of the tokens that `lease` does not hold yet, a chunk at a time."""
        device, pages = self.decoder.device, np.array(lease.pages)
        for start in range(lease.filled, len(tokens), PREFILL_CHUNK[device.type]):
            end = min(len(tokens), start + PREFILL_CHUNK[device.type])
            positions = np.arange(start, end)
            slots = pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
            fields = (tokens[start:end], positions, slots, pages, [end])
            packed = torch.from_numpy(np.concatenate(fields, dtype=np.int64)).to(device)
            batch = Batch(*packed.split([len(values) for values in fields]))
            batch = batch._replace(page_table=batch.page_table[None])
            yield self.decoder.hidden_states(batch, self.cache.tensors)

    def _decode(self) -> tuple[Tensor, Tensor]:
        return self._sample(self.decoder.hidden_states(self._inputs.batch, self.cache.tensors))

    def _sample(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = hidden.new_empty((1, self.decoder.config.vocabulary), dtype=torch.float32)
        return self.decoder.logits(hidden, logits), sample(logits, **self._inputs.sampling)

    def _check_finite(self, logits: Tensor) -> None:
        if logits.isnan().any():
            raise CheckpointError(
                f"the model's output is NaN: its weights are damaged, or it overflows "
                f"{self.decoder.dtype} and needs another dtype"
            )


def _logprobs(logits: Tensor, token: int, count: int) -> dict[int, float]:
    logprobs = logits.log_softmax(0)
    best = logprobs.topk(min(count, len(logprobs)))
    top = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return {token: float(logprobs[token]), **dict(top)}
