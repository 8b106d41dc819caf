"""What both CPU kernels of attention do with a row, and with a step of keys."""

import math

import torch
from torch import Tensor

from warploom.ops.attention.call import Call
from warploom.primitives.cpu.rows import Strides, clear
from warploom.primitives.cpu.vector import LANES, exp2, largest, load, maximum, splat, store, total
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.pointer import Pointer

STEP_KEYS = 64

# These stand in for missing options, with strides of 0, so that no option costs a compilation.
_ONE, _NO_SINK = torch.tensor([1.0, -math.inf], dtype=torch.float32, device="cpu")


def scales_and_sinks(call: Call) -> tuple:
    """The scales of q, k and v, and the sinks, each followed by its strides."""
    sinks = (_NO_SINK, 0) if call.sinks is None else (call.sinks, 1)
    return (*_strided(call.q_scale), *_strided(call.k_scale), *_strided(call.v_scale), *sinks)


def _strided(scale: Tensor | None) -> tuple[Tensor, Strides]:
    return (_ONE, (0, 0, 0)) if scale is None else (scale, scale.stride()[:3])


def int4_of(call: Call) -> bool | None:
    """None for any other cache, for which Numba then compiles none of int4's branches."""
    return call.is_int4 or None


@cpu_function
def softmax_step(
    scores: Pointer, low: int, high: int, row_max: Pointer, row_sum: Pointer, acc: Pointer, width: int
) -> None:
    """Turns scores[low:high] into weights, zeroes the others, and rescales what came before."""
    if low >= high:
        clear(scores, STEP_KEYS)
        return
    for key in range(low):
        scores[key] = -math.inf
    for key in range(high, STEP_KEYS):
        scores[key] = -math.inf
    peaks = splat(row_max[0])
    for at in range(0, STEP_KEYS, LANES):
        peaks = maximum(peaks, load(scores, at))
    peak, added = largest(peaks), splat(0.0)
    for at in range(0, STEP_KEYS, LANES):
        weights = exp2(load(scores, at) - peak)
        store(scores, at, weights)
        added += weights
    if peak > row_max[0]:
        rescale = exp2(splat(row_max[0] - peak))
        for at in range(0, width, LANES):
            store(acc, at, load(acc, at) * rescale)
        row_max[0], row_sum[0] = peak, row_sum[0] * largest(rescale)
    row_sum[0] += total(added)


@cpu_function
def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step
