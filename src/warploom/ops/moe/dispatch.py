"""`fused_moe` on a GPU: four launches, each of which starts while the one before it ends.

1. Sort the routing's pairs by expert.
2. The first GEMM gathers its rows from x, and ends in the activation and its rounding.
3. The second GEMM.
4. Combine each token's rows. Adding them up in the second GEMM would take atomics, whose order,
   and so the result, would change from run to run.

On Hopper a few tokens need no sort: every expert that any of them chose multiplies them all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.gemm.call import MAX_UNSORTED_TOKENS, Gemm
from warploom.ops.gemm.dispatch import gemm
from warploom.ops.moe.call import Call
from warploom.ops.moe.sort import sort_pairs
from warploom.primitives.gpu.activation import activate
from warploom.primitives.gpu.arithmetic import load_wide, narrow, store_narrow, widen
from warploom.primitives.gpu.pdl import fence_acquire, pdl_launch_dependents, pdl_wait
from warploom.quant.formats import blocks
from warploom.runtime.checks import FP8
from warploom.runtime.gpu_kernel import dtypes_of, gpu_kernel, run_config

_NARROW, _WIDE = 256, 1024  # Columns of a program that combines. Few tokens need the first to reach many SMs.
_UNROLL = 8  # Slots whose loads are in flight at once.


def fused_moe(call: Call, sm90: bool) -> None:
    call = call._replace(topk_ids=call.topk_ids.contiguous(), topk_weights=call.topk_weights.contiguous())

    def launch(sorts: bool) -> None:
        _run(call if sorts else _first_tokens(call), sm90, sorts)

    tensors = [each for each in call if each is None or isinstance(each, Tensor)]
    scales = [each is not None and each.shape[1:] for each in (call.x_scale, call.gate_up_scale, call.down_scale)]
    key = __name__, sm90, call.x.device, call.down.shape, call.topk_ids.shape[1], dtypes_of(
        *tensors
    ), call.activation, *scales
    run_config(launch, not sm90 or len(call.x) > MAX_UNSORTED_TOKENS, {True, not sm90}, key)


fused_moe_norm = fused_moe


def _first_tokens(call: Call) -> Call:
    names = ("x", "topk_ids", "topk_weights", "x_scale", "shared_output", "shared_gate", "out", "residual")
    return call._replace(
        **{name: rows[:MAX_UNSORTED_TOKENS]
           for name in names if (rows := getattr(call, name)) is not None}
    )


def _run(call: Call, sm90: bool, sorts: bool) -> None:
    x, (experts, width, _), inner = call.x, call.down.shape, call.gate_up.shape[1] // 2
    rows = call.topk_ids.numel() * (1 if sorts else len(x))
    # Hopper copies 64 rows at a time, and is slower if they do not exist.
    activations, written, read = x.new_empty((max(rows, 64), inner)), None, None
    if call.act_scale is not None:
        written, read = call.act_scale, call.act_scale.expand(rows, 1)
    elif x.dtype == FP8:
        written = read = x.new_empty((rows, blocks(inner)), dtype=torch.float32)
    outputs = call.out.new_empty((rows, width))
    first = Gemm(
        x, call.gate_up, activations[:rows], x_scale=call.x_scale, w_scale=call.gate_up_scale, bias=call.gate_up_bias,
        gated=True, activation=call.activation, out_scale=written, rows_hint=call.expected_rows
    )
    second = Gemm(
        activations, call.down, outputs, x_scale=read, w_scale=call.down_scale, bias=call.down_bias,
        rows_hint=call.expected_rows, weights_ready=True
    )
    places = None
    if sorts:
        offsets, sources, places, *counters = sort_pairs(call.topk_ids, call.first_expert, experts)
        first = first._replace(offsets=offsets, sources=sources, counter=counters[0])
        second = second._replace(offsets=offsets, counter=counters[1])
    else:
        first = first._replace(ids=call.topk_ids, first_id=call.first_expert, shares_x=True)
        second = second._replace(ids=first.ids, first_id=first.first_id)
    gemm(first, sm90)
    gemm(second, sm90)
    _launch_combine(call, outputs, places)


def _launch_combine(call: Call, outputs: Tensor, places: Tensor | None) -> None:
    """Each token's weighted sum, in float32 and in the order of its slots.

    `outputs[places[pair]]` is that pair's expert output. Without `places`, they lie as `Gemm.ids` has it. The routing
    tensors are contiguous.
    """
    (tokens, width), top_k = call.out.shape, call.topk_ids.shape[1]
    shared, shared_gate, residual = (
        None if rows is None else (rows, rows.stride(0))
        for rows in (call.shared_output, call.shared_gate, call.residual)
    )

    def launch(block: int) -> None:
        _combine(
            (tokens * triton.cdiv(width, block),), outputs, places, call.topk_ids, call.topk_weights, tokens,
            call.first_expert, call.down.shape[0], shared, shared_gate, residual, call.norm, call.eps, call.out,
            call.out.stride(0), width, TOP_K=top_k, PAIRS=triton.next_power_of_2(max(MAX_UNSORTED_TOKENS * top_k, 1)),
            UNROLL=max(min(top_k, _UNROLL), 1), BLOCK=block, num_warps=min(max(block // 256, 4), 16)
        )

    if call.norm is not None:
        launch(triton.next_power_of_2(width))
        return
    tensors = places, call.topk_ids, call.topk_weights, call.shared_output, call.shared_gate, call.out
    key = _combine, outputs.device, width, top_k, dtypes_of(*tensors)
    run_config(launch, _NARROW if tokens <= 256 else _WIDE, (_NARROW, _WIDE), key)


@gpu_kernel("ids", "weights", "tokens", "first_expert", "experts", "shared_gate")
def _combine(
    outputs: tl.tensor, places: tl.tensor | None, ids: tl.tensor, weights: tl.tensor, tokens: tl.tensor,
    first_expert: tl.tensor, experts: tl.tensor, shared: tl.tuple | None, shared_gate: tl.tuple | None,
    residual: tl.tuple | None, norm: tl.tensor | None, eps: float, out: tl.tensor, out_stride: tl.tensor,
    width: tl.tensor, TOP_K: tl.constexpr, PAIRS: tl.constexpr, UNROLL: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """With a norm, a program has a whole row."""
    blocks = tl.cdiv(width, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    pdl_launch_dependents()
    fence_acquire()  # The routing is final: the second GEMM lets this kernel start only once the first has ended.
    slots = _find_outputs(places, ids, weights, token, tokens, first_expert, experts, 0, TOP_K, PAIRS, UNROLL)
    if residual is not None:
        gain = tl.load(norm + column, column < width, other=0.0)
        before = tl.load(residual[0] + token * residual[1] + column, column < width, other=0.0)
    pdl_wait()

    sums = _add_outputs(tl.zeros([BLOCK], tl.float32), outputs, slots, column, width)
    for start in range(UNROLL, TOP_K, UNROLL):
        later = _find_outputs(places, ids, weights, token, tokens, first_expert, experts, start, TOP_K, PAIRS, UNROLL)
        sums = _add_outputs(sums, outputs, later, column, width)
    if shared is not None:
        term = load_wide(shared[0] + token * shared[1] + column, column < width)
        if shared_gate is not None:
            term = activate(widen(tl.load(shared_gate[0] + token * shared_gate[1])), term, "sigmoid")
        sums += term
    if residual is not None:
        stored = narrow(sums + widen(before), before.dtype)
        tl.store(residual[0] + token * residual[1] + column, stored, column < width)
        sums = widen(stored)
        sums *= tl.rsqrt(tl.sum(sums * sums, 0) / width + eps) * widen(gain)
    store_narrow(out + token * out_stride + column, sums, column < width)


@triton.jit
def _find_outputs(
    places: tl.tensor | None, ids: tl.tensor, weights: tl.tensor, token: tl.tensor, tokens: tl.tensor,
    first_expert: tl.tensor, experts: tl.tensor, start: tl.tensor, TOP_K: tl.constexpr, PAIRS: tl.constexpr,
    UNROLL: tl.constexpr
) -> tl.tuple:
    """For the slots from `start` on: each one's row of the outputs, its weight, and whether it counts."""
    if places is None:
        every = tl.arange(0, PAIRS)
        all_ids = tl.load(ids + every, every < tokens * TOP_K, other=-1)
    slots: tl.tuple = ()
    for slot in tl.static_range(UNROLL):
        pair, exists = token * TOP_K + start + slot, start + slot < TOP_K
        id = tl.load(ids + pair, exists, other=-1)
        counts = (id >= first_expert) & (id - first_expert < experts)
        if places is None:
            place = tl.min(tl.where(all_ids == id, every, PAIRS), 0) * tokens + token
        else:
            place = tl.load(places + pair, exists)
        slots += ((place.to(tl.int64), tl.where(counts, widen(tl.load(weights + pair, exists)), 0.0), counts),)
    return slots


@triton.jit
def _add_outputs(
    sums: tl.tensor, outputs: tl.tensor, slots: tl.tuple, column: tl.tensor, width: tl.tensor
) -> tl.tensor:
    for slot in tl.static_range(len(slots)):
        place, weight, counts = slots[slot]
        sums += weight * load_wide(outputs + place * width + column, column < tl.where(counts, width, 0))
    return sums
