"""The batch on the host: the slots of the running requests, and the steps that are packed from them.

A step is plain data, and all that a runner is told. A row is one request's part of a step. Steps may be padded to a
`Shape`. A padding row has no keys. Padding tokens store nothing, and stand before the real tokens of the longest row:
attention lines up a row's last query with its last key, so they change no result. Recurrent layers skip them. Where
rows share pages or have packed drafts, they go to a padding row if there is one, and attention spends nothing on them.

In a step that verifies drafts, a token is drawn after each token of a draft too. Either every row is padded to one
width, or the rows are *packed* as chunks of prompts are, and may have such chunks beside them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from warploom.engine.cache_layout import PAGE_SIZE, pages_for
from warploom.engine.limits import Limits, StepPolicy
from warploom.engine.params import SamplingParams
from warploom.engine.processors import Processing, ProcessorSlots
from warploom.ops.attention.select import SHORT_CONTEXT

_TOKEN_FIELDS, _INTEGER_FIELDS, _FLOAT_FIELDS, _STATE_FIELDS = 2, 12, 3, 4
_ROW_FIELDS = 6  # The first of the integer fields. The others are by draw.

# Each bucket is a graph to capture, and the gap below it is wasted on padding.
_DECODE_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 224, 32), 208, *range(256, 1024, 64))
_MIXED_TOKENS = (32, 64, *range(128, 1024, 128), *range(1024, 2048, 256), *range(2048, 6144, 512), 6144, 7168)
# Only the head and the sampler pay for padding rows, which matters less in a long step.
_MIXED_ROWS, _LONG_ROWS, _LONG_TOKENS = (1, 8, 64, 128, 256), (1, 64, 256), 2048
_PACKED_ROWS, _PACKED_TOKENS = 64, range(64, 1024 + 1)


class Shape(NamedTuple):
    tokens: int
    rows: int
    decodes: bool  # Every row has `width` tokens: one, unless the step verifies drafts.
    is_short: bool = False  # One request decodes, within `SHORT_CONTEXT` tokens. That has its own attention kernel.
    shares: bool = False  # Attention reads the pages that rows share only once.
    packed_draws: int = 0  # Above 0 if it verifies packed drafts.

    @property
    def draws(self) -> int:
        return self.packed_draws or self.rows * self.width

    @property
    def width(self) -> int:
        """The draws of a row, unless they are packed."""
        return self.tokens // self.rows if self.decodes else 1

    @property
    def verifies(self) -> bool:
        return self.width > 1 or self.packed_draws > 0

    def token_words(self, groups: int, has_states: bool) -> int:
        return (_TOKEN_FIELDS + groups + has_states) * self.tokens

    def words(self, groups: int, has_states: bool) -> int:
        by_row = _INTEGER_FIELDS + _FLOAT_FIELDS + _STATE_FIELDS * has_states
        return self.token_words(groups, has_states) + by_row * (self.draws + 1)

    def padded(self, policy: StepPolicy) -> "Shape":
        def bucket(count: int, sizes: tuple[int, ...], most: int) -> int:
            return min(next((size for size in sizes if size >= count), most), most)

        if self.packed_draws:
            return self
        if self.decodes:
            rows = bucket(self.rows, _DECODE_ROWS, policy.max_batch)
            return Shape(rows * self.width, rows, True, self.is_short, self.shares and rows > 1)
        tokens = bucket(self.tokens, _MIXED_TOKENS, policy.step_tokens)
        shares = self.shares and self.rows > 1 and tokens <= _LONG_TOKENS  # In a longer step it would save little.
        rows = bucket(self.rows, _LONG_ROWS if tokens > _LONG_TOKENS or shares else _MIXED_ROWS, policy.max_batch)
        return Shape(tokens, rows, False, shares=shares)


def token_buckets(policy: StepPolicy) -> list[int]:
    """The sizes that a step with a prompt's chunk is padded to, the smallest first."""
    return [*(size for size in _MIXED_TOKENS if size < policy.step_tokens), policy.step_tokens]


def verifying_shapes(policy: StepPolicy, rows: int) -> list[Shape]:
    """Those in which so many requests can have drafts, the narrowest first."""
    shapes = (Shape(rows * width, rows, True) for width in policy.widths)
    padded = (shape.padded(policy) if policy.pads else shape for shape in shapes)
    return [shape for shape in padded if shape.tokens <= policy.verified_tokens]


def packed_shapes(policy: StepPolicy) -> list[Shape]:
    """Those with packed drafts, the smallest first. Their last row is always padding."""
    rows = min(_PACKED_ROWS, policy.max_batch, policy.packed_draws)
    sizes = [size for size in token_buckets(policy) if size in _PACKED_TOKENS and rows]
    return [Shape(size, rows, False, packed_draws=min(size, policy.packed_draws)) for size in sizes]


def padded_shapes(policy: StepPolicy) -> list[Shape]:
    """Every one that can occur, the largest first."""
    rows, tokens = range(1, policy.max_batch + 1), token_buckets(policy)
    shapes = [Shape(count, count, True) for count in rows]
    shapes += [Shape(size, count, False) for size in tokens for count in rows if count < size]
    shapes += [shape for count in rows for shape in verifying_shapes(policy, count)]
    shapes += [shape._replace(is_short=True) for shape in shapes if shape.decodes and shape.rows == 1]
    shapes += packed_shapes(policy)
    if policy.shared_pages < math.inf:
        shapes += [shape._replace(shares=True) for shape in shapes]
    return sorted({shape.padded(policy) for shape in shapes}, reverse=True)


class Inputs(NamedTuple):
    """Views of a step's int64 words: arrays on the host, and tensors on the device."""

    ids: Any
    positions: Any
    slots: Any  # [groups, tokens]
    offsets: Any  # Where each row's tokens start, and where the last row's end.
    draw_offsets: Any  # The same for the draws of the rows that `Speculation` tracks.
    kv_lens: Any
    counts: Any  # Of each row's real tokens.
    sources: Any  # Of a row that is fed: the row of the step before that drew its token.
    histories: Any  # Of a row that `Speculation` tracks: its line of the `History`.
    last_tokens: Any  # This and the next eight are by draw: the token that it follows,
    drafted: Any  # and how many up to that one are a draft's.
    noise_offsets: Any  # Without drafts, these are `kv_lens`.
    request_slots: Any  # Each draw's line of the `seen` table.
    seeds: Any
    top_k: Any
    temperature: Any
    top_p: Any
    penalty: Any
    # With recurrent layers: those of `Sequences` and `Deferred`.
    checkpoints: Any = None
    state_sources: Any = None
    state_slots: Any = None
    pending: Any = None
    defers: Any = None

    @classmethod
    def of(cls, words: Any, shape: Shape, float32: Any, groups: int = 1, has_states: bool = False) -> "Inputs":
        split, rows, draws = shape.token_words(groups, has_states), shape.rows, shape.draws
        by_token = words[:split].reshape(-1, shape.tokens)
        by_row = words[split:shape.words(groups, has_states)].reshape(-1, draws + 1)
        integers, floats = by_row[:_INTEGER_FIELDS], by_row[-_FLOAT_FIELDS:].view(float32)
        states = [by_token[_TOKEN_FIELDS + groups], *by_row[_INTEGER_FIELDS:-_FLOAT_FIELDS, :rows]
                  ] if has_states else [None] * (1 + _STATE_FIELDS)
        slots = by_token[_TOKEN_FIELDS:_TOKEN_FIELDS + groups]
        of_rows = [*integers[:2, :rows + 1], *integers[2:_ROW_FIELDS, :rows]]
        of_draws = [*integers[_ROW_FIELDS:, :draws]]
        if not shape.verifies:
            of_draws[2] = of_rows[2]
        return cls._make((by_token[0], by_token[1], slots, *of_rows, *of_draws, *floats[:, :draws], *states))


class Scoring(NamedTuple):
    """The tokens of a step at which the prompt's next token gets its log-probability."""

    tokens: np.ndarray  # [2, count]: their places in the step, and those next tokens.
    best: int  # So many best tokens get theirs too.


class ScoredChunk(NamedTuple):
    """The same for one row, from its first token on."""

    row: int
    position: int  # Of that token, in its prompt.
    targets: list[int]
    best: int


class Speculation(NamedTuple):
    """What a step does with the `History`, the requests' tokens on the device."""

    tracked: int  # So many first rows add what they draw to it,
    gathered: int = 0  # and so many take their tokens and positions from it.
    uploads: Sequence[tuple[int, int, np.ndarray]] = ()  # What it lacks: a line, a position, and the tokens from there.
    draft_steps: Sequence["Step"] = ()  # Of the draft model. They run first.
    shift: int = 0  # In one of those: as in `Gather`.


class Step(NamedTuple):
    shape: Shape
    words: np.ndarray
    page_table: np.ndarray  # [rows, groups, pages]: of the real rows, and only as wide as the longest.
    fed: int  # So many first rows take their token from the step before, on the device.
    seen: dict[int, list[int]]  # For slots that start anew: the tokens to penalise.
    penalises: bool
    logprobs: dict[int, int]  # For draws that report them: of how many best tokens.
    processing: Processing | None = None
    scoring: Scoring | None = None
    speculation: Speculation | None = None
    draw_ends: Sequence[int] = ()  # If it verifies drafts: where the draws of each row that draws end.


class Rows(NamedTuple):
    """A step's rows, by column. The first have a source each, and `ids` holds the tokens of the others."""

    slots: list[int]
    counts: list[int]  # Of tokens.
    ends: list[int]  # The request's length after these tokens, but for a draft.
    sources: list[int]
    ids: list[int]
    drawing: int  # So many first rows draw: all, unless the last ends within its prompt.
    scored: Sequence[ScoredChunk] = ()
    shared_pages: int = 0  # That running requests would read again, if each read its own.
    width: int = 1  # With more, the step verifies drafts, and has neither `sources` nor `ids`.
    unverified: int = 0  # The step before may yet add up to so many tokens to `ends`.
    histories: Sequence[int] = ()  # Of the first rows.
    packed: Shape | None = None  # With one of `packed_shapes`, it has no `sources`,
    drafts: Sequence[int] = ()  # and its first rows have drafts of these lengths after their `counts`.

    @property
    def reach(self) -> int:
        """The most tokens that a request can have in this step."""
        return max(self.ends) + self.unverified + max(self.drafts, default=self.width - 1)


class RequestSlots:
    """The pages, states and settings of the running requests, as tables.

    One more slot than a batch has is `spare`. Rows that draw nothing take its settings.
    """
    def __init__(self, limits: Limits) -> None:
        self._limits, self.spare = limits, limits.policy.max_batch
        self._fields = limits.layout.groups, limits.states > 0
        self.pages = np.zeros((self.spare + 1, limits.layout.groups, pages_for(limits.context)), np.int64)
        self._pages_by_group = [*self.pages.swapaxes(0, 1)]
        # Where the next step reads each, where it writes, and the count of its deferred updates.
        self.states = np.zeros((3, self.spare + 1), np.int64)
        self._all_spare = np.full(limits.policy.draws, self.spare)
        self._numbers = np.arange(limits.policy.draws + 1)
        self._checkpoints: list[tuple[int, int, int]] = []
        self._integers = np.zeros((3, self.spare + 1), np.int64)
        self._floats = np.zeros((3, self.spare + 1), np.float32)
        self._logprobs: dict[int, int] = {}
        self._seen: dict[int, list[int]] = {}
        self.processors = ProcessorSlots(self.spare + 1)
        self.assign(self.spare, SamplingParams(temperature=0), 0, [])

    def assign(self, slot: int, params: SamplingParams, seed: int, penalised: list[int]) -> None:
        """`penalised` is all that has been seen so far. The runner adds what it draws."""
        penalty, top_k = params.setting("repetition_penalty"), int(params.setting("top_k"))
        penalises = penalty != 1
        line = slot if penalises else self.spare
        self._integers[:, slot] = (line, int(seed) % 2**63, min(top_k, self._limits.vocabulary))
        self._floats[:, slot] = (params.setting("temperature"), params.setting("top_p"), penalty)
        self._logprobs.pop(slot, None)
        if params.logprobs is not None:
            self._logprobs[slot] = min(params.logprobs, self._limits.vocabulary)
        if penalises:
            self._seen[slot] = list(penalised)

    def checkpoint(self, slot: int, tokens: int, state: int) -> None:
        """Has the next step also write a request's state after so many tokens into `state`."""
        self._checkpoints.append((slot, tokens, state))

    def pack(self, rows: Rows) -> Step:
        if rows.width > 1:
            return self._pack_one_width(rows)
        count, fed = len(rows.slots), len(rows.sources)
        request_slots, ends = np.fromiter(rows.slots, np.int64, count), np.fromiter(rows.ends, np.int64, count)
        total = fed + len(rows.ids)
        shape = self._shape(rows, total, decodes=total == count)
        drawing, draws = request_slots[:rows.drawing], np.ones(rows.drawing, np.int64)
        if shape.verifies:
            ends[:len(rows.drafts)] += rows.drafts
            draws[:len(rows.drafts)] += rows.drafts
            drawing = drawing.repeat(draws)
        words, inputs = self._start(shape, drawing)

        at: slice | np.ndarray = slice(count)
        owners, positions, bounds = request_slots, ends - 1, self._numbers[1:count + 1]
        inputs.counts[:count] = 1
        if not shape.decodes:
            counts = np.array(rows.counts)
            counts[:len(rows.drafts)] = draws[:len(rows.drafts)]
            bounds = counts.cumsum()
            if count == shape.rows or self._limits.states or not (shape.shares or shape.verifies):
                bounds[counts.argmax():] += shape.tokens - total
            inputs.counts[:count], inputs.last_tokens[:count] = counts, bounds - 1
            from_end = _from_end(counts)
            at, positions = bounds.repeat(counts) + from_end, ends.repeat(counts) + from_end
            owners = request_slots.repeat(counts)
        inputs.offsets[1:count + 1] = bounds
        if rows.histories:
            inputs.draw_offsets[1:rows.drawing + 1] = draws.cumsum()
        if shape.verifies:
            from_end = _from_end(draws)
            inputs.last_tokens[:len(drawing)] = bounds[:rows.drawing].repeat(draws) + from_end
            inputs.drafted[:len(drawing)] = draws.repeat(draws) + from_end
            inputs.noise_offsets[:len(drawing)] = ends[:rows.drawing].repeat(draws) + from_end + 1
        page, within = np.divmod(positions, PAGE_SIZE)
        if rows.ids:
            inputs.ids[at] = [0] * fed + rows.ids
        inputs.positions[at] = positions
        for group, pages in enumerate(self._pages_by_group):
            inputs.slots[group][at] = pages[owners, page] * PAGE_SIZE + within
        inputs.kv_lens[:count], inputs.sources[:fed] = ends, rows.sources
        if self._limits.states:
            self._pack_states(rows, request_slots, inputs, may_defer=shape.decodes and not rows.unverified)
        return self._step(rows, shape, words, inputs, request_slots, drawing)

    def padding(self, shape: Shape) -> Step:
        """A step that changes nothing."""
        words, _ = self._start(shape, np.array([], np.int64))
        return Step(shape, words, self.pages[[self.spare], :, :1], 0, {}, False, {})

    def _shape(self, rows: Rows, tokens: int, decodes: bool) -> Shape:
        policy, count = self._limits.policy, len(rows.slots)
        if not policy.pads:
            return Shape(tokens, count, decodes)
        shape = rows.packed or Shape(tokens, count, decodes, decodes and count == 1 and rows.reach <= SHORT_CONTEXT)
        return shape._replace(shares=rows.shared_pages >= policy.shared_pages).padded(policy)

    def _pack_one_width(self, rows: Rows) -> Step:
        """The device fills in the real tokens. `rows.ends` is where they start: after the first of each row."""
        count, request_slots = len(rows.slots), np.array(rows.slots)
        shape = self._shape(rows, count * rows.width, decodes=True)
        index = np.arange(-rows.width, 0) + np.array(rows.counts)[:, None]  # Among its row's real tokens.
        drawing = np.where(index >= 0, request_slots[:, None], self.spare).ravel()
        words, inputs = self._start(shape, drawing)
        inputs.counts[:count], inputs.drafted[:index.size] = rows.counts, index.ravel()
        inputs.offsets[:] = inputs.draw_offsets[:] = self._numbers[:shape.draws + 1:rows.width]
        inputs.last_tokens[:] = self._numbers[:shape.draws]
        inputs.noise_offsets[:index.size] = (np.array(rows.ends)[:, None] + index).ravel() * (drawing < self.spare)
        if self._limits.states:
            self._pack_states(rows, request_slots, inputs, may_defer=False)
        return self._step(rows, shape, words, inputs, request_slots, drawing)

    def _step(
        self, rows: Rows, shape: Shape, words: np.ndarray, inputs: Inputs, request_slots: np.ndarray,
        drawing: np.ndarray
    ) -> Step:
        """`drawing` has the slot of each of the first draws."""
        listed = enumerate(drawing.tolist()) if self._logprobs else ()
        logprobs = {draw: self._logprobs[slot] for draw, slot in listed if slot in self._logprobs}
        seen, self._seen = self._seen, {}
        table = self.pages[request_slots, :, :pages_for(rows.reach)]
        if rows.histories:
            inputs.histories[:len(rows.histories)] = rows.histories
        penalises = bool(inputs.request_slots[inputs.request_slots.argmin()] < self.spare)
        processing, scoring = None, _scoring(rows, inputs) if rows.scored else None
        # Unlike those that are looked up, a model's drafts may have tokens that `seen` lacks.
        has_unseen = penalises and rows.width > 1 and self._limits.drafter == "model"
        if has_unseen or self.processors.apply_to(rows.slots, rows.ends, rows.drawing):
            more, processing = self.processors.pack(self._padded(shape, drawing), inputs.noise_offsets)
            inputs.temperature[:] = 0
            words = np.concatenate([words, more])
        draw_ends = inputs.draw_offsets[1:rows.drawing + 1].tolist() if shape.verifies else ()
        return Step(
            shape, words, table, len(rows.sources), seen, penalises, logprobs, processing, scoring, None, draw_ends
        )

    def _pack_states(self, rows: Rows, request_slots: np.ndarray, inputs: Inputs, may_defer: bool) -> None:
        count, (sources, targets, pending) = len(request_slots), self.states.take(request_slots, 1)
        inputs.state_sources[:count], inputs.state_slots[:count], inputs.pending[:count] = sources, targets, pending
        if may_defer:  # A row that draws goes on a token at a time, from a length that is known.
            defers = (sources == targets) & (inputs.kv_lens[:count] % self._limits.policy.state_period > 0)
            inputs.defers[:rows.drawing] = defers[:rows.drawing]
        self.states[::2, request_slots] = targets, (pending + 1) * inputs.defers[:count]
        while self._checkpoints:
            slot, tokens, state = self._checkpoints.pop()
            row = rows.slots.index(slot)
            inputs.checkpoints[inputs.last_tokens[row] - (rows.ends[row] - tokens)] = state

    def _start(self, shape: Shape, drawing: np.ndarray) -> tuple[np.ndarray, Inputs]:
        """Words in which all is padding, but for the first draws' settings."""
        words = np.zeros(shape.words(*self._fields), np.int64)
        inputs, request_slots = Inputs.of(words, shape, np.float32, *self._fields), self._padded(shape, drawing)
        inputs.slots[:], inputs.offsets[1:] = -1, shape.tokens
        if self._limits.states:
            inputs.checkpoints[:] = inputs.state_slots[:] = -1
        inputs.request_slots[:], inputs.seeds[:], inputs.top_k[:] = self._integers.take(request_slots, 1)
        inputs.temperature[:], inputs.top_p[:], inputs.penalty[:] = self._floats.take(request_slots, 1)
        return words, inputs

    def _padded(self, shape: Shape, drawing: np.ndarray) -> np.ndarray:
        """The slot whose settings each draw takes."""
        request_slots = self._all_spare[:shape.draws].copy()
        request_slots[:len(drawing)] = drawing
        return request_slots


def _from_end(counts: np.ndarray) -> np.ndarray:
    """For each count in turn, the numbers from its negative up to -1."""
    return np.arange(counts.sum()) - counts.cumsum().repeat(counts)


def _scoring(rows: Rows, inputs: Inputs) -> Scoring:
    places, targets = list[int](), list[int]()
    for chunk in rows.scored:
        first = int(inputs.offsets[chunk.row + 1]) - rows.counts[chunk.row]
        places += range(first, first + len(chunk.targets))
        targets += chunk.targets
    return Scoring(np.array([places, targets], np.int64), max(chunk.best for chunk in rows.scored))
