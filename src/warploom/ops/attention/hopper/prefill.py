"""Many queries a request: bound by the tensor cores, so what matters is that they never wait.

One persistent program an SM takes *tiles* (128 queries of one head) from the `worklist`, and walks
each tile's keys in *steps*, from the last to the first. Its last tile is an empty one of a single
step, which tells every partition to stop. Its warps have roles, joined by rings:

| Partition | Warps | Registers | Work |
|---|---|---|---|
| `attend_tiles`, twice | 4 each | 232 (FP8: 208) | 64 rows each: both products, softmax, output |
| `load_keys` | 1 | 40 | Claims tiles, and copies q and k by TMA |
| `load_values` | 1 | 40 | Copies v by TMA |
| `widen_tiles`, for FP8 only | 4 | 56 | Widens v, and k if need be; gathers per-token scales |

With FP8 queries, q @ k runs on the FP8 tensor cores, unless the LSE is wanted. weights @ v always
runs in 16 bits: FP8 would need v transposed, keep three bits of each weight, and sum in about 13.

Shared memory, for head dim 128 in bf16: two stages each of q, k and v, and one of the output,
224 KiB.
"""

import math

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warploom.ops.attention.call import Call
from warploom.ops.attention.hopper import walk, worklist
from warploom.ops.attention.hopper.attending import attend_tiles
from warploom.ops.attention.hopper.loading import load_keys, load_values, widen_tiles
from warploom.ops.attention.hopper.operands import (
    Batch,
    Scoring,
    batch_of,
    form_of,
    scoring_of,
    view_of,
)
from warploom.ops.attention.hopper.stages import HALF_ROWS, allocate_stages
from warploom.primitives.gpu.layouts import View
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel


def run(call: Call, shortest: int) -> None:
    """Serves the requests that have at least `shortest` queries."""
    batch, form = batch_of(call), form_of(call)
    tiles = worklist.make(call, batch, shortest)
    room = tiles.shape[0] - 1
    keys = 64 if form.head_dim == 256 else 128  # The accumulators must fit the registers.
    batch = walk.with_links(call, batch, tiles, keys)
    box_keys = math.gcd(keys, form.page_size)
    _prefill(
        (min(gpu(call.q.device).multiprocessors, room * call.group),), tiles, room,
        _boxes(call.q, HALF_ROWS.value), _boxes(call.k, box_keys), _boxes(call.v, box_keys),
        view_of(call.out), _boxes(call.out, HALF_ROWS.value), call.lse, batch, scoring_of(call),
        form, keys, num_warps=4, maxnreg=128 if form.widens_v else 168,
    )  # fmt: skip


def _boxes(x: Tensor, tokens: int) -> TensorDescriptor:
    """TMA moves x in boxes of `tokens` rows of one head, at most 128 bytes wide."""
    shape = [1, tokens, 1, min(x.shape[3], 128 // x.itemsize)]
    layout = gl.NVMMASharedLayout(shape[3] * x.itemsize, 8 * x.itemsize, rank=4)
    return TensorDescriptor.from_tensor(x, shape, layout)


@gpu_kernel("room", "lse", "batch", "scoring", language=gluon)
def _prefill(
    tiles: gl.tensor, room: gl.tensor, q: tma.tensor_descriptor, k: tma.tensor_descriptor,
    v: tma.tensor_descriptor, out: View, out_boxes: tma.tensor_descriptor, lse: gl.tensor | None,
    batch: Batch, scoring: Scoring, FORM: gl.constexpr, KEYS: gl.constexpr,
) -> None:  # fmt: skip
    stages = allocate_stages(q.dtype, k.dtype, out_boxes.dtype, FORM, KEYS)
    fence_async_shared()  # TMA must see the barriers initialised.
    pdl_sync(LAUNCH_EARLY=False)
    if FORM.widens_v:
        gl.warp_specialize(
            [
                (attend_tiles, (stages, out, out_boxes, lse, batch, scoring, FORM, 0)),
                (attend_tiles, (stages, out, out_boxes, lse, batch, scoring, FORM, 1)),
                (widen_tiles, (stages, batch, scoring, FORM)),
                (load_keys, (stages, tiles, room, q, k, batch, FORM)),
                (load_values, (stages, v, batch, FORM)),
            ],
            [4, 4, 1, 1],
            [208, 56, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (attend_tiles, (stages, out, out_boxes, lse, batch, scoring, FORM, 0)),
                (attend_tiles, (stages, out, out_boxes, lse, batch, scoring, FORM, 1)),
                (load_keys, (stages, tiles, room, q, k, batch, FORM)),
                (load_values, (stages, v, batch, FORM)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
