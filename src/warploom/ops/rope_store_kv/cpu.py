"""`rope_store_kv` on the CPU. A unit is a token."""

from torch import Tensor

from warploom.primitives.cpu.norm import normalize
from warploom.primitives.cpu.vector import LANES, copy, load_until, store_until
from warploom.runtime.checks import MAX_HEAD_DIM
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats

Strides = tuple[int, ...]


def run(
    q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, positions: Tensor,
    k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, norm_first: bool, eps: float, out: Tensor,
) -> None:  # fmt: skip
    tokens, q_heads, head_dim = q.shape
    _, page_size, kv_heads, value_dim = v_cache.shape
    _rope_store_kv(
        tokens, (q_heads + 2 * kv_heads) * head_dim,
        q, q.stride(), k, k.stride(), v, v.stride(), cos_sin, cos_sin.stride(0), positions,
        k_cache, k_cache.stride(), v_cache, v_cache.stride(), slots, q_norm, k_norm, norm_first,
        eps, out, q_heads, kv_heads, head_dim, value_dim, page_size,
    )  # fmt: skip


@CpuKernel
def _rope_store_kv(
    first: int, last: int, q: Pointer, q_strides: Strides, k: Pointer, k_strides: Strides,
    v: Pointer, v_strides: Strides, cos_sin: Pointer, cos_sin_stride: int, positions: Pointer,
    k_cache: Pointer, k_cache_strides: Strides, v_cache: Pointer, v_cache_strides: Strides,
    slots: Pointer, q_norm: Pointer | None, k_norm: Pointer | None, norm_first: bool, eps: float,
    out: Pointer, q_heads: int, kv_heads: int, head_dim: int, value_dim: int, page_size: int,
) -> None:  # fmt: skip
    for token in range(first, last):
        angles = cos_sin + positions[token] * cos_sin_stride
        for head in range(q_heads):
            source = q + (token * q_strides[0] + head * q_strides[1])
            target = out + (token * q_heads + head) * head_dim
            _rotate(source, target, angles, q_norm, norm_first, eps, head_dim)
        if slots[token] < 0:
            continue
        page, offset = divmod(slots[token], page_size)
        keys = k_cache + (page * k_cache_strides[0] + offset * k_cache_strides[1])
        values = v_cache + (page * v_cache_strides[0] + offset * v_cache_strides[1])
        for head in range(kv_heads):
            key = k + (token * k_strides[0] + head * k_strides[1])
            value = v + (token * v_strides[0] + head * v_strides[1])
            _rotate(
                key, keys + head * k_cache_strides[2], angles, k_norm, norm_first, eps, head_dim
            )
            copy(value, values + head * v_cache_strides[2], value_dim)


@cpu_function
def _rotate(
    source: Pointer, target: Pointer, angles: Pointer,
    norm: Pointer | None, norm_first: bool, eps: float, head_dim: int,
) -> None:  # fmt: skip
    x, half = stack_floats(MAX_HEAD_DIM), head_dim // 2
    copy(source, x, head_dim)
    if norm is not None and norm_first:
        normalize(x, norm, eps, x, head_dim)
    for at in range(0, half, LANES):
        a, b = load_until(x, at, half), load_until(x + half, at, half)
        cos, sin = load_until(angles, at, half), load_until(angles + half, at, half)
        store_until(x, at, half, a * cos - b * sin)
        store_until(x + half, at, half, b * cos + a * sin)
    if norm is not None and not norm_first:
        normalize(x, norm, eps, x, head_dim)
    copy(x, target, head_dim)
