"""`fused_moe` on the CPU: sort the slots by expert, multiply, activate, multiply, and sum.

A slot is one of a token's k choices. Each local slot gets a row of the two GEMMs.
"""

import torch
from torch import Tensor

from warploom.ops.gemm.call import Gemm
from warploom.ops.gemm.cpu import gemm
from warploom.ops.gemm.cpu.operands import GEMV_MAX_ROWS
from warploom.ops.moe.call import Call
from warploom.primitives.activations import BF16_ACTIVATIONS, MOE_ACTIVATIONS, SCALE_EPSILON
from warploom.primitives.cpu.activation import SIGMOID, activate, activate_bf16
from warploom.primitives.cpu.rows import scale_for, store_scaled
from warploom.primitives.cpu.vector import LANES, fma, load_until, splat, store, store_until
from warploom.quant.formats import BLOCK, blocks
from warploom.runtime.checks import FP8, FP8_MAX
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats

_NOT_LOCAL = -1


def fused_moe(call: Call) -> None:
    x, ids, weights, shared, out = call.x, call.topk_ids, call.topk_weights, call.shared_output, call.out
    (tokens, top_k), (experts, hidden, _) = ids.shape, call.down.shape
    width = call.gate_up.shape[1] // 2
    slots, small_m = tokens * top_k, tokens <= GEMV_MAX_ROWS

    offsets = x.new_empty(experts + 1, dtype=torch.int32)
    sources, row_of_slot = x.new_empty((2, slots), dtype=torch.int32)
    _sort(1, slots, ids, ids.stride(0), tokens, top_k, call.first_expert, experts, offsets, sources, row_of_slot)

    both = x.new_empty((slots, 2 * width), dtype=torch.float32)
    first = Gemm(x, call.gate_up, both, offsets, None, call.x_scale, call.gate_up_scale, call.gate_up_bias)
    gemm(first._replace(sources=sources), small_m=small_m)

    activation, scale = x.new_empty((slots, width)), None
    computes = x.dtype == FP8 and call.act_scale is None
    if computes:
        scale = x.new_empty((slots, blocks(width)), dtype=torch.float32)
    elif call.act_scale is not None:
        scale = call.act_scale.expand(slots, 1)
    kind = MOE_ACTIVATIONS.index(call.activation)
    bf16 = x.new_empty(1, dtype=torch.bfloat16) if call.activation in BF16_ACTIVATIONS else None
    _activate(slots, 2 * width, both, offsets, experts, width, kind, bf16, computes, scale, activation)

    results = out.new_empty((slots, hidden))
    second = Gemm(activation, call.down, results, offsets, None, scale, call.down_scale, call.down_bias)
    gemm(second, small_m=small_m)

    combine(results, row_of_slot, weights, shared, call.shared_gate, out)


def combine(
    results: Tensor, row_of_slot: Tensor, weights: Tensor, shared: Tensor | None, shared_gate: Tensor | None,
    out: Tensor
) -> None:
    """Each token's weighted sum of its slots' rows. A row of -1 adds nothing. The first two are contiguous."""
    (tokens, top_k), hidden = weights.shape, out.shape[1]
    _combine(
        tokens, top_k * hidden, results, row_of_slot, weights, weights.stride(0), top_k, hidden, shared,
        0 if shared is None else shared.stride(0), shared_gate, 0 if shared_gate is None else shared_gate.stride(0),
        out, out.stride(0)
    )


@CpuKernel
def _sort(
    _first: int, _last: int, ids: Pointer, ids_stride: int, tokens: int, top_k: int, first_expert: int, experts: int,
    offsets: Pointer, sources: Pointer, row_of_slot: Pointer
) -> None:
    """A stable counting sort, in one unit. `sources` is each row's token, and 0 in unused rows."""
    for expert in range(experts + 1):
        offsets[expert] = 0
    for slot in range(tokens * top_k):
        expert = ids[slot // top_k * ids_stride + slot % top_k] - first_expert
        sources[slot], row_of_slot[slot] = 0, _NOT_LOCAL
        if 0 <= expert < experts:
            row_of_slot[slot] = expert
            offsets[expert] += 1
    for expert in range(experts):
        offsets[expert + 1] += offsets[expert]
    # Each offset is now its expert's end, and counts down to its start.
    for slot in range(tokens * top_k - 1, -1, -1):
        expert = row_of_slot[slot]
        if expert != _NOT_LOCAL:
            row = offsets[expert] - 1
            offsets[expert], row_of_slot[slot], sources[row] = row, row, slot // top_k


@CpuKernel
def _activate(
    first: int, last: int, both: Pointer, offsets: Pointer, experts: int, width: int, activation: int,
    bf16: Pointer | None, computes: bool, scale: Pointer | None, out: Pointer
) -> None:
    """A unit is a row. `scale` is one value, or is computed for each block of each row.

    Only a kernel that is given `bf16` has the code of `BF16_ACTIVATIONS`.
    """
    block = stack_floats(BLOCK)
    for row in range(first, min(last, offsets[experts])):
        for start in range(0, width, BLOCK):
            gates, count = both + (2 * row * width + start), min(BLOCK, width - start)
            for at in range(0, count, LANES):
                gate, up = load_until(gates, at, count), load_until(gates + width, at, count)
                if bf16 is None:
                    store(block, at, activate(gate, up, activation))
                else:
                    store(block, at, activate_bf16(bf16, gate, up, activation))
            divisor = 1.0
            if scale is not None:
                place = 0
                if computes:
                    place = row * -(-width // BLOCK) + start // BLOCK
                    scale[place] = scale_for(block, count, FP8_MAX)
                divisor = scale[place]
                if bf16 is not None and computes:
                    divisor += SCALE_EPSILON
            store_scaled(block, divisor, out + (row * width + start), count)


@CpuKernel
def _combine(
    first: int, last: int, results: Pointer, row_of_slot: Pointer, weights: Pointer, weights_stride: int, top_k: int,
    hidden: int, shared: Pointer | None, shared_stride: int, shared_gate: Pointer | None, gate_stride: int,
    out: Pointer, out_stride: int
) -> None:
    """A unit is a token."""
    for token in range(first, last):
        for at in range(0, hidden, LANES):
            sums = splat(0.0)
            for choice in range(top_k):
                row = row_of_slot[token * top_k + choice]
                if row != _NOT_LOCAL:
                    result = load_until(results + row * hidden, at, hidden)
                    sums = fma(weights[token * weights_stride + choice], result, sums)
            if shared is not None:
                term = load_until(shared + token * shared_stride, at, hidden)
                if shared_gate is not None:
                    term = activate(splat(shared_gate[token * gate_stride]), term, SIGMOID)
                sums += term
            store_until(out + token * out_stride, at, hidden, sums)
