"""`fused_moe` on a GPU: four launches, each of which starts while the one before it ends.

1. Sort the routing's pairs by expert.
2. The first GEMM gathers its rows from x, and ends in SiLU and the rounding of the activation.
3. The second GEMM.
4. Combine each token's rows. Adding them up in the second GEMM would take atomics, whose order,
   and so the result, would change from run to run.

On Hopper one token needs no sort: each of its pairs is a group.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.gemm.call import Gemm
from warploom.ops.gemm.dispatch import gemm
from warploom.ops.moe.call import Call
from warploom.ops.moe.sort import sort_pairs
from warploom.primitives.gpu.arithmetic import load_wide, store_narrow, widen
from warploom.primitives.gpu.pdl import pdl_sync, prefetch
from warploom.quant.formats import blocks
from warploom.runtime.checks import FP8
from warploom.runtime.gpu_kernel import dtypes_of, gpu_kernel, run_config

_NARROW, _WIDE = 256, 1024  # Columns of a program that combines. Few tokens need the first to reach many SMs.
_UNROLL = 8  # Slots whose loads are in flight at once.


def fused_moe(call: Call, sm90: bool) -> None:
    call = call._replace(topk_ids=call.topk_ids.contiguous(), topk_weights=call.topk_weights.contiguous())

    def launch(sorts: bool) -> None:
        _run(call if sorts else _first_token(call), sm90, sorts)

    tensors = [each for each in call if each is None or isinstance(each, Tensor)]
    scales = [each is not None and each.shape[1:] for each in (call.x_scale, call.gate_up_scale, call.down_scale)]
    key = __name__, sm90, call.x.device, call.down.shape, call.topk_ids.shape[1], dtypes_of(*tensors), *scales
    run_config(launch, not sm90 or len(call.x) > 1, {True, not sm90}, key)


def _first_token(call: Call) -> Call:
    names = ("x", "topk_ids", "topk_weights", "x_scale", "shared_output", "out")
    return call._replace(**{name: rows[:1] for name in names if (rows := getattr(call, name)) is not None})


def _run(call: Call, sm90: bool, sorts: bool) -> None:
    x, pairs, (experts, width, _) = call.x, call.topk_ids.numel(), call.down.shape
    inner = call.gate_up.shape[1] // 2
    # Hopper copies 64 rows at a time, and is slower if they do not exist.
    activations, written, read = x.new_empty((max(pairs, 64), inner)), None, None
    if call.act_scale is not None:
        written, read = call.act_scale, call.act_scale.expand(pairs, 1)
    elif x.dtype == FP8:
        written = read = x.new_empty((pairs, blocks(inner)), dtype=torch.float32)
    outputs = call.out.new_empty((pairs, width))
    first = Gemm(
        x, call.gate_up, activations[:pairs], x_scale=call.x_scale, w_scale=call.gate_up_scale, gated=True,
        out_scale=written, rows_hint=call.expected_rows
    )
    second = Gemm(
        activations, call.down, outputs, x_scale=read, w_scale=call.down_scale, rows_hint=call.expected_rows,
        weights_ready=True
    )
    places = None
    if sorts:
        offsets, sources, places, *counters = sort_pairs(call.topk_ids, call.first_expert, experts)
        first = first._replace(offsets=offsets, sources=sources, counter=counters[0])
        second = second._replace(offsets=offsets, counter=counters[1])
    else:
        x_scale = None if call.x_scale is None else call.x_scale.expand(pairs, -1)
        first = first._replace(x=x.expand(pairs, -1), x_scale=x_scale, ids=call.topk_ids[0], first_id=call.first_expert)
        second = second._replace(ids=first.ids, first_id=first.first_id)
    gemm(first, sm90)
    gemm(second, sm90)
    _launch_combine(call, outputs, places)


def _launch_combine(call: Call, outputs: Tensor, places: Tensor | None) -> None:
    """Each token's weighted sum, in float32 and in the order of its slots.

    `outputs[places[pair]]` is that pair's expert output, or without `places`, `outputs[pair]`. The routing tensors are
    contiguous.
    """
    (tokens, width), top_k, shared = call.out.shape, call.topk_ids.shape[1], call.shared_output

    def launch(block: int) -> None:
        _combine(
            (tokens * triton.cdiv(width, block),), outputs, places, call.topk_ids, call.topk_weights,
            call.first_expert, call.down.shape[0], shared, 0 if shared is None else shared.stride(0), call.out,
            call.out.stride(0), width, TOP_K=top_k, UNROLL=max(min(top_k, _UNROLL), 1), BLOCK=block
        )

    key = _combine, outputs.device, width, top_k, dtypes_of(places, call.topk_ids, call.topk_weights, shared, call.out)
    run_config(launch, _NARROW if tokens <= 256 else _WIDE, (_NARROW, _WIDE), key)


@gpu_kernel("ids", "weights", "first_expert", "experts")
def _combine(
    outputs: tl.tensor, places: tl.tensor | None, ids: tl.tensor, weights: tl.tensor, first_expert: tl.tensor,
    experts: tl.tensor, shared: tl.tensor | None, shared_stride: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    width: tl.tensor, TOP_K: tl.constexpr, UNROLL: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    lane = tl.arange(0, 1)
    routing = (ids, weights) if places is None else (ids, weights, places)
    for at in tl.static_range(len(routing)):  # The experts' weights have pushed it out of L2.
        prefetch(routing[at] + token * TOP_K + lane, lane < TOP_K)
    pdl_sync()

    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, TOP_K, UNROLL):
        for slot in tl.static_range(UNROLL):
            pair = token * TOP_K + tl.minimum(start + slot, TOP_K - 1)
            expert, place = tl.load(ids + pair) - first_expert, pair if places is None else tl.load(places + pair)
            counts = (expert >= 0) & (expert < experts) & (start + slot < TOP_K)
            row = outputs + place.to(tl.int64) * width
            output = load_wide(row + column, column < tl.where(counts, width, 0))
            sums += tl.where(counts, widen(tl.load(weights + pair)), 0.0) * output
    if shared is not None:
        sums += load_wide(shared + token * shared_stride + column, column < width)
    store_narrow(out + token * out_stride + column, sums, column < width)
