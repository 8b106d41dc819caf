"""The pages and settings of the running requests, as tables from which steps are packed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from warploom.engine.limits import PAGE_SIZE, Limits, pages_for
from warploom.engine.params import NEUTRAL, SamplingParams
from warploom.engine.step import Inputs, Shape, Step


class Row(NamedTuple):
    seat: int
    tokens: int
    end: int  # The request's length after these tokens.
    draws: bool  # False for all but the last chunk of a prompt.


class Seats:
    """One more seat than a batch has is `spare`. Rows that draw nothing take its settings."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self.spare = limits, limits.pace.max_batch
        self.pages = np.zeros((self.spare + 1, pages_for(limits.context)), np.int64)
        self._integers = np.zeros((3, self.spare + 1), np.int64)
        self._floats = np.zeros((3, self.spare + 1), np.float32)
        self._logprobs: dict[int, int] = {}
        self._seen: dict[int, list[int]] = {}
        self.assign(self.spare, SamplingParams(temperature=0), 0, [])

    def assign(self, seat: int, params: SamplingParams, seed: int, penalised: list[int]) -> None:
        """`penalised` is all that has been seen so far. The runner adds what it draws."""
        params = params.with_defaults(NEUTRAL)
        penalises, top_k = params.repetition_penalty != 1, int(params.top_k or 0)
        line = seat if penalises else self.spare
        self._integers[:, seat] = (line, int(seed) % 2**63, min(top_k, self._limits.vocabulary))
        self._floats[:, seat] = (params.temperature, params.top_p, params.repetition_penalty)
        self._logprobs.pop(seat, None)
        if params.logprobs is not None:
            self._logprobs[seat] = min(params.logprobs, self._limits.vocabulary)
        if penalises:
            self._seen[seat] = list(penalised)

    def pack(self, rows: list[Row], ids: list[int], sources: list[int]) -> Step:
        """The first rows have a source each, and no ids. `ids` holds the tokens of the others."""
        count, fed, pace = len(rows), len(sources), self._limits.pace
        seats, counts, ends, draws = np.array([*zip(*rows, strict=True)])
        total = fed + len(ids)
        shape = Shape(total, count, decodes=total == count)
        shape = shape.padded(pace) if pace.pads else shape
        drawing = np.where(draws, seats, self.spare)
        words, inputs = self._start(shape, drawing)

        at: slice | np.ndarray = slice(count)
        owners, positions = seats, ends - 1
        if not shape.decodes:
            sums = counts.cumsum()
            bounds = sums + (np.arange(count) >= counts.argmax()) * (shape.tokens - total)
            inputs.offsets[1 : count + 1], inputs.last_tokens[:count] = bounds, bounds - 1
            from_end = np.arange(total) - sums.repeat(counts)
            at, positions = bounds.repeat(counts) + from_end, ends.repeat(counts) + from_end
            owners = seats.repeat(counts)
        page, within = np.divmod(positions, PAGE_SIZE)
        inputs.ids[at], inputs.positions[at] = [0] * fed + ids, positions
        inputs.slots[at] = self.pages[owners, page] * PAGE_SIZE + within
        inputs.kv_lens[:count], inputs.sources[:fed] = ends, sources

        listed = enumerate(drawing.tolist()) if self._logprobs else ()
        logprobs = {row: self._logprobs[seat] for row, seat in listed if seat in self._logprobs}
        seen, self._seen = self._seen, {}
        table = self.pages[seats, : pages_for(max(ends.tolist()))]
        penalises = min(inputs.seats.tolist()) < self.spare
        return Step(shape, words, table, fed, seen, penalises, logprobs)

    def alone(self, seat: int, tokens: list[int], start: int = 0) -> Iterator[Step]:
        """The steps that run `tokens` from `start` on, with no other row."""
        for at in range(start, len(tokens), size := self._limits.pace.step_tokens):
            ids = tokens[at : at + size]
            yield self.pack([Row(seat, len(ids), at + len(ids), at + size >= len(tokens))], ids, [])

    def padding(self, shape: Shape) -> Step:
        """A step that changes nothing."""
        words, _ = self._start(shape, np.array([], np.int64))
        return Step(shape, words, self.pages[[self.spare], :1], 0, {}, False, {})

    def _start(self, shape: Shape, drawing: np.ndarray) -> tuple[np.ndarray, Inputs]:
        """Words in which all is padding, but for the first rows' settings."""
        words = np.zeros(shape.words, np.int64)
        inputs, seats = Inputs.of(words, shape, np.float32), np.full(shape.rows, self.spare)
        seats[: len(drawing)] = drawing
        inputs.slots[:], inputs.offsets[1:] = -1, shape.tokens
        inputs.seats[:], inputs.seeds[:], inputs.top_k[:] = self._integers.take(seats, 1)
        inputs.temperature[:], inputs.top_p[:], inputs.penalty[:] = self._floats.take(seats, 1)
        return words, inputs
