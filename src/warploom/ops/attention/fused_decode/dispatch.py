"""Launches the kernel that `select` chooses for a `Step`."""

from warploom.ops.attention import select, sm90_decode
from warploom.ops.attention.call import NO_WINDOW
from warploom.ops.attention.fused_decode import triton
from warploom.ops.attention.fused_decode.call import Step
from warploom.ops.attention.new_token import Rope
from warploom.primitives.gpu.rope import Rotary
from warploom.runtime.errors import BackendError


def fused_decode(step: Step, sm90: bool) -> None:
    call = step.attention()
    rotary = Rotary(step.heads.shape[2], step.cos_sin.shape[1], step.interleaved, step.norm_first)
    if config := select.select_fused_decode(call, sm90 and step.slots is None):
        rope = Rope(step.cos_sin, step.cos_sin.stride(0), step.q_norm, step.k_norm, step.eps)
        sm90_decode.launch(call, config, NO_WINDOW, rope, rotary, step.out_scale)
    elif select.fits_triton_fused_decode(call.batch, call.k) and step.out_scale is None:
        triton.launch(step, rotary)
    else:
        raise BackendError("fused_decode: only the hopper backend takes several requests or FP8, and then a token each")
