"""`sample` in Triton: exact top-k and top-p without a sort, by rejection.

Call the token with the largest score plus noise the *favourite*. It is the answer if top-p keeps it, that is, if the
tokens ranked ahead of it hold less than p of the mass. If not, the answer is among those tokens, so their favourite is
tried next, with the same noise. Most rows need one try. The second is prepared beside it, since one program takes long
over a flat distribution's list: the *runner-up* is the best of the groups' favourites ahead of the favourite.

1. `_summarize`, many programs a row: each group of tokens' best score, mass and favourite.
2. `_shortlist`, many programs a row: lists the tokens that can still matter. Under top-k, those
   that reach the k-th best group's score; else those ahead of the favourite, with their `_Tallies`.
3. `_pick`, one program a row: finds the exact k-th score in the list, and tries favourites.

A row without top-k and top-p needs only its favourite, and a greedy one no noise. Min-p is one more floor under
the scores, and takes top-k's way. A call without `Processors` compiles to kernels that have nothing of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.sample import reference
from warploom.ops.sample.processors import MASK_BITS, Processors
from warploom.primitives.gpu.arithmetic import INTERPRETED, LOG2_E, divide, order_of
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.splitmix import GOLDEN, mix
from warploom.runtime.gpu_kernel import gpu_kernel

_MAX_UNIFORM, _MAX_SCORE = tl.constexpr(reference.MAX_UNIFORM), tl.constexpr(reference.MAX_SCORE)
_GREEDY_BELOW, _UNIT_MASS = tl.constexpr(reference.GREEDY_BELOW), tl.constexpr(reference.UNIT_MASS)
_NO_TOKEN, _MASK_BITS = tl.constexpr(reference.NO_TOKEN), tl.constexpr(MASK_BITS)
_LAST_TOKEN = tl.constexpr(0x7FFFFFFF)
_NOBODY = tl.constexpr(-(2**63))  # Below every entry of `_race`.

_BLOCK = tl.constexpr(1024)  # Tokens that a program of the first two kernels takes at once,
_GROUPS = tl.constexpr(8)  # and the groups that it sorts them into.
_THREADS = tl.constexpr(128)
_EACH = tl.constexpr(_BLOCK.value // _THREADS.value)
_STRIDE = tl.constexpr(GOLDEN.value * _THREADS.value % 2**64)  # Between a thread's counters.
_MAX_CHUNKS = 256  # Programs a row. A longer row gives each of them several blocks.
_SHORTLISTERS = 1024  # Programs, as far as rows allow. Each first finds its row's bar for itself.
_REGISTERS = 128  # Of their threads, so that two waves hold them all.
_SCAN = tl.constexpr(2048)


class _Summary(NamedTuple):
    """Of each group of tokens."""

    tops: Any
    masses: Any  # With the group's best token as 1.
    favourites: Any  # As `_race` gives them,
    scores: Any  # and their scores.


class _Tallies(NamedTuple):
    """Of a row's list."""

    length: Any
    mass: Any
    favourite: Any
    mass_ahead: Any  # Of the runner-up.


def sample(
    logits: Tensor, by_row: Sequence[Tensor | None], for_all: Sequence[float], seen: Tensor | None,
    seen_rows: Tensor | None, seeds: Tensor | None, offsets: Tensor | None, noise: Tensor | None,
    processors: Sequence[Tensor], out: Tensor
) -> None:
    numbers = (for_all[0], int(for_all[1]), *for_all[2:])
    temperature, top_k, top_p, penalty = zip(by_row, numbers, strict=True)
    more = Processors(*processors) if processors else None
    min_p = None if more is None else more.min_p
    batch, vocabulary = logits.shape
    chunk = triton.cdiv(vocabulary, _MAX_CHUNKS * _BLOCK.value) * _BLOCK.value
    chunks = triton.cdiv(vocabulary, chunk)
    groups = chunks * _GROUPS.value

    def scratch(width: int, *dtypes: torch.dtype) -> list[Tensor]:
        return [logits.new_empty((batch, width), dtype=dtype) for dtype in dtypes]

    scores, noisy, listed = scratch(vocabulary, torch.float32, torch.float32, torch.int32)
    summary = _Summary(*scratch(groups, torch.float32, torch.float32, torch.int64, torch.float32))
    (tallies,) = scratch(len(_Tallies._fields), torch.int64)
    may_filter = top_k[0] is not None or top_p[0] is not None or min_p is not None or top_k[1] > 0 or top_p[1] < 1
    _summarize(
        (batch, chunks), logits, logits.stride(0), temperature, top_k, top_p, penalty, seen,
        0 if seen is None else seen.stride(0), seen_rows, seeds, offsets, noise,
        0 if noise is None else noise.stride(0), more, scores, noisy, summary, tallies, VOCABULARY=vocabulary,
        CHUNK=chunk
    )
    state = (scores, noisy, temperature, top_k, top_p, min_p, summary, listed, tallies)
    sizes = {"VOCABULARY": vocabulary, "COUNT": groups, "PADDED": triton.next_power_of_2(groups)}
    span = triton.cdiv(chunks, triton.cdiv(_SHORTLISTERS, max(batch, 1)))
    if may_filter:
        _shortlist((batch, triton.cdiv(chunks, span)), *state, span, **sizes, CHUNK=chunk, maxnreg=_REGISTERS)
    _pick((batch,), *state, out, **sizes, num_warps=16)


@gpu_kernel(
    "logits", "logits_stride", "temperature", "top_k", "top_p", "penalty", "seen", "seen_stride", "seen_rows", "seeds",
    "offsets", "noise", "noise_stride", "more"
)
def _summarize(
    logits: tl.tensor, logits_stride: tl.tensor, temperature: tl.tuple, top_k: tl.tuple, top_p: tl.tuple,
    penalty: tl.tuple, seen: tl.tensor | None, seen_stride: tl.tensor, seen_rows: tl.tensor | None,
    seeds: tl.tensor | None, offsets: tl.tensor | None, noise: tl.tensor | None, noise_stride: tl.tensor,
    more: Processors | None, scores: tl.tensor, noisy: tl.tensor, summary: _Summary, tallies: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    row, chunk, thread = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, _THREADS)
    pdl_sync()
    divisor, factor = _of_row(temperature, row), _of_row(penalty, row)
    greedy = divisor < _GREEDY_BELOW
    k, p = _filters(temperature, top_k, top_p, None if more is None else more.min_p, row, 0.0, VOCABULARY)
    is_filtered = (k > 0) | (p < 1)
    if seen is not None:
        seen += (row if seen_rows is None else tl.load(seen_rows + row)) * seen_stride
    if seeds is not None:
        stream = mix(tl.load(seeds + row).to(tl.int64).to(tl.uint64))
        if offsets is not None:
            stream += tl.load(offsets + row).to(tl.int64).to(tl.uint64)
        stream = mix(stream)

    # Each thread keeps its own, and they meet only at the end, in groups of neighbours.
    top, mass = tl.full([_THREADS], -float("inf"), tl.float32), tl.zeros([_THREADS], tl.float32)
    best, favourite, its_score = top, chunk * CHUNK + thread, top
    for start in range(0, CHUNK, _BLOCK):
        token = chunk * CHUNK + start + thread
        given = _load_block(logits + row * logits_stride, token, VOCABULARY, -float("inf"))
        if noise is not None:
            gumbels = _load_block(noise + row * noise_stride, token, VOCABULARY)
        if more is not None:
            given = _biased(given, more, row, token, VOCABULARY)
        if seen is not None:
            if factor != 1:
                given = _penalised(given, _load_block(seen, token, VOCABULARY), tl.full([1], factor, tl.float32))
        if more is not None:
            given = _masked(_penalised_by_count(given, more, row, token, VOCABULARY), more, row, token, VOCABULARY)
        block, before = _scores(given, tl.full([1], tl.where(greedy, 1.0, divisor), tl.float32)), top
        perturbed = block
        if not greedy:
            perturbed = _sums(block, _gumbels(stream, token) if noise is None else gumbels)
        for at in tl.static_range(_EACH):
            favourite = tl.where(perturbed[at] > best, token + at * _THREADS, favourite)
            top, best = tl.maximum(top, block[at]), tl.maximum(best, perturbed[at])
        if is_filtered:
            base = tl.where(top == -float("inf"), 0.0, top)
            mass *= tl.exp(before - base)
            for at in tl.static_range(_EACH):
                own = token + at * _THREADS
                tl.store(scores + row * VOCABULARY + own, block[at], own < VOCABULARY)
                tl.store(noisy + row * VOCABULARY + own, perturbed[at], own < VOCABULARY)
                mass += tl.exp(block[at] - base)
                its_score = tl.where(own == favourite, block[at], its_score)

    group = (row * tl.num_programs(1) + chunk) * _GROUPS + tl.arange(0, _GROUPS)[:, None]
    tops = top.reshape([_GROUPS, _THREADS // _GROUPS])
    peak = tl.max(tops, 1, keep_dims=True)
    entries = _race(best, favourite).reshape(tops.shape)
    winner = tl.max(entries, 1, keep_dims=True)
    masses = tl.zeros(peak.shape, tl.float32)
    if is_filtered:
        masses = tl.sum(_rebased(mass.reshape(tops.shape), tops, peak), 1, keep_dims=True)
        tl.store(summary.scores + group.broadcast_to(tops.shape), its_score.reshape(tops.shape), entries == winner)
    tl.store(summary.tops + group, peak)
    tl.store(summary.masses + group, masses)
    tl.store(summary.favourites + group, winner)
    if chunk == 0:
        tally, empty = _tallies_of(tallies, row), _Tallies(0, 0, _NOBODY, 0)
        for at in tl.static_range(len(tally)):
            tl.store(tally[at], empty[at])


# A block is a tuple of vectors, in each of which a thread has one token. The first has `token`.


@triton.jit
def _load_block(row: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr, PAST: tl.constexpr = 0) -> tl.tuple:
    block: tl.tuple = ()
    for at in tl.static_range(_EACH):
        block += (tl.load(row + token + at * _THREADS, token < VOCABULARY - at * _THREADS, other=PAST).to(tl.float32),)
    return block


@triton.jit
def _penalised(logits: tl.tuple, seen: tl.tuple, factor: tl.tensor) -> tl.tuple:
    block: tl.tuple = ()
    for at in tl.static_range(_EACH):
        penalised = tl.where(logits[at] > 0, divide(logits[at], factor), logits[at] * factor)
        block += (tl.where(seen[at] != 0, penalised, logits[at]),)
    return block


@triton.jit
def _biased(logits: tl.tuple, more: Processors, row: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tuple:
    line = tl.load(more.bias_rows + row).to(tl.int64)
    if line >= 0:
        logits = _sums(logits, _load_block(more.bias + line * VOCABULARY, token, VOCABULARY))
    return logits


@triton.jit
def _penalised_by_count(
    logits: tl.tuple, more: Processors, row: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tuple:
    frequency, presence = tl.load(more.frequency_penalty + row), tl.load(more.presence_penalty + row)
    line = tl.load(more.count_rows + row).to(tl.int64)
    if (frequency != 0) | (presence != 0):
        counts = _load_block(more.counts + line * VOCABULARY, token, VOCABULARY)
        block: tl.tuple = ()
        for at in tl.static_range(_EACH):
            block += (logits[at] - (frequency * counts[at] + tl.where(counts[at] > 0, presence, 0.0)),)
        logits = block
    return logits


@triton.jit
def _masked(logits: tl.tuple, more: Processors, row: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tuple:
    line = tl.load(more.mask_rows + row).to(tl.int64)
    if line >= 0:
        words = more.bitmask + line * ((VOCABULARY + _MASK_BITS - 1) // _MASK_BITS)
        block: tl.tuple = ()
        for at in tl.static_range(_EACH):
            own = token + at * _THREADS
            word = tl.load(words + own // _MASK_BITS, own < VOCABULARY, other=0)
            block += (tl.where((word >> (own % _MASK_BITS)) & 1 != 0, logits[at], -float("inf")),)
        logits = block
    return logits


@triton.jit
def _scores(logits: tl.tuple, divisor: tl.tensor) -> tl.tuple:
    block: tl.tuple = ()
    for at in tl.static_range(_EACH):
        score = divide(logits[at], divisor)
        block += (tl.where(score == score, tl.minimum(score, _MAX_SCORE), float("inf")),)  # Marks NaN.
    return block


@triton.jit
def _sums(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    block: tl.tuple = ()
    for at in tl.static_range(_EACH):
        block += (a[at] + b[at],)
    return block


@triton.jit
def _gumbels(stream: tl.tensor, token: tl.tensor) -> tl.tuple:
    counter = stream + (token + 1).to(tl.uint64) * GOLDEN
    block: tl.tuple = ()
    for _ in tl.static_range(_EACH):
        u = tl.minimum((mix(counter) >> 33).to(tl.int32).to(tl.float32) * 2.0**-31 + 2.0**-32, _MAX_UNIFORM)
        series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))  # -log(1 - u)
        block += (-_log(tl.where(u < 1 / 16, series, -_log(1 - u))),)
        counter += _STRIDE
    return block


@gpu_kernel("temperature", "top_k", "top_p", "min_p", "span")
def _shortlist(
    scores: tl.tensor, noisy: tl.tensor, temperature: tl.tuple, top_k: tl.tuple, top_p: tl.tuple,
    min_p: tl.tensor | None, summary: _Summary, listed: tl.tensor, tallies: tl.tensor, span: tl.tensor,
    VOCABULARY: tl.constexpr, COUNT: tl.constexpr, PADDED: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tally = _tallies_of(tallies, row)
    pdl_sync()
    groups = _load_summary(summary, row, COUNT, PADDED)
    peak = tl.max(groups.tops, 0)
    k, p = _filters(temperature, top_k, top_p, min_p, row, peak, VOCABULARY)
    if (k == 0) & (p >= 1):
        return
    bar, bar_token = _favourite(groups, True)
    runner_up = _favourite(groups, _is_ahead(groups.scores, _token_of(groups.favourites), bar, bar_token))
    if k > 0:
        bar = _floor(summary.tops + row * COUNT, None, COUNT, k, min_p, row, peak, VOCABULARY)
        bar_token = tl.full([], VOCABULARY, tl.int32)

    first = tl.program_id(1) * span
    for chunk in range(first, tl.minimum(first + span, COUNT // _GROUPS)):
        tops = tl.load(summary.tops + row * COUNT + chunk * _GROUPS + tl.arange(0, _GROUPS))
        for start in range(0, tl.where(tl.max(tops, 0) >= bar, CHUNK, 0), _BLOCK):
            token = chunk * CHUNK + start + tl.arange(0, _BLOCK)
            score = tl.load(scores + row * VOCABULARY + token, token < VOCABULARY, other=-float("inf"))
            ahead = _is_ahead(score, token, bar, bar_token) & (score > -float("inf"))
            end = tl.atomic_add(tally.length, tl.sum(ahead.to(tl.int32), 0).to(tl.int64), sem="relaxed")
            if k == 0:
                entries = _race(tl.load(noisy + row * VOCABULARY + token, ahead), token)
                masses, leads = _mass(score, peak, ahead), _is_ahead(score, token, *runner_up)
                tl.atomic_add(tally.mass, tl.sum(masses, 0), sem="relaxed")
                tl.atomic_add(tally.mass_ahead, tl.sum(tl.where(leads, masses, 0), 0), sem="relaxed")
                tl.atomic_max(tally.favourite, tl.max(tl.where(ahead, entries, _NOBODY), 0), sem="relaxed")
            at = end + tl.cumsum(ahead.to(tl.int32), 0) - 1
            tl.store(listed + row * VOCABULARY + at, token, ahead)


@gpu_kernel("temperature", "top_k", "top_p", "min_p")
def _pick(
    scores: tl.tensor, noisy: tl.tensor, temperature: tl.tuple, top_k: tl.tuple, top_p: tl.tuple,
    min_p: tl.tensor | None, summary: _Summary, listed: tl.tensor, tallies: tl.tensor, out: tl.tensor,
    VOCABULARY: tl.constexpr, COUNT: tl.constexpr, PADDED: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores += row * VOCABULARY
    noisy += row * VOCABULARY
    listed += row * VOCABULARY
    pdl_sync()
    tally = _Tallies(*[tl.load(each) for each in _tallies_of(tallies, row)])
    groups = _load_summary(summary, row, COUNT, PADDED)
    peak, length, ahead = tl.max(groups.tops, 0), tally.length.to(tl.int32), tally.mass
    pick = _token_of(tl.max(groups.favourites, 0))
    k, p = _filters(temperature, top_k, top_p, min_p, row, peak, VOCABULARY)
    whole = (tl.sum(_rebased(groups.masses, groups.tops, peak), 0) * _UNIT_MASS).to(tl.int64)
    if k > 0:
        floor = _floor(scores, listed, length, k, min_p, row, peak, VOCABULARY)
        whole, pick = _scan(scores, noisy, listed, length, peak, floor, VOCABULARY)
        ahead = whole  # Not known yet, so assume the worst.
    if p < 1:
        limit = tl.maximum(whole.to(tl.float64) * p.to(tl.float64), 1.0)
        if (k == 0) & (ahead.to(tl.float64) >= limit):
            pick = _token_of(tally.favourite)  # It is the runner-up, unless a rejected token hid it in its group.
            is_runner_up = tl.max((groups.favourites == tally.favourite).to(tl.int32), 0) > 0
            ahead = tl.where(is_runner_up, tally.mass_ahead, ahead)
        while ahead.to(tl.float64) >= limit:
            ahead, better = _scan(scores, noisy, listed, length, peak, tl.load(scores + pick), pick)
            pick = tl.where(ahead.to(tl.float64) >= limit, better, pick)
    tl.store(out + row, tl.where(tl.abs(peak) < float("inf"), pick, _NO_TOKEN))


@triton.jit
def _of_row(setting: tl.tuple, row: tl.tensor) -> tl.tensor:
    return setting[1] if setting[0] is None else tl.load(setting[0] + row)


@triton.jit
def _tallies_of(tallies: tl.tensor, row: tl.tensor) -> _Tallies:
    return _Tallies(*[tallies + 4 * row + at for at in (0, 1, 2, 3)])


@triton.jit
def _load_summary(summary: _Summary, row: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr) -> _Summary:
    group = tl.arange(0, PADDED)
    at, exists = row * COUNT + group, group < COUNT
    return _Summary(
        tl.load(summary.tops + at, exists, -float("inf")), tl.load(summary.masses + at, exists, 0.0),
        tl.load(summary.favourites + at, exists, _NOBODY), tl.load(summary.scores + at, exists, -float("inf"))
    )


@triton.jit
def _favourite(groups: _Summary, counted: tl.tensor) -> tl.tuple:
    """The score and the token of the best of these groups' favourites."""
    entry = tl.max(tl.where(counted, groups.favourites, _NOBODY), 0)
    return tl.max(tl.where(groups.favourites == entry, groups.scores, -float("inf")), 0), _token_of(entry)


@triton.jit
def _rebased(masses: tl.tensor, tops: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.where(masses > 0, masses * tl.exp(tops - peak), 0.0)


@triton.jit
def _filters(
    temperature: tl.tuple, top_k: tl.tuple, top_p: tl.tuple, min_p: tl.tensor | None, row: tl.tensor, peak: tl.tensor,
    VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row's top-k and top-p, as 0 and 1 where they cannot change the result. Min-p alone makes k all tokens."""
    draws = (_of_row(temperature, row) >= _GREEDY_BELOW) & (tl.abs(peak) < float("inf"))
    k, p = _of_row(top_k, row), _of_row(top_p, row)
    k = tl.where(draws & (k > 0) & (k < VOCABULARY), k, 0).to(tl.int32)
    if min_p is not None:
        k = tl.where(draws & (k == 0) & (tl.load(min_p + row) > 0), VOCABULARY, k).to(tl.int32)
    return k, tl.where(draws, p, 1.0)


@triton.jit
def _floor(
    scores: tl.tensor, listed: tl.tensor | None, length: tl.tensor, k: tl.tensor, min_p: tl.tensor | None,
    row: tl.tensor, peak: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """A score that only those reach that top-k and min-p keep."""
    if min_p is None:
        floor = _kth_largest(scores, listed, length, k)
    else:
        floor = peak + tl.log(tl.load(min_p + row))
        if k < VOCABULARY:
            floor = tl.maximum(floor, _kth_largest(scores, listed, length, k))
    return floor


@triton.jit
def _scan(
    scores: tl.tensor, noisy: tl.tensor, listed: tl.tensor, length: tl.tensor, peak: tl.tensor, bar: tl.tensor,
    bar_token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The mass and the favourite of the listed tokens that rank ahead of the bar."""
    mass, best = tl.zeros([_SCAN], tl.int64), tl.full([_SCAN], _NOBODY, tl.int64)
    for start in range(0, length, _SCAN):
        at = start + tl.arange(0, _SCAN)
        token = tl.load(listed + at, at < length, other=0)
        score, perturbed = tl.load(scores + token), tl.load(noisy + token)
        ahead = _is_ahead(score, token, bar, bar_token) & (at < length)
        mass += _mass(score, peak, ahead)
        best = tl.maximum(best, tl.where(ahead, _race(perturbed, token), _NOBODY))
    return tl.sum(mass, 0), _token_of(tl.max(best, 0))


@triton.jit
def _kth_largest(scores: tl.tensor, listed: tl.tensor | None, length: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A score that only the k largest, and their ties, reach. It bisects over all floats."""
    low, high = tl.full([], -0x7F800000, tl.int64), tl.full([], 0x7F800000, tl.int64)
    first = _load_orders(scores, listed, 0, length)  # Usually all of them.
    while high - low > 1:
        middle = (low + high) >> 1
        reached = (first >= middle.to(tl.int32)).to(tl.int32)
        for start in range(_SCAN, length, _SCAN):
            orders = _load_orders(scores, listed, start, length)
            reached += (orders >= middle.to(tl.int32)).to(tl.int32)
        count = tl.sum(reached, 0)
        low, high = tl.where(count >= k, middle, low), tl.where(count <= k, middle, high)
    magnitude = tl.abs(low).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(low < 0, -magnitude, magnitude)


@triton.jit
def _load_orders(scores: tl.tensor, listed: tl.tensor | None, start: tl.tensor, length: tl.tensor) -> tl.tensor:
    at = start + tl.arange(0, _SCAN)
    index = at if listed is None else tl.load(listed + at, at < length, other=0)
    return order_of(tl.load(scores + index, at < length, other=-float("inf")))


@triton.jit
def _race(perturbed: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An int64 whose maximum finds the largest value, and among equals the lowest token."""
    return (order_of(perturbed).to(tl.int64) << 32) | (token ^ _LAST_TOKEN).to(tl.int64)


@triton.jit
def _token_of(entry: tl.tensor) -> tl.tensor:
    return (~entry & _LAST_TOKEN).to(tl.int32)


@triton.jit
def _is_ahead(score: tl.tensor, token: tl.tensor, bar: tl.tensor, bar_token: tl.tensor) -> tl.tensor:
    return (score > bar) | ((score == bar) & (token < bar_token))


@triton.jit
def _mass(score: tl.tensor, peak: tl.tensor, counted: tl.tensor) -> tl.tensor:
    return (tl.where(counted, tl.exp(score - peak), 0.0) * _UNIT_MASS).to(tl.int64)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    """Within about 1e-6, as is a float32 sum of a score and its noise. `tl.log` takes 20 instructions."""
    if INTERPRETED:
        return tl.log(x)
    else:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1) * (1 / LOG2_E)
