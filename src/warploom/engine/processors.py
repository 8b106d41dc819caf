"""On the host: the settings that a step's graph does not apply, as tables by request slot.

Those are min-p, the frequency and presence penalties, the bias, and the bitmask of a grammar or of `min_tokens`. A step
in which a row needs one is *processed*: its words have `ProcessorInputs` after the others, and its tokens come from a
second launch of the sampler, after the graph. So other steps pay nothing for these settings, all steps share the same
graphs, and the host fills the bitmask while the graph runs.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from warploom.engine.request import Request

_FLOAT_SETTINGS = ("temperature", "min_p", "frequency_penalty", "presence_penalty")


class ProcessorInputs(NamedTuple):
    """By row, as in `Processors`. Views of int64 words, on the host or on the device."""

    count_rows: Any
    bias_rows: Any
    mask_rows: Any
    temperature: Any  # The graph's own sampler gets 0, which makes its unused draw cheap.
    min_p: Any
    frequency_penalty: Any
    presence_penalty: Any

    @classmethod
    def words(cls, rows: int) -> int:
        return len(cls._fields) * rows

    @classmethod
    def of(cls, words: Any, rows: int, float32: Any) -> "ProcessorInputs":
        by_row, floats = words[:cls.words(rows)].reshape(-1, rows), len(_FLOAT_SETTINGS)
        return cls(*by_row[:-floats], *by_row[-floats:].view(float32)[:, :rows])


class Processing(NamedTuple):
    """What a processed step has beside its words."""

    biases: dict[int, dict[int, float]]  # For slots that start anew: their `logit_bias`,
    answers: dict[int, list[int]]  # and the tokens that their penalties count so far.
    counts_tokens: bool
    masked: list[int]  # The row of each line of the bitmask.


class ProcessorSlots:
    """The last slot is for rows that draw nothing."""
    def __init__(self, slots: int) -> None:
        self._floats = np.zeros((len(_FLOAT_SETTINGS), slots), np.float32)
        self._bias_rows = np.full(slots, -1)
        # A slot is processed, and is masked, while its request has fewer tokens than this.
        self._processed_until: dict[int, float] = {}
        self._masked_until = np.zeros(slots)
        self._biases: dict[int, dict[int, float]] = {}
        self._answers: dict[int, list[int]] = {}

    def assign(self, slot: int, request: Request) -> None:
        params = request.params
        self._floats[:, slot] = _, min_p, frequency, presence = [params.setting(name) for name in _FLOAT_SETTINGS]
        masked_until = math.inf if request.matcher else request.least
        self._masked_until[slot], self._bias_rows[slot] = masked_until, slot if params.logit_bias else -1
        until = math.inf if min_p or frequency or presence or params.logit_bias else masked_until
        self.release(slot)
        if until > len(request.tokens):
            self._processed_until[slot] = until
        if params.logit_bias:
            self._biases[slot] = dict(params.logit_bias)
        if frequency or presence:
            self._answers[slot] = request.tokens[request.prompt_tokens:]

    def release(self, slot: int) -> None:
        for table in (self._processed_until, self._biases, self._answers):
            table.pop(slot, None)

    def apply_to(self, slots: list[int], lengths: list[int], drawing: int) -> bool:
        """Whether any of a step's first `drawing` rows needs them."""
        until = self._processed_until
        return bool(until) and any(lengths[row] < until.get(slots[row], 0) for row in range(drawing))

    def pack(self, slots: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, Processing]:
        """For a step's rows, padding included."""
        words = np.zeros(ProcessorInputs.words(len(slots)), np.int64)
        inputs, masked = ProcessorInputs.of(words, len(slots), np.float32), lengths < self._masked_until[slots]
        inputs.count_rows[:], inputs.bias_rows[:] = slots, self._bias_rows[slots]
        inputs.mask_rows[:] = np.where(masked, masked.cumsum() - 1, -1)
        for name, values in zip(_FLOAT_SETTINGS, self._floats.take(slots, 1), strict=True):
            getattr(inputs, name)[:] = values
        counts_tokens = bool(inputs.frequency_penalty.any() or inputs.presence_penalty.any())
        processing = Processing(self._biases, self._answers, counts_tokens, masked.nonzero()[0].tolist())
        self._biases, self._answers = {}, {}
        return words, processing
