"""HPC-Ops' attention calls. All are causal, with the last query on the last key."""

import enum

import torch
from torch import Tensor

from warploom.integrations.hpc.layouts import as_vector, key_scales, unpad_query_scales
from warploom.ops.attention import attention, paged_attention
from warploom.runtime.errors import InputError


class QuantType(enum.IntEnum):
    """How q, K and V are scaled. As in HPC-Ops, only the first two have kernels."""

    QPERTOKEN_PERHEAD_KPERTOKEN_PERHEAD_VPERHEAD = 0
    QPERTOKEN_PERHEAD_KPERTENSOR_VPERTENSOR = 1
    QPERTENSOR_KPERTENSOR_VPERTENSOR = 2
    QPERTOKEN_PERHEAD_KPERTOKEN_PERHEAD_VPERHEAD_QKHADAMARD = 3


def attention_prefill_bf16(
    q: Tensor, k: Tensor, v: Tensor, seqlens_q: Tensor, cu_seqlens_q: Tensor, max_seqlens_q: int,
    output: Tensor | None = None
) -> Tensor:
    """Self-attention over packed `[tokens, heads, head_dim]`. `seqlens_q` is ignored."""
    return attention(q, k, v, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlens_q, causal=True, out=output)


def attention_with_kvcache_prefill_bf16(
    q: Tensor, kcache: Tensor, vcache: Tensor, cu_seqlens_q: Tensor, block_ids: Tensor, seqlens_kvcache: Tensor,
    max_seqlens_q: int, output: Tensor | None = None
) -> Tensor:
    """Prefill over a paged cache. `seqlens_kvcache` counts the new tokens too."""
    return paged_attention(
        q, kcache, vcache, block_ids, seqlens_kvcache, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlens_q, out=output
    )


def attention_with_kvcache_prefill_fp8(
    q: Tensor, kcache: Tensor, vcache: Tensor, qscale: Tensor, kscale: Tensor, vscale: Tensor, cu_seqlens_q: Tensor,
    block_ids: Tensor, seqlens_kvcache: Tensor, max_seqlens_q: int, quant_type: int = 1, output: Tensor | None = None
) -> Tensor:
    """The same in FP8, with `qscale` as `[batch, q_heads, padded length]`."""
    return attention_with_kvcache_blocksparse_prefill_fp8(
        q, kcache, vcache, qscale, kscale, vscale, cu_seqlens_q, block_ids, seqlens_kvcache, max_seqlens_q, quant_type,
        None, output
    )


def attention_with_kvcache_blocksparse_prefill_fp8(
    q: Tensor, kcache: Tensor, vcache: Tensor, qscale: Tensor, kscale: Tensor, vscale: Tensor, cu_seqlens_q: Tensor,
    block_ids: Tensor, seqlens_kvcache: Tensor, max_seqlens_q: int, quant_type: int = 1,
    block_mask: Tensor | None = None, output: Tensor | None = None
) -> Tensor:
    """FP8 prefill over the tiles of 128 queries and 128 keys where `block_mask` is not 0."""
    if isinstance(block_mask, Tensor) and block_mask.dtype == torch.uint8:
        block_mask = block_mask.bool()
    return paged_attention(
        q, kcache, vcache, block_ids, seqlens_kvcache, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlens_q,
        q_scale=unpad_query_scales(qscale, cu_seqlens_q, q), k_scale=key_scales(kscale, kcache, quant_type),
        v_scale=as_vector(vscale), block_mask=block_mask, out=output
    )


def attention_decode_bf16(
    q: Tensor, kcache: Tensor, vcache: Tensor, block_ids: Tensor, num_seq_kvcache: Tensor, mtp: int = 0,
    new_kv_included: bool = False, splitk: bool = True, task_map: Tensor | None = None,
    split_flag: Tensor | None = None, output: Tensor | None = None
) -> Tensor:
    """Decode of `mtp + 1` rows a request. `splitk`, `task_map` and `split_flag` are ignored.

    The rows' keys are in the cache. `new_kv_included` says whether `num_seq_kvcache` counts them.
    """
    kv_lens = _decode_lengths(q, num_seq_kvcache, mtp, new_kv_included)
    return paged_attention(q, kcache, vcache, block_ids, kv_lens, out=output)


def attention_decode_fp8(
    q: Tensor, kcache: Tensor, vcache: Tensor, block_ids: Tensor, num_seq_kvcache: Tensor, qscale: Tensor,
    kscale: Tensor, vscale: Tensor, mtp: int = 0, new_kv_included: bool = False, quant_type: int = 1,
    splitk: bool = True, task_map: Tensor | None = None, split_flag: Tensor | None = None, output: Tensor | None = None
) -> Tensor:
    """The same in FP8, with `qscale` as `[tokens, q_heads]`."""
    kv_lens = _decode_lengths(q, num_seq_kvcache, mtp, new_kv_included)
    return paged_attention(
        q, kcache, vcache, block_ids, kv_lens, q_scale=qscale, k_scale=key_scales(kscale, kcache, quant_type),
        v_scale=as_vector(vscale), out=output
    )


def get_attention_decode_task_workspace(
    max_num_batch: int, max_seqlen: int, num_head_kv: int, min_process_len: int = 512
) -> Tensor:
    """An empty stand-in for a task map: decode needs no plan."""
    return torch.empty(0, dtype=torch.int8)


def assign_attention_decode_task(
    num_seq_kvcache: Tensor, task_map: Tensor, num_head_kv: int, mtp: int, new_kv_included: bool,
    min_process_len: int = 512
) -> Tensor:
    """Returns `task_map` as it is."""
    return task_map


def _decode_lengths(q: Tensor, lengths: Tensor, mtp: int, new_kv_included: bool) -> Tensor:
    if q.shape[0] != (tokens := lengths.shape[0] * (mtp + 1)):
        raise InputError(f"q: expected {tokens} tokens, mtp + 1 a request, got {q.shape[0]}")
    return lengths if new_kv_included else lengths + (mtp + 1)
