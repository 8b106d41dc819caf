"""`rope_store_kv` in Triton. A program takes a few heads of one token's q, k and v."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.rope_store_kv.reference import scale_strides
from warploom.primitives.gpu.arithmetic import FP8_MAX, divide, load_wide, magnitude, scale_for, store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.rope import Rotary, first_of, load_angles, to_second
from warploom.quant.kv import as_words, is_int4
from warploom.quant.kv.gpu import side_by_side, store_int4
from warploom.runtime.checks import MAX_HEAD_DIM
from warploom.runtime.gpu_kernel import dtypes_of, gpu_kernel, run_config

# Heads and warps of a program. Eight heads of 512 would spill. int4 has many sums, which one warp makes alone.
_TILE, _WIDE_TILE, _INT4_TILES = (8, 2), (2, 2), ((1, 1), (4, 1))
_FEW_INT4_HEADS = 1536  # Of a call's keys. Up to that, a warp's latency counts and not the total of instructions.


def rope_store_kv(
    q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, positions: Tensor, k_cache: Tensor, v_cache: Tensor,
    slots: Tensor, interleaved: bool, q_norm: Tensor | None, k_norm: Tensor | None, norm_first: bool, eps: float,
    k_scale: Tensor | None, k_slot_scale: Tensor | None, v_scale: Tensor | None, v_slot_scale: Tensor | None,
    proportional: bool, v_norm: bool, out: Tensor
) -> None:
    tokens, q_heads, head_dim = q.shape
    page_size, (_, kv_heads, value_dim) = v_cache.shape[1], v.shape
    if is_int4(k_cache) and k_slot_scale is not None and v_slot_scale is not None:
        k_slot_scale, v_slot_scale = as_words(k_slot_scale), as_words(v_slot_scale)
    table = Rotary(head_dim, cos_sin.shape[1], interleaved, norm_first)
    rotary = Rotary(head_dim, head_dim, interleaved, norm_first) if proportional else table

    def launch(tile: tuple[int, int]) -> None:
        block_heads, warps = tile
        _rope_store_kv(
            (tokens, triton.cdiv(max(q_heads, kv_heads), block_heads)), q, q.stride(), k,
            k.stride(), v, v.stride(), cos_sin, cos_sin.stride(0), positions, k_cache, k_cache.stride(), v_cache,
            v_cache.stride(), slots, q_norm, k_norm, eps, k_scale, k_slot_scale,
            scale_strides(k_scale, k_slot_scale), v_scale, v_slot_scale, scale_strides(v_scale, v_slot_scale), out,
            out.stride(), ROTARY=rotary, TABLE=table, V_NORM=v_norm, Q_HEADS=q_heads, KV_HEADS=kv_heads,
            VALUE_DIM=value_dim, PAGE_SIZE=page_size, BLOCK_HEADS=block_heads,
            BLOCK_HALF=triton.next_power_of_2(head_dim // 2), BLOCK_VALUE=triton.next_power_of_2(value_dim),
            num_warps=warps
        )

    if max(head_dim, value_dim) > (128 if is_int4(k_cache) else MAX_HEAD_DIM):
        launch(_WIDE_TILE)
    elif is_int4(k_cache):
        key = __name__, q.device, q.shape[1:], v_cache.shape[1:], rotary, table, v_norm, dtypes_of(
            q, q_norm, k_norm, slots
        )
        run_config(launch, _INT4_TILES[tokens * kv_heads > _FEW_INT4_HEADS], _INT4_TILES, key)
    else:
        launch(_TILE)


@gpu_kernel("positions", "slots", "k_scale", "k_slot_scale", "v_scale", "v_slot_scale")
def _rope_store_kv(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    cos_sin: tl.tensor, cos_sin_stride: tl.tensor, positions: tl.tensor, k_cache: tl.tensor, k_cache_strides: tl.tuple,
    v_cache: tl.tensor, v_cache_strides: tl.tuple, slots: tl.tensor, q_norm: tl.tensor | None, k_norm: tl.tensor | None,
    eps: float, k_scale: tl.tensor | None, k_slot_scale: tl.tensor | None, k_scale_strides: tl.tuple,
    v_scale: tl.tensor | None, v_slot_scale: tl.tensor | None, v_scale_strides: tl.tuple, out: tl.tensor,
    out_strides: tl.tuple, ROTARY: tl.constexpr, TABLE: tl.constexpr, V_NORM: tl.constexpr, Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr, BLOCK_VALUE: tl.constexpr
) -> None:
    """`ROTARY` says which features are a pair, and `TABLE` how many pairs turn."""
    HALF: tl.constexpr = ROTARY.head_dim // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
    pair, feature = tl.arange(0, BLOCK_HALF)[None, :], tl.arange(0, BLOCK_VALUE)[None, :]
    first = first_of(pair, ROTARY)
    step = to_second(first, ROTARY)
    is_q, is_k = (head < Q_HEADS) & (pair < HALF), (head < KV_HEADS) & (pair < HALF)
    is_v = (head < KV_HEADS) & (feature < VALUE_DIM)
    q += token * q_strides[0] + head * q_strides[1] + first
    k += token * k_strides[0] + head * k_strides[1] + first
    v += token * v_strides[0] + head * v_strides[1] + feature
    pdl_sync()

    # Every load comes before the first store, so that they are all in flight together.
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * cos_sin_stride
    slot = tl.load(slots + token).to(tl.int64)
    q_a, q_b = load_wide(q, is_q), load_wide(q + step, is_q)
    k_a, k_b = load_wide(k, is_k), load_wide(k + step, is_k)
    values = load_wide(v, is_v)
    cos, sin = load_angles(angles, pair, pair < TABLE.dim // 2, TABLE)
    q_a, q_b = _rotate(q_a, q_b, cos, sin, q_norm, eps, ROTARY)
    k_a, k_b = _rotate(k_a, k_b, cos, sin, k_norm, eps, ROTARY)
    if V_NORM:
        values *= tl.rsqrt(tl.sum(values * values, 1) / VALUE_DIM + eps)[:, None]

    place = slot // PAGE_SIZE, slot % PAGE_SIZE, head
    stored = (head < KV_HEADS) & (slot[None, None] >= 0)
    INT4: tl.constexpr = k_cache.dtype.element_ty == tl.uint8
    if not INT4 and (k_scale is not None or k_slot_scale is not None):
        sizes = tl.maximum(magnitude(k_a), magnitude(k_b))
        scale = _scale(sizes, k_scale, k_slot_scale, _index(place, k_scale_strides), stored)
        k_a, k_b = divide(k_a, scale), divide(k_b, scale)
    if not INT4 and (v_scale is not None or v_slot_scale is not None):
        sizes = magnitude(values)
        scale = _scale(sizes, v_scale, v_slot_scale, _index(place, v_scale_strides), stored)
        values = divide(values, scale)

    out += token * out_strides[0] + head * out_strides[1] + first
    k_rows, v_rows = _index(place, k_cache_strides), _index(place, v_cache_strides)
    k_pairs, v_features = k_cache + (k_rows + first), v_cache + (v_rows + feature)
    store_narrow(out, q_a, is_q)
    store_narrow(out + step, q_b, is_q)
    if not INT4:
        store_narrow(k_pairs, k_a, is_k & stored)
        store_narrow(k_pairs + step, k_b, is_k & stored)
        store_narrow(v_features, values, is_v & stored)
    elif tl.program_id(1) * BLOCK_HEADS < KV_HEADS:
        store_int4(_in_order(k_a, k_b, ROTARY), k_cache + k_rows, k_slot_scale + _index(place, k_scale_strides), stored)
        store_int4(values, v_cache + v_rows, v_slot_scale + _index(place, v_scale_strides), stored)


@triton.jit
def _in_order(a: tl.tensor, b: tl.tensor, ROTARY: tl.constexpr) -> tl.tensor:
    """Whole heads, from the two features of each pair."""
    if ROTARY.interleaved:
        return tl.interleave(a, b)
    elif ROTARY.dim == ROTARY.head_dim:
        return side_by_side(a, b)
    else:  # Stored are: the turning a and b, then the other a and b.
        HALF: tl.constexpr = ROTARY.head_dim // 2
        PAIRS: tl.constexpr = ROTARY.dim // 2
        feature = tl.arange(0, ROTARY.head_dim)[None, :]
        moved = tl.where(feature < 2 * PAIRS, feature - PAIRS + HALF, feature - PAIRS)
        source = tl.where((feature < PAIRS) | (feature >= HALF + PAIRS), feature, moved)
        return tl.gather(side_by_side(a, b), source.broadcast_to([a.shape[0], ROTARY.head_dim]), 1)


@triton.jit
def _index(place: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2]


@triton.jit
def _scale(
    sizes: tl.tensor, scale: tl.tensor | None, slot_scale: tl.tensor | None, at: tl.tensor, stored: tl.tensor
) -> tl.tensor:
    """Each head's scale, [heads, 1]: read, or computed from its values' sizes and written."""
    if slot_scale is not None:
        computed = scale_for(tl.max(sizes, 1)[:, None], FP8_MAX)
        tl.store(slot_scale + at, computed, stored)
        return computed
    else:
        return tl.load(scale + at, stored, other=1.0)


@triton.jit
def _rotate(
    a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor, norm: tl.tensor | None, eps: float, ROTARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """a and b are the two features of each pair: [heads, BLOCK_HALF]."""
    if norm is not None and ROTARY.norm_first:
        a, b = _normalize(a, b, norm, eps, ROTARY)
    a, b = a * cos - b * sin, b * cos + a * sin
    if norm is not None and not ROTARY.norm_first:
        a, b = _normalize(a, b, norm, eps, ROTARY)
    return a, b


@triton.jit
def _normalize(a: tl.tensor, b: tl.tensor, norm: tl.tensor, eps: float,
               ROTARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    pair = tl.arange(0, a.shape[1])[None, :]
    first, inside = first_of(pair, ROTARY), pair < ROTARY.head_dim // 2
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / ROTARY.head_dim + eps)[:, None]
    a = a * scale * load_wide(norm + first, inside)
    return a, b * scale * load_wide(norm + to_second(first, ROTARY) + first, inside)
