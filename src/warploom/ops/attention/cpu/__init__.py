"""Attention on the CPU: chooses `decode` or `tiled`, splits the keys, and combines the splits."""

import math

from warploom.ops.attention.call import MAX_DRAFT, Call, allocate_partials, count_blocks, expected_rows
from warploom.ops.attention.cpu import decode, tiled
from warploom.ops.attention.cpu.common import STEP_KEYS
from warploom.primitives.cpu.rows import Strides, offset
from warploom.primitives.cpu.vector import LANES, fma, load_until, splat, store_until
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats

# Keys are split until there are this many units. It does not follow the thread count, so that results are the same on
# every machine of one vector width.
_ENOUGH_UNITS = 24


def attention(call: Call) -> None:
    out, lse, decodes = call.out, call.lse, decode.takes(call)
    if out.numel() == 0:
        return
    units = call.batch if decodes else count_blocks(call, tiled.BLOCK_ROWS) * call.k.shape[2]
    splits = 1
    if expected_rows(call) <= max(tiled.BLOCK_ROWS, MAX_DRAFT * call.group * call.is_latent):
        splits = max(1, min(_ENOUGH_UNITS // max(units, 1), call.max_keys // STEP_KEYS))
    if splits == 1 and not decodes:
        tiled.launch(call, out[None], lse)
        return
    results, lses = allocate_partials(out, splits)
    (decode if decodes else tiled).launch(call, results, lses)
    rows = out.numel() // out.shape[3]
    _combine(rows, splits * out.shape[3], results, lses, splits, out, out.shape, out.stride(), lse)


@CpuKernel
def _combine(
    first: int, last: int, results: Pointer, lses: Pointer, splits: int, out: Pointer, shape: Strides, strides: Strides,
    lse: Pointer | None
) -> None:
    """A unit is a row: the mean of its splits' results, weighted by their softmax sums.

    A split whose log is -inf need not have written its result.
    """
    batch, length, heads, width = shape
    rows, weights = batch * length * heads, stack_floats(_ENOUGH_UNITS)
    for row in range(first, last):
        peak, row_sum = -3e38, 0.0
        for split in range(splits):
            peak = max(peak, lses[split * rows + row])
        for split in range(splits):
            log = lses[split * rows + row]
            weights[split] = 0.0 if log == -math.inf else math.exp(log - peak)
            row_sum += weights[split]
        inverse = 0.0 if row_sum == 0 else 1.0 / row_sum
        target = out + offset(strides, row // heads // length, row // heads % length, row % heads)
        for at in range(0, width, LANES):
            combined = splat(0.0)
            for split in range(splits):
                if lses[split * rows + row] != -math.inf:
                    result = load_until(results + (split * rows + row) * width, at, width)
                    combined = fma(result, weights[split], combined)
            store_until(target, at, width, combined * inverse)
        if lse is not None:
            lse[row] = peak + math.log(row_sum)
