"""`sample` on the CPU, by the rejection method that `triton` explains. A unit is a row.

The scalar loops over a row have no branches, so LLVM vectorises them.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numba.cpython.unsafe.numbers import leading_zeros
from torch import Tensor

from warploom.ops.sample.processors import MASK_BITS, Processors
from warploom.ops.sample.reference import GREEDY_BELOW, MAX_SCORE, MAX_UNIFORM, NO_TOKEN, UNIT_MASS, as_tensors
from warploom.primitives.cpu.splitmix import mix, shift_right
from warploom.primitives.cpu.vector import LANES, LOG2_E, exp2, largest, load, maximum, splat, store
from warploom.primitives.splitmix import GOLDEN
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer

_NO_PROCESSORS = (None,) * len(Processors._fields)


def sample(
    logits: Tensor, by_row: Sequence[Tensor | None], for_all: Sequence[float], seen: Tensor | None,
    seen_rows: Tensor | None, seeds: Tensor | None, offsets: Tensor | None, noise: Tensor | None,
    processors: Sequence[Tensor], out: Tensor
) -> None:
    batch, vocabulary = logits.shape
    padded = -(-vocabulary // LANES) * LANES
    scratch = logits.new_empty((batch, 2, padded), dtype=torch.float32)
    _sample(
        batch, vocabulary, logits, logits.stride(0), *as_tensors(logits, by_row, for_all), seen,
        0 if seen is None else seen.stride(0), seen_rows, seeds, offsets, noise,
        0 if noise is None else noise.stride(0), *(processors or _NO_PROCESSORS), scratch, out, vocabulary, padded
    )


@CpuKernel
def _sample(
    first: int, last: int, logits: Pointer, logits_stride: int, temperature: Pointer, top_k: Pointer, top_p: Pointer,
    penalty: Pointer, seen: Pointer | None, seen_stride: int, seen_rows: Pointer | None, seeds: Pointer | None,
    offsets: Pointer | None, noise: Pointer | None, noise_stride: int, min_p: Pointer | None,
    frequency_penalty: Pointer, presence_penalty: Pointer, count_rows: Pointer, bias_rows: Pointer, mask_rows: Pointer,
    counts: Pointer, bias: Pointer, bitmask: Pointer, scratch: Pointer, out: Pointer, vocabulary: int, padded: int
) -> None:
    """Where `min_p` is None, so are all the fields of `Processors`."""
    for row in range(first, last):
        scores, weights = scratch + 2 * row * padded, scratch + (2 * row + 1) * padded
        greedy, factor = temperature[row] < GREEDY_BELOW, penalty[row]
        divisor = np.float32(1) if greedy else temperature[row]
        line = row
        if seen_rows is not None:
            line = seen_rows[row]
        if min_p is not None:
            frequency, presence = frequency_penalty[row], presence_penalty[row]
            counts_at, bias_at = count_rows[row] * vocabulary, bias_rows[row] * vocabulary
            mask_at = mask_rows[row] * -(-vocabulary // MASK_BITS)
        for token in range(vocabulary):
            score = logits[row * logits_stride + token]
            if min_p is not None and bias_at >= 0:
                score += bias[bias_at + token]
            if seen is not None:
                penalised = score / factor if score > 0 else score * factor
                score = penalised if seen[line * seen_stride + token] else score
            if min_p is not None:
                if (frequency != 0) | (presence != 0):
                    count = np.float32(counts[counts_at + token])
                    score -= frequency * count + (presence if count > 0 else np.float32(0))
                if mask_at >= 0:
                    is_allowed = bitmask[mask_at + token // MASK_BITS] >> token % MASK_BITS & 1
                    score = score if is_allowed else np.float32(-math.inf)
            score /= divisor
            scores[token] = min(score, np.float32(MAX_SCORE)) if score == score else math.inf
        for token in range(vocabulary, padded):
            scores[token] = -math.inf
        peaks = splat(-math.inf)
        for at in range(0, padded, LANES):
            peaks = maximum(peaks, load(scores, at))
        peak = largest(peaks)

        if abs(peak) == math.inf:  # Only NaN has become +inf.
            out[row] = NO_TOKEN
            continue
        pick = 0
        if greedy:
            while scores[pick] < peak:
                pick += 1
            out[row] = pick
            continue

        stream = 0
        if seeds is not None:
            stream = mix(seeds[row])
        if offsets is not None:
            stream += offsets[row]
        stream, noise_at = mix(stream), row * noise_stride
        floor = np.float32(-math.inf)
        if 0 < top_k[row] < vocabulary:
            floor = _top_k_floor(scores, vocabulary, top_k[row], weights)
        if min_p is not None and min_p[row] > 0:
            floor = max(floor, peak + np.log(min_p[row]))
        pick = _best_ahead(scores, vocabulary, floor, vocabulary, stream, noise, noise_at)
        if top_p[row] < 1:
            for at in range(0, padded, LANES):
                store(weights, at, exp2((load(scores, at) - peak) * LOG2_E) * UNIT_MASS)
            limit = top_p[row] * _mass_ahead(scores, weights, vocabulary, floor, vocabulary)
            while _mass_ahead(scores, weights, vocabulary, scores[pick], pick) >= max(limit, 1):
                pick = _best_ahead(scores, vocabulary, scores[pick], pick, stream, noise, noise_at)
        out[row] = pick


@cpu_function
def _is_ahead(score: float, token: int, bar: float, bar_token: int) -> bool:
    return (score > bar) | ((score == bar) & (token < bar_token))


@cpu_function
def _mass_ahead(scores: Pointer, weights: Pointer, count: int, bar: float, bar_token: int) -> int:
    mass = 0
    for token in range(count):
        weight = int(weights[token])
        mass += weight if _is_ahead(scores[token], token, bar, bar_token) else 0
    return mass


@cpu_function
def _best_ahead(
    scores: Pointer, count: int, bar: float, bar_token: int, stream: int, noise: Pointer | None, noise_at: int
) -> int:
    """The token with the largest score plus noise among those that rank ahead of the bar."""
    best, winner = -math.inf, -1
    step = LANES if bar > -math.inf else count  # Vectors that lie below a bar need no noise.
    for at in range(0, count, step):
        if largest(load(scores, at)) < bar:
            continue
        for token in range(at, min(at + step, count)):
            score = scores[token]
            if noise is not None:
                gumbel = noise[noise_at + token]
            else:
                word = mix(stream + (token + 1) * GOLDEN)
                # The noise is at most -log(u), which rules out nearly every token without a logarithm.
                if score + (leading_zeros(word) + 1) * (1 / LOG2_E) < best:
                    continue
                uniform = min((shift_right(word, 33) + 0.5) / 2**31, MAX_UNIFORM)
                gumbel = np.float32(-math.log(-math.log1p(-uniform)))
            if (score + gumbel > best or winner < 0) and _is_ahead(score, token, bar, bar_token):
                best, winner = score + gumbel, token
    return winner


@cpu_function
def _top_k_floor(scores: Pointer, count: int, k: int, scratch: Pointer) -> float:
    """`_kth_largest` over few scores: the k-th largest of the vectors' maxima is a bound that few others reach."""
    vectors = -(-count // LANES)
    if vectors < k:
        return _kth_largest(scores, count, k)
    for vector in range(vectors):
        scratch[vector] = largest(load(scores, vector * LANES))
    bound, kept = _kth_largest(scratch, vectors, k), 0
    for at in range(0, count, LANES):
        if largest(load(scores, at)) >= bound:
            store(scratch, kept, load(scores, at))
            kept += LANES
    return max(bound, _kth_largest(scratch, kept, k))


@cpu_function
def _kth_largest(scores: Pointer, count: int, k: int) -> float:
    """A score that only the k largest, and their ties, reach. It bisects over all floats."""
    low, high = -0x7F800000, 0x7F800000  # -inf and +inf, as sign and magnitude.
    while high - low > 1:
        middle = (low + high) // 2
        floor, reached = _from_order(middle), 0
        for token in range(count):
            reached += scores[token] >= floor
        low, high = (middle, high) if reached >= k else (low, middle)
        if reached == k:
            break
    return _from_order(low)


@cpu_function
def _from_order(order: int) -> np.float32:
    magnitude = np.int32(abs(order)).view(np.float32)
    return -magnitude if order < 0 else magnitude
