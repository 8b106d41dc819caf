"""Draws a step's tokens on the device, and reports their log-probabilities."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from warploom.engine.batch import Inputs
from warploom.engine.input_buffers import send
from warploom.engine.request import LOGPROB
from warploom.ops.sample import sample_step
from warploom.primitives.integers import cdiv


class Arrival(Protocol):
    """A CUDA event, or what waits for one."""
    def synchronize(self) -> None:
        ...


class SamplerOutput(NamedTuple):
    """A step's results, on their way to the host."""

    tokens: Tensor
    wanted: dict[int, int]  # `Step.logprobs`.
    logprobs: list[Tensor]  # Ids and values for those rows: the drawn token, and then the best.
    arrival: Arrival | None

    def read(self) -> tuple[list[int], dict[int, bytes]]:
        """Each row's token, and the `LOGPROB` entries of the rows that report them."""
        if self.arrival is not None:
            self.arrival.synchronize()
        if not self.wanted:
            return self.tokens.tolist(), {}
        entries = np.rec.fromarrays([part.numpy() for part in self.logprobs], LOGPROB).view(LOGPROB)
        rows = zip(self.wanted.items(), np.asarray(entries), strict=True)
        return self.tokens.tolist(), {row: all[:1 + best].tobytes() for (row, best), all in rows}


class Sampler:
    """`logits` has a row for each of a step's. `seen` has a line for each request slot: the tokens to penalise."""
    def __init__(self, rows: int, vocabulary: int, device: torch.device) -> None:
        self.logits = torch.empty((rows, vocabulary), dtype=torch.float32, device=device)
        self.seen = torch.zeros((rows + 1, cdiv(vocabulary, 16) * 16), dtype=torch.bool, device=device)

    def reset(self, slot: int, tokens: list[int]) -> None:
        line = np.zeros(self.seen.shape[1], bool)
        line[tokens] = True
        # As words it is too short for torch to wake its own threads, which would then spin.
        send(line.view(np.int64), self.seen[slot].view(torch.int64))

    def __call__(self, inputs: Inputs) -> Tensor:
        logits, settings = self.logits[:len(inputs.seeds)], [
            inputs.temperature, inputs.top_k, inputs.top_p, inputs.penalty
        ]
        seen = self.seen[:, :logits.shape[1]]
        return sample_step(logits, settings, seen, inputs.request_slots, inputs.seeds, inputs.kv_lens)

    def logprobs(self, wanted: dict[int, int], drawn: Tensor) -> list[Tensor]:
        """On their way to the host. From a GPU they go to pinned memory, which torch lends until each copy is done."""
        rows = send(np.array(list(wanted), np.int64), drawn.new_empty(len(wanted)))
        logprobs = self.logits[rows].log_softmax(1)
        ids = torch.cat([drawn[rows, None].clamp(min=0), logprobs.topk(max(wanted.values())).indices], 1)
        return [part.to("cpu", non_blocking=True) for part in (ids, logprobs.gather(1, ids))]
