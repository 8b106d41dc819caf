"""`store_latent` on the CPU. A unit is a token."""

from warploom.ops.rope_store_kv.cpu import rotate_head, store_head
from warploom.ops.store_latent.call import Store, leading_strides
from warploom.primitives.cpu.rows import Strides, normalize
from warploom.primitives.cpu.vector import copy
from warploom.runtime.checks import MAX_KEY_DIM
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats


def store_latent(call: Store) -> None:
    tokens, heads, rope_dim = call.q_rope.shape
    strided = (call.kv, call.q_rope, call.cos_sin, call.cache, call.scale, call.q_out, call.k_out)
    _store_latent(
        tokens, heads * rope_dim + call.kv.shape[1], *(part for x in strided for part in (x, leading_strides(x))),
        call.norm, call.eps, call.positions, call.interleaved, call.slots, heads, len(call.norm), rope_dim,
        call.cache.shape[1]
    )


@CpuKernel
def _store_latent(
    first: int, last: int, kv: Pointer, kv_strides: Strides, q: Pointer, q_strides: Strides, cos_sin: Pointer,
    cos_sin_strides: Strides, cache: Pointer, cache_strides: Strides, scale: Pointer | None, scale_strides: Strides,
    q_out: Pointer, q_out_strides: Strides, k_out: Pointer | None, k_out_strides: Strides, norm: Pointer, eps: float,
    positions: Pointer, interleaved: bool, slots: Pointer, heads: int, latent_dim: int, rope_dim: int, page_size: int
) -> None:
    row, query = stack_floats(MAX_KEY_DIM), stack_floats(MAX_KEY_DIM)
    key, pairs = row + latent_dim, rope_dim // 2
    for token in range(first, last):
        angles, source = cos_sin + positions[token] * cos_sin_strides[0], kv + token * kv_strides[0]
        normalize(source, norm, eps, row, latent_dim)
        copy(row, source, latent_dim)
        rotate_head(source + latent_dim, key, angles, pairs, pairs, interleaved, None, True, eps, rope_dim)
        for head in range(heads):
            own = q + _offset(q_strides, token, head)
            rotate_head(own, query, angles, pairs, pairs, interleaved, None, True, eps, rope_dim)
            copy(query, own, rope_dim)
            copy(query, q_out + _offset(q_out_strides, token, head), rope_dim)
            if k_out is not None:
                copy(key, k_out + _offset(k_out_strides, token, head), rope_dim)
        if slots[token] >= 0:
            page, slot = divmod(slots[token], page_size)
            target, at = cache + _offset(cache_strides, page, slot), _offset(scale_strides, page, slot)
            store_head(row, target, latent_dim + rope_dim, None, scale, at)


@cpu_function
def _offset(strides: Strides, first: int, second: int) -> int:
    return first * strides[0] + second * strides[1]
