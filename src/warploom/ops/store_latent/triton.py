"""`store_latent` in Triton. A program takes a few heads of one token, and the token's first takes its latent too."""

import triton
import triton.language as tl

from warploom.ops.store_latent.call import Store, leading_strides
from warploom.primitives.gpu.arithmetic import FP8_MAX, divide, load_wide, magnitude, scale_for, store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.rope import Rotary, load_angles
from warploom.runtime.gpu_kernel import gpu_kernel

_BLOCK_HEADS = 16


def store_latent(call: Store) -> None:
    (tokens, heads, rope_dim), latent_dim = call.q_rope.shape, len(call.norm)
    strided = (call.kv, call.q_rope, call.cos_sin, call.cache, call.scale, call.q_out, call.k_out)
    _store_latent(
        (tokens, triton.cdiv(heads, _BLOCK_HEADS)), *(part for x in strided for part in (x, leading_strides(x))),
        call.norm, call.eps, call.positions, call.slots, ROTARY=Rotary(rope_dim, rope_dim, call.interleaved, True),
        HEADS=heads, LATENT_DIM=latent_dim, PAGE_SIZE=call.cache.shape[1], BLOCK_HEADS=_BLOCK_HEADS,
        BLOCK_HALF=triton.next_power_of_2(rope_dim // 2), BLOCK_LATENT=triton.next_power_of_2(latent_dim), num_warps=4
    )


@gpu_kernel("scale", "positions", "slots")
def _store_latent(
    kv: tl.tensor, kv_strides: tl.tuple, q: tl.tensor, q_strides: tl.tuple, cos_sin: tl.tensor,
    cos_sin_strides: tl.tuple, cache: tl.tensor, cache_strides: tl.tuple, scale: tl.tensor | None,
    scale_strides: tl.tuple, q_out: tl.tensor, q_out_strides: tl.tuple, k_out: tl.tensor | None,
    k_out_strides: tl.tuple, norm: tl.tensor, eps: float, positions: tl.tensor, slots: tl.tensor, ROTARY: tl.constexpr,
    HEADS: tl.constexpr, LATENT_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr, BLOCK_LATENT: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
    pair, feature = tl.arange(0, BLOCK_HALF)[None, :], tl.arange(0, BLOCK_LATENT)[None, :]
    is_head, is_first = head < HEADS, tl.program_id(1)[None, None] == 0
    is_latent = (feature < LATENT_DIM) & is_first
    kv += token * kv_strides[0]
    q += token * q_strides[0] + head * q_strides[1]
    pdl_sync()

    angles = cos_sin + tl.load(positions + token).to(tl.int64) * cos_sin_strides[0]
    slot = tl.load(slots + token).to(tl.int64)[None, None]
    latent, gains = load_wide(kv + feature, is_latent), load_wide(norm + feature, is_latent)
    cos, sin = load_angles(angles, pair, pair < ROTARY.dim // 2, ROTARY)
    queries = _load_rotated(q, cos, sin, is_head, ROTARY)
    key = _load_rotated(kv + LATENT_DIM, cos, sin, True, ROTARY)
    latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT_DIM + eps) * gains
    tl.debug_barrier()  # Another warp may hold a copy of what is stored in place, and must have loaded it.

    store_narrow(kv + feature, latent, is_latent)
    _store_pairs(q, queries, is_head, ROTARY)
    _store_pairs(q_out + token * q_out_strides[0] + head * q_out_strides[1], queries, is_head, ROTARY)
    if k_out is not None:
        _store_pairs(k_out + token * k_out_strides[0] + head * k_out_strides[1], key, is_head, ROTARY)

    page, within, stored = slot // PAGE_SIZE, slot % PAGE_SIZE, is_first & (slot >= 0)
    if scale is not None:
        largest = tl.maximum(tl.max(magnitude(latent)), tl.max(tl.maximum(magnitude(key[0]), magnitude(key[1]))))
        own = scale_for(largest, FP8_MAX)
        tl.store(scale + page * scale_strides[0] + within * scale_strides[1], own, stored)
        latent, key = divide(latent, own), (divide(key[0], own), divide(key[1], own))
    cache += page * cache_strides[0] + within * cache_strides[1]
    store_narrow(cache + feature, latent, is_latent & stored)
    _store_pairs(cache + LATENT_DIM, key, stored, ROTARY)


@triton.jit
def _load_rotated(rows: tl.tensor, cos: tl.tensor, sin: tl.tensor, mask: tl.tensor, ROTARY: tl.constexpr) -> tl.tuple:
    """The first and the second of each pair."""
    PAIRS: tl.constexpr = cos.shape[1]
    if ROTARY.interleaved:
        feature = tl.arange(0, 2 * PAIRS)[None, :]
        whole = load_wide(rows + feature, mask & (feature < ROTARY.dim))
        a, b = tl.split(tl.reshape(whole, [whole.shape[0], PAIRS, 2]))
    else:
        pair = tl.arange(0, PAIRS)[None, :]
        mask &= pair < ROTARY.dim // 2
        a, b = load_wide(rows + pair, mask), load_wide(rows + ROTARY.dim // 2 + pair, mask)
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def _store_pairs(rows: tl.tensor, pairs: tl.tuple, mask: tl.tensor, ROTARY: tl.constexpr) -> None:
    """In whole vectors: storing every other value is ten times as slow."""
    PAIRS: tl.constexpr = pairs[0].shape[1]
    if ROTARY.interleaved:
        feature = tl.arange(0, 2 * PAIRS)[None, :]
        store_narrow(rows + feature, tl.interleave(pairs[0], pairs[1]), mask & (feature < ROTARY.dim))
    else:
        pair = tl.arange(0, PAIRS)[None, :]
        mask &= pair < ROTARY.dim // 2
        store_narrow(rows + pair, pairs[0], mask)
        store_narrow(rows + ROTARY.dim // 2 + pair, pairs[1], mask)
