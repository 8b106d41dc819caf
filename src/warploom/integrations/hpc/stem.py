"""HPC-Ops' Stem, which chooses a block mask, in PyTorch. Like theirs, it waits for the device.

`pick_blocks` does the same job in kernels, by another rule.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.integrations.hpc.layouts import key_scales, unpad_query_scales
from warploom.runtime.checks import FP8, INDICES, check_range, check_tensor
from warploom.runtime.errors import InputError

_BLOCK, _STRIDE = 128, 16
_MEDIUM, _LARGE = 56, 160  # Prompts, in blocks. A smaller one keeps every block.


def stem_paged_kv(
    q_fp8: Tensor, kcache: Tensor, vcache: Tensor, qscale: Tensor, kscale: Tensor, vscale: Tensor, kv_indices: Tensor,
    cu_seqlens_q: Tensor, kv_seq_lens: Tensor, num_prompt_tokens: Tensor, lambda_mag: float = 0.3, alpha: float = 1.0,
    stem_block_size: int = _BLOCK, stem_stride: int = _STRIDE, causal: bool = True, initial_blocks: int = 4,
    window_size: int = 4, k_block_num_rate_medium: float = 0.2, k_block_num_bias_medium: int = 30,
    k_block_num_rate_large: float = 0.1, k_block_num_bias_large: int = 30, quant_type: int = 1
) -> Tensor:
    """The uint8 `block_mask` of the block-sparse prefill: the four stages below, in turn."""
    sizes, lengths = (stem_block_size, stem_stride), (cu_seqlens_q.diff(), kv_seq_lens)
    qflat = stem_oam_prep_varlen_q(q_fp8, qscale, lengths[0], cu_seqlens_q, *sizes)
    kflat, vbias = stem_oam_prep_paged_kv(
        kcache, vcache, kscale, vscale, kv_indices, kv_seq_lens, lambda_mag, *sizes, quant_type
    )
    return stem_tpd(
        stem_oam_gemm(qflat, kflat, vbias, *lengths, *sizes, causal), *lengths, num_prompt_tokens, stem_block_size,
        alpha, initial_blocks, window_size, k_block_num_rate_medium, k_block_num_bias_medium, k_block_num_rate_large,
        k_block_num_bias_large
    )


def stem_oam_prep_varlen_q(
    q_fp8: Tensor, qscale: Tensor, q_seq_lens: Tensor, cu_seqlens_q: Tensor, stem_block_size: int = _BLOCK,
    stem_stride: int = _STRIDE
) -> Tensor:
    """`[batch, q_heads, blocks, 16 * head_dim]`: a block's 16 sums of every 16th query."""
    _check_sizes(stem_block_size, stem_stride)
    scale = unpad_query_scales(qscale, cu_seqlens_q, q_fp8)
    check_tensor("q_seq_lens", q_seq_lens, qscale.shape[:1], INDICES, q_fp8.device)
    lengths = q_seq_lens.tolist()
    qflat = _zero_sums(q_fp8, lengths)
    for sums, start, length in zip(qflat, cu_seqlens_q[:-1].tolist(), lengths, strict=True):
        rows = slice(start, start + length)
        queries = _in_groups(q_fp8[rows].float() * scale[rows, :, None])
        sums[:, :queries.shape[1]] = queries.sum(2).flatten(2)
    return qflat


def stem_oam_prep_paged_kv(
    kcache: Tensor, vcache: Tensor, kscale: Tensor, vscale: Tensor, kv_indices: Tensor, kv_seq_lens: Tensor,
    lambda_mag: float = 0.3, stem_block_size: int = _BLOCK, stem_stride: int = _STRIDE, quant_type: int = 1
) -> tuple[Tensor, Tensor]:
    """The same sums of keys, last first, and `[batch, kv_heads, blocks]`: a bias for large v."""
    _check_sizes(stem_block_size, stem_stride)
    check_tensor("kcache", kcache, ("pages", "page_size", "kv_heads", "head_dim"), FP8)
    check_tensor("vcache", vcache, (*kcache.shape[:3], "value_dim"), FP8, kcache.device)
    check_tensor("kv_indices", kv_indices, ("batch", "max_pages"), INDICES, kcache.device)
    check_tensor("kv_seq_lens", kv_seq_lens, kv_indices.shape[:1], INDICES, kcache.device)
    page_size, lengths = kcache.shape[1], kv_seq_lens.tolist()
    check_range("kv_seq_lens", kv_seq_lens, 0, kv_indices.shape[1] * page_size)
    kscale = key_scales(kscale, kcache, quant_type).expand(kcache.shape[:3])
    kflat = _zero_sums(kcache, lengths)
    vbias = kflat.new_zeros(kflat.shape[:3], dtype=torch.float32)
    for sums, bias, pages, length in zip(kflat, vbias, kv_indices, lengths, strict=True):
        if length == 0:
            continue
        tokens = torch.arange(length, device=kcache.device)
        slots = pages[tokens // page_size], tokens % page_size
        keys = _in_groups(kcache[slots].float() * kscale[slots][..., None])
        sums[:, :keys.shape[1]] = keys.sum(2).flip(2).flatten(2)
        norms = _in_groups(vcache[slots].float() * vscale.view(-1, 1)).norm(dim=4)
        sizes = (norms.amax(3) + 1e-6).log()
        deviation, mean = torch.std_mean(sizes, dim=(1, 2), keepdim=True)
        bias[:, :keys.shape[1]] = lambda_mag * ((sizes - mean) / (deviation + 1e-6)).relu().mean(2)
    return kflat, vbias


def stem_oam_gemm(
    qflat: Tensor, kflat: Tensor, vbias: Tensor, q_seq_lens: Tensor, kv_seq_lens: Tensor, stem_block_size: int = _BLOCK,
    stem_stride: int = _STRIDE, causal: bool = True
) -> Tensor:
    """bfloat16 scores `[batch, q_heads, query blocks, key blocks]`; -inf where out of sight."""
    _check_sizes(stem_block_size, stem_stride)
    queries = qflat.float().unflatten(1, (kflat.shape[1], -1))
    products = torch.einsum("bhgqd,bhkd->bhgqk", queries, kflat.float())
    scores = (products / (_BLOCK // _STRIDE)**2 + vbias[:, :, None, None]).flatten(1, 2)
    exists, column, diagonal = _places(scores, q_seq_lens, kv_seq_lens)
    return scores.where(exists & (column <= diagonal) if causal else exists, -torch.inf).bfloat16()


def stem_tpd(
    block_logits: Tensor, q_seq_lens: Tensor, kv_seq_lens: Tensor, num_prompt_tokens: Tensor, block_size: int = _BLOCK,
    alpha: float = 1.0, initial_blocks: int = 4, window_size: int = 4, k_block_num_rate_medium: float = 0.2,
    k_block_num_bias_medium: int = 30, k_block_num_rate_large: float = 0.1, k_block_num_bias_large: int = 30
) -> Tensor:
    """Keeps a row's best blocks, ties included, the initial ones, and a window up to its own."""
    _check_sizes(block_size, _STRIDE)
    exists, column, diagonal = _places(block_logits, q_seq_lens, kv_seq_lens)
    prompt = _blocks(_per_request("num_prompt_tokens", num_prompt_tokens, block_logits))
    medium = (prompt * k_block_num_rate_medium).long() + k_block_num_bias_medium
    large = (prompt * k_block_num_rate_large).long() + k_block_num_bias_large
    full = prompt.where(prompt < _MEDIUM, medium.where(prompt < _LARGE, large))
    # From the row whose diagonal is `full` to the prompt's last, it falls to `alpha * full`.
    progress = ((diagonal - full) / (prompt - full - 1)).where(prompt - full > 1, 0.0).clamp(min=0)
    budget = (full + progress * (full * alpha - full)).long().minimum(full)

    is_scored = exists & block_logits.isfinite()
    ranked = pad(block_logits.where(is_scored, -torch.inf), (0, 1), value=-torch.inf)
    last = (budget - 1).clamp(0, column.shape[0]).expand(*ranked.shape[:3], 1)
    is_best = is_scored & (block_logits >= ranked.sort(descending=True).values.gather(3, last))
    in_window = (column <= diagonal) & (column > diagonal - max(window_size, 1))
    return (exists & (is_best | in_window | (column < initial_blocks))).to(torch.uint8)


def _check_sizes(block: int, stride: int) -> None:
    if (block, stride) != (_BLOCK, _STRIDE):
        raise InputError(f"stem_block_size and stem_stride: expected 128 and 16, got {block} and {stride}")


def _blocks(tokens: Tensor) -> Tensor:
    return (tokens + (_BLOCK - 1)) // _BLOCK


def _zero_sums(x: Tensor, lengths: list[int]) -> Tensor:
    (heads, dim), blocks = x.shape[-2:], -(-max(lengths, default=0) // _BLOCK)
    return x.new_zeros((len(lengths), heads, blocks, _STRIDE * dim), dtype=torch.bfloat16)


def _in_groups(x: Tensor) -> Tensor:
    """`[tokens, heads, dim]` to `[heads, blocks, 8, 16, dim]`, padded with zeros."""
    x = pad(x.transpose(0, 1), (0, 0, 0, -x.shape[0] % _BLOCK))
    return x.unflatten(1, (x.shape[1] // _BLOCK, _BLOCK // _STRIDE, _STRIDE))


def _per_request(name: str, lengths: Tensor, scores: Tensor) -> Tensor:
    check_tensor(name, lengths, scores.shape[:1], INDICES, scores.device)
    return lengths.long()[:, None, None, None]


def _places(scores: Tensor, q_lens: Tensor, kv_lens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether a tile lies within its request, its column, and the last column that its row sees."""
    q_lens = _per_request("q_seq_lens", q_lens, scores)
    kv_lens = _per_request("kv_seq_lens", kv_lens, scores)
    row = torch.arange(scores.shape[2], device=scores.device)[:, None]
    column = torch.arange(scores.shape[3], device=scores.device)
    exists = (row < _blocks(q_lens)) & (column < _blocks(kv_lens))
    return exists, column, row + _blocks(kv_lens - q_lens)
