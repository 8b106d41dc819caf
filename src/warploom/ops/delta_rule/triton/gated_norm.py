"""The mixer's gated RMSNorm, in place. A program takes some heads."""

import triton
import triton.language as tl

from warploom.ops.delta_rule.call import Mixer
from warploom.ops.delta_rule.select import GATED_NORM, padded
from warploom.ops.delta_rule.triton.common import member_at, normalize_and_gate, strided
from warploom.primitives.gpu.arithmetic import load_wide, store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel


def gated_norm(call: Mixer) -> None:
    tokens, heads, width = call.out.shape
    _delta_gated_norm(
        (triton.cdiv(tokens * heads, GATED_NORM.block),), call.out, strided(call.z), call.norm, call.eps, tokens,
        HEADS=heads, GROUP=call.z.shape[2], WIDTH=width, BLOCK_HEADS=GATED_NORM.block, BLOCK_V=padded(width),
        num_warps=GATED_NORM.warps
    )


@gpu_kernel("tokens")
def _delta_gated_norm(
    x: tl.tensor, z: tl.tuple, norm: tl.tensor, eps: float, tokens: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_V: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_V)[None, :]
    is_real = (row // HEADS < tokens) & (column < WIDTH)
    x += row * WIDTH + column
    pdl_sync()
    gate = load_wide(member_at(z, row // HEADS, row % HEADS, GROUP) + column, is_real)
    result = normalize_and_gate(load_wide(x, is_real), gate, load_wide(norm + column, column < WIDTH), eps, WIDTH)
    store_narrow(x, result, is_real)
