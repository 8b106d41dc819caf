"""`rope_store_kv` on the CPU. A unit is a token."""

from typing import Any

from torch import Tensor

from warploom.ops.rope_store_kv.reference import scale_strides
from warploom.primitives.cpu.rows import Strides, normalize, offset, root_mean_square, scale_for, store_scaled
from warploom.primitives.cpu.vector import LANES, copy, load_until, store_until
from warploom.quant.kv import is_int4
from warploom.quant.kv.cpu import store_int4
from warploom.runtime.checks import FP8_MAX, MAX_VALUE_DIM
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats


def rope_store_kv(
    q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, positions: Tensor, k_cache: Tensor, v_cache: Tensor,
    slots: Tensor, interleaved: bool, q_norm: Tensor | None, k_norm: Tensor | None, norm_first: bool, eps: float,
    k_scale: Tensor | None, k_slot_scale: Tensor | None, v_scale: Tensor | None, v_slot_scale: Tensor | None,
    proportional: bool, v_norm: bool, out: Tensor
) -> None:
    tokens, q_heads, head_dim = q.shape
    page_size, (_, kv_heads, value_dim) = v_cache.shape[1], v.shape
    pairs = cos_sin.shape[1] // 2
    _rope_store_kv(
        tokens, (q_heads + 2 * kv_heads) * head_dim, q, q.stride(), k, k.stride(), v, v.stride(), cos_sin,
        cos_sin.stride(0), pairs, head_dim // 2 if proportional else pairs, interleaved, positions, k_cache,
        k_cache.stride(), v_cache, v_cache.stride(), slots, q_norm, k_norm, v_norm, norm_first, eps,
        k_scale, k_slot_scale, scale_strides(k_scale, k_slot_scale), v_scale, v_slot_scale,
        scale_strides(v_scale, v_slot_scale), out, out.stride(), q_heads, kv_heads, head_dim, value_dim, page_size,
        is_int4(k_cache) or None
    )


@CpuKernel
def _rope_store_kv(
    first: int, last: int, q: Pointer, q_strides: Strides, k: Pointer, k_strides: Strides, v: Pointer,
    v_strides: Strides, cos_sin: Pointer, cos_sin_stride: int, pairs: int, step: int, interleaved: bool,
    positions: Pointer, k_cache: Pointer, k_cache_strides: Strides, v_cache: Pointer, v_cache_strides: Strides,
    slots: Pointer, q_norm: Pointer | None, k_norm: Pointer | None, v_norm: bool, norm_first: bool, eps: float,
    k_scale: Pointer | None, k_slot_scale: Pointer | None, k_scale_strides: Strides, v_scale: Pointer | None,
    v_slot_scale: Pointer | None, v_scale_strides: Strides, out: Pointer, out_strides: Strides, q_heads: int,
    kv_heads: int, head_dim: int, value_dim: int, page_size: int, int4: bool | None
) -> None:
    rotated = stack_floats(MAX_VALUE_DIM)
    for token in range(first, last):
        angles = cos_sin + positions[token] * cos_sin_stride
        for head in range(q_heads):
            query = q + (token * q_strides[0] + head * q_strides[1])
            rotate_head(query, rotated, angles, pairs, step, interleaved, q_norm, norm_first, eps, head_dim)
            copy(rotated, out + (token * out_strides[0] + head * out_strides[1]), head_dim)
        if slots[token] < 0:
            continue
        page, slot = divmod(slots[token], page_size)
        for head in range(kv_heads):
            place = (page, slot, head)
            key = k + (token * k_strides[0] + head * k_strides[1])
            rotate_head(key, rotated, angles, pairs, step, interleaved, k_norm, norm_first, eps, head_dim)
            target, at = k_cache + offset(k_cache_strides, *place), offset(k_scale_strides, *place)
            _store_scratch(rotated, target, head_dim, k_scale, k_slot_scale, at, int4)
            value = v + (token * v_strides[0] + head * v_strides[1])
            target, at = v_cache + offset(v_cache_strides, *place), offset(v_scale_strides, *place)
            if v_norm:
                store_scaled(value, root_mean_square(value, eps, value_dim), rotated, value_dim)
            else:
                copy(value, rotated, value_dim)
            _store_scratch(rotated, target, value_dim, v_scale, v_slot_scale, at, int4)


@cpu_function
def _store_scratch(
    x: Pointer, target: Pointer, width: int, scale: Pointer | None, slot_scale: Any, scale_at: int, int4: bool | None
) -> None:
    if int4 is None:
        store_head(x, target, width, scale, slot_scale, scale_at)
    else:
        store_int4(x, width, target, slot_scale + scale_at)


@cpu_function
def store_head(
    x: Pointer, target: Pointer, width: int, scale: Pointer | None, slot_scale: Pointer | None, scale_at: int
) -> None:
    if slot_scale is not None:
        slot_scale[scale_at] = scale_for(x, width, FP8_MAX)
        store_scaled(x, slot_scale[scale_at], target, width)
    elif scale is not None:
        store_scaled(x, scale[scale_at], target, width)
    else:
        copy(x, target, width)


@cpu_function
def rotate_head(
    source: Pointer, x: Pointer, angles: Pointer, pairs: int, step: int, interleaved: bool, norm: Pointer | None,
    norm_first: bool, eps: float, head_dim: int
) -> None:
    """Leaves the result in the float32 scratch `x`. Unless they are interleaved, a pair's features are `step` apart."""
    copy(source, x, head_dim)
    if norm is not None and norm_first:
        normalize(x, norm, eps, x, head_dim)
    if interleaved:
        for pair in range(pairs):
            x[2 * pair], x[2 * pair + 1] = _turn(x[2 * pair], x[2 * pair + 1], angles[pair], angles[pairs + pair])
    else:
        for at in range(0, pairs, LANES):
            cos, sin = load_until(angles, at, pairs), load_until(angles + pairs, at, pairs)
            a, b = _turn(load_until(x, at, pairs), load_until(x + step, at, pairs), cos, sin)
            store_until(x, at, pairs, a)
            store_until(x + step, at, pairs, b)
    if norm is not None and not norm_first:
        normalize(x, norm, eps, x, head_dim)


@cpu_function
def _turn(a: Any, b: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    """Of numbers, or of vectors."""
    return a * cos - b * sin, b * cos + a * sin
