"""Attention in Gluon, for Hopper: `decode` for few queries a request, `prefill` for many.

Either is right for any request, so the choice between them is one of speed. A batch that may hold
both kinds gets both kernels, and each passes over the other's requests.
"""

from typing import Any, NamedTuple

import torch

from warploom.ops.attention.call import NO_WINDOW, Call
from warploom.ops.attention.hopper import decode, prefill, worklist
from warploom.ops.attention.hopper.operands import form_of
from warploom.ops.attention.mask_coverage import fill_uncovered
from warploom.runtime.gpu_kernel import dtypes_of, run_schedule

HEAD_DIMS = (64, 128, 256)

# An estimate: a third of the SMs, as `decode` has about a third of `prefill`'s arithmetic rate.
_FEW_TILES, _MANY_KEYS = 48, 2048


class Route(NamedTuple):
    decode_rows: int  # The height of `decode`'s blocks, or 0 to leave it out.
    longest_decode: int  # Requests with more queries than this go to `prefill`.


NARROW, MEDIUM, TALL = (Route(rows, NO_WINDOW) for rows in (8, 16, 64))
PREFILL = Route(0, 0)


def declines(*args: Any) -> str | None:
    call = Call(*args)
    if call.q.itemsize > 2:
        return f"it needs bfloat16, float16 or FP8, not {call.q.dtype}"
    if call.q.shape[3] not in HEAD_DIMS or call.v.shape[3] != call.q.shape[3]:
        return f"it needs one head dim out of {HEAD_DIMS} for q, k and v"
    if call.page_table is not None and call.k.shape[1] % 16:
        return f"it needs pages of a multiple of 16 tokens, not {call.k.shape[1]}"
    if call.q.shape[3] == 256 and call.q.itemsize == 1 and call.lse is not None:
        return "it has no room for the LSE of FP8 queries at head dim 256"
    if not call.scale > 0:
        return "it needs a positive scale"
    for name in ("q", "k", "v", "out"):
        x = getattr(call, name)
        if x.numel() == 0:
            return f"it needs {name} not to be empty"
        if x.data_ptr() % 16 or any(stride % 16 or not stride for stride in x.stride()[:3]):
            return f"{name} needs an address aligned to 16 bytes, and strides of multiples of 16"
    return None if call.batch else "it needs a request"


def run(*args: Any) -> None:
    call = Call(*args)

    def launch(route: Route) -> None:
        if route.decode_rows:
            tiles = decode.schedule(route.decode_rows, call.k.shape[3] * call.k.itemsize)
            decode.run(call, tiles, route.longest_decode)
        if route.longest_decode < NO_WINDOW:
            prefill.run(call, route.longest_decode + 1)

    tensors = [field for field in call if field is None or isinstance(field, torch.Tensor)]
    key = (__name__, call.q.device, form_of(call), dtypes_of(*tensors), bool(call.softcap))
    routes = (NARROW, MEDIUM, TALL, PREFILL) if call.block_mask is None else ()
    run_schedule(launch, route(call), routes, key)
    fill_uncovered(call)


def route(call: Call) -> Route:
    if call.block_mask is not None:  # Only `prefill` reads one.
        return PREFILL
    tokens, q_heads = call.q.shape[0] * call.q.shape[1], call.q.shape[2]
    longest = call.max_seqlen_q or tokens
    for decoding in (NARROW, MEDIUM, TALL):
        if longest * call.group <= decoding.decode_rows:
            return decoding
    # `prefill` never splits keys, so a short chunk would leave most of the GPU idle.
    few_tiles = worklist.most_blocks(call) * q_heads <= _FEW_TILES
    if few_tiles and min(call.max_keys, call.window) >= max(_MANY_KEYS, 2 * tokens):
        return TALL
    is_even = longest * call.batch == tokens
    attends_to_itself = call.page_table is None and call.k.shape[1] == call.q.shape[1]
    if is_even or attends_to_itself:
        return PREFILL
    return Route(MEDIUM.decode_rows, max(1, TALL.decode_rows // call.group))
