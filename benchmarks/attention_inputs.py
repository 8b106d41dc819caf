"""Batches for the attention benchmarks, cuDNN's call, and a check of a few rows of a result."""

import itertools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.report import check
from warploom.ops.attention.call import MASK_BLOCK
from warploom.quant import kv

FP8 = torch.float8_e4m3fn


def offsets(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def make(device, q_lens, kv_lens, heads, q_dtype, kv_dtype, head_dim=128, page_size=64):
    """`paged_attention`'s arguments, with shuffled pages and, for FP8, scales of 1."""
    used = [-(-length // page_size) for length in kv_lens]
    pages = torch.randperm(sum(used), dtype=torch.int32).split(used)

    def randn(*shape, dtype):
        x = torch.randn(*shape, head_dim, device=device, dtype=torch.bfloat16)
        return x if dtype == kv.INT4 else x.to(dtype)

    batch = {
        "q": randn(sum(q_lens), heads[0], dtype=q_dtype),
        "k_cache": randn(sum(used), page_size, heads[1], dtype=kv_dtype),
        "v_cache": randn(sum(used), page_size, heads[1], dtype=kv_dtype),
        "page_table": torch.nn.utils.rnn.pad_sequence(pages, batch_first=True).to(device),
        "kv_lens": torch.tensor(kv_lens, dtype=torch.int32, device=device),
    }
    if max(q_lens) > 8 or len(set(q_lens)) > 1:
        batch |= {"cu_seqlens_q": offsets(q_lens, device), "max_seqlen_q": max(q_lens)}
    if kv_dtype == FP8:
        batch["k_scale"], batch["v_scale"] = (torch.ones(1, device=device) for _ in "kv")
    for letter in "kv" if kv_dtype == kv.INT4 else "":
        parts = [kv.quantize(some.float()) for some in batch[f"{letter}_cache"].split(512)]
        batch[f"{letter}_cache"], batch[f"{letter}_scale"] = map(torch.cat, zip(*parts, strict=True))
    if q_dtype == FP8:
        batch["q_scale"] = torch.ones(batch["q"].shape[:2], device=device)
    return batch


def unpaged(batch, name, request, length):
    """One request's keys or values."""
    cache = batch[name]
    pages = batch["page_table"][request, :-(-length // cache.shape[1])]
    if kv.is_int4(cache):
        return kv.dequantize(cache[pages], batch[name.replace("cache", "scale")][pages]).flatten(0, 1)[:length]
    return cache.view(torch.uint8)[pages].view(cache.dtype).flatten(0, 1)[:length]


def cudnn(q, k, v):
    """Causal attention over `[batch, length, heads, dim]`."""
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


def check_rows(what, out, batch, q_lens, kv_lens, tolerance=0.02):
    """Checks the first, middle and last query of the first, middle and last request in float32."""
    out = out.reshape(*batch["q"].shape[:2], -1)
    for request in {0, len(q_lens) // 2, len(q_lens) - 1}:
        q_len, kv_len = q_lens[request], kv_lens[request]
        k, v = (unpaged(batch, name, request, kv_len).float() for name in ("k_cache", "v_cache"))
        for row in {0, q_len // 2, q_len - 1}:
            token, end = sum(q_lens[:request]) + row, kv_len - q_len + row + 1
            seen = slice(end)
            q = batch["q"][token].float().unflatten(0, (k.shape[1], -1))
            scores = torch.einsum("hgd,khd->hgk", q, k[seen]) / q.shape[-1]**0.5
            if (mask := batch.get("block_mask")) is not None:
                kept = mask[request, :, row // MASK_BLOCK].repeat_interleave(MASK_BLOCK, 1)
                scores.masked_fill_(~kept[:, seen].reshape(scores.shape), -torch.inf)
            expected = torch.einsum("hgk,khd->hgd", scores.softmax(-1), v[seen])
            check(what, out[token], expected.flatten(0, 1), tolerance)
