"""The weighted sum of each token's expert outputs, in float32 and in the order of its slots."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.fused_moe.call import Call
from warploom.primitives.gpu.arithmetic import load_wide, store_narrow, widen
from warploom.primitives.gpu.pdl import pdl_sync, prefetch
from warploom.runtime.gpu_kernel import gpu_kernel

_BLOCK = 1024
_TOGETHER = 8  # Slots whose loads are in flight at once.


def combine(call: Call, outputs: Tensor, places: Tensor) -> None:
    """`outputs[places[pair]]` is that pair's expert output. The routing tensors are contiguous."""
    (tokens, width), top_k, shared = call.out.shape, call.topk_ids.shape[1], call.shared_output
    _combine(
        (tokens * triton.cdiv(width, _BLOCK),), outputs, places, call.topk_ids, call.topk_weights,
        call.first_expert, call.down.shape[0], shared, 0 if shared is None else shared.stride(0),
        call.out, call.out.stride(0), width, TOP_K=top_k, TOGETHER=max(min(top_k, _TOGETHER), 1),
        BLOCK=_BLOCK,
    )  # fmt: skip


@gpu_kernel("ids", "weights", "first_expert", "experts")
def _combine(
    outputs: tl.tensor, places: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    first_expert: tl.tensor, experts: tl.tensor, shared: tl.tensor | None, shared_stride: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor, width: tl.tensor, TOP_K: tl.constexpr,
    TOGETHER: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(width, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    lane = tl.arange(0, 1)
    for routing in tl.static_range(3):  # The experts' weights have pushed it out of L2.
        prefetch((ids, places, weights)[routing] + token * TOP_K + lane, lane < TOP_K)
    pdl_sync()

    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, TOP_K, TOGETHER):
        for slot in tl.static_range(TOGETHER):
            pair = token * TOP_K + tl.minimum(start + slot, TOP_K - 1)
            expert, place = tl.load(ids + pair) - first_expert, tl.load(places + pair)
            counts = (expert >= 0) & (expert < experts) & (start + slot < TOP_K)
            row = outputs + place.to(tl.int64) * width
            output = load_wide(row + column, column < tl.where(counts, width, 0))
            sums += tl.where(counts, widen(tl.load(weights + pair)), 0.0) * output
    if shared is not None:
        sums += load_wide(shared + token * shared_stride + column, column < width)
    store_narrow(out + token * out_stride + column, sums, column < width)
