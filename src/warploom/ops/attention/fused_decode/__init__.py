"""`rope_store_kv` and `paged_attention` as one, for a decoder's step at batch 1."""

from torch import Tensor

from warploom.ops.attention.call import NO_WINDOW
from warploom.ops.attention.checks import check_layout
from warploom.ops.attention.fused_decode import reference
from warploom.runtime.checks import FLOATS, INDICES, check_head_dim, check_range, check_tensor
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator


def _check_values(
    heads: Tensor, cos_sin: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, kv_lens: Tensor, *_: object
) -> None:
    check_range("kv_lens", kv_lens, 0, cos_sin.shape[0])
    check_layout(heads, k_cache, None, None, page_table, kv_lens)


_operator = Operator(
    reference.fused_decode, writes=("k_cache", "v_cache", "out"), check_values=_check_values, is_listed=False
)


def fused_decode(
    heads: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """Rotates and stores a request's last token, and gives its `[1, q_heads, head_dim]`.

    All but `heads` are read while earlier kernels may still run, so whatever wrote them must have finished. A length of
    0 stores nothing, and gives 0.

    Args:
        heads: `[1, q_heads + 2 * kv_heads, head_dim]`: q, k and v. The caches have its dtype.
        kv_lens: `[1]`. The token's position is one less.

    The other arguments are those of the two operators.
    """
    check_tensor("heads", heads, (1, "heads", "head_dim"), FLOATS)
    (_, count, head_dim), dtype, device = heads.shape, heads.dtype, heads.device
    check_head_dim("heads", heads)
    check_tensor("k_cache", k_cache, ("pages", "page_size", "kv_heads", head_dim), dtype, device)
    check_tensor("v_cache", v_cache, k_cache.shape, dtype, device)
    q_heads = count - 2 * k_cache.shape[2]
    if q_heads <= 0 or q_heads % k_cache.shape[2] or head_dim % 2:
        raise InputError(f"heads: expected q, k and v of the cache, got shape {list(heads.shape)}")
    check_tensor("cos_sin", cos_sin, ("positions", head_dim), FLOATS, device)
    check_tensor("page_table", page_table, (1, "max_pages"), INDICES, device)
    check_tensor("kv_lens", kv_lens, (1,), INDICES, device)
    for name, norm in (("q_norm", q_norm), ("k_norm", k_norm)):
        if norm is not None:
            check_tensor(name, norm, (head_dim,), FLOATS, device)
    out = heads.new_empty((1, q_heads, head_dim))
    _operator(
        heads, cos_sin, k_cache, v_cache, page_table, kv_lens, q_norm, k_norm, eps,
        head_dim**-0.5 if scale is None else scale, min(window or NO_WINDOW, NO_WINDOW), out
    )
    return out
