"""Causal prefill with 32/8 heads, packed and in pages of 64, against cuDNN and FlashAttention-3.

Head dim 192 is MLA's expanded form, with 32/32 heads and values of 128.
FlashAttention-3 takes part if it is installed: `pip install fa3-fwd`. It needs a GPU.
"""

import functools
import importlib.util

import torch

import warploom
from benchmarks import attention_inputs, timer
from benchmarks.attention_inputs import FP8
from benchmarks.report import Report

if HAS_FA3 := importlib.util.find_spec("fa3_fwd_interface") is not None:
    import fa3_fwd_interface as fa3

BF16 = torch.bfloat16
BATCHES = {
    "16 x 512": [512] * 16,
    "4 x 4096": [4096] * 4,
    "1 x 16384": [16384],
    "ragged, 37 to 5003": [731, 5003, 37, 1999, 260, 3310, 1153, 97, 2422],
}


def make(lengths, dtype, head_dim):
    is_mla = head_dim == 192
    batch = attention_inputs.make("cuda", lengths, lengths, (32, 32 if is_mla else 8), dtype, dtype, head_dim)
    if is_mla:
        batch["v_cache"] = batch["v_cache"][..., :128].contiguous()
    for letter in "kv":
        requests = enumerate(lengths)
        parts = [attention_inputs.unpaged(batch, f"{letter}_cache", *r) for r in requests]
        batch[letter] = torch.cat([part.view(torch.uint8) for part in parts]).view(dtype)
    return batch


def paged(k, v, **batch):
    return warploom.paged_attention(**batch)


def packed(k_cache, v_cache, page_table, kv_lens, **batch):
    return warploom.attention(**batch, causal=True)


def fa3_varlen(q, k, v, cu_seqlens_q, max_seqlen_q, **_):
    offsets, longest = (cu_seqlens_q,) * 2, (max_seqlen_q,) * 2
    return fa3.flash_attn_varlen_func(q, k, v, *offsets, *longest, causal=True)


def fa3_dense(q, k, v, max_seqlen_q, **_):
    dense = (x.unflatten(0, (-1, max_seqlen_q)) for x in (q, k, v))
    return fa3.flash_attn_func(*dense, causal=True)


def cudnn(q, k, v, max_seqlen_q, **_):
    return attention_inputs.cudnn(*(x.unflatten(0, (-1, max_seqlen_q)) for x in (q, k, v)))


def race(report, name, dtype, head_dim=128):
    lengths = BATCHES[name]
    contenders = {"packed": packed, "paged": paged} if head_dim in (128, 192) else {"paged": paged}
    is_even = len(set(lengths)) == 1
    if HAS_FA3:
        contenders |= {"FA3 varlen": fa3_varlen} | ({"FA3 dense": fa3_dense} if is_even else {})
    if is_even and dtype == BF16:
        contenders["cuDNN"] = cudnn
    inputs = timer.cold_inputs(functools.partial(make, lengths, dtype, head_dim))
    for contender, function in contenders.items():
        tolerance = 0.1 if dtype == FP8 and "FA3" in contender else 0.02  # Its weights are FP8.
        out = function(**inputs[0])
        attention_inputs.check_rows(contender, out, inputs[0], lengths, lengths, tolerance)
    case = f"{'fp8' if dtype == FP8 else 'bf16'}, dim {head_dim}, {name}"
    report.add(case, timer.microseconds(contenders, inputs, "cuda"))


def main():
    report = Report("prefill", __doc__)
    for dtype in (BF16, FP8):
        for name in BATCHES:
            race(report, name, dtype)
    for head_dim in (64, 192, 256):
        race(report, "4 x 4096", BF16, head_dim)


if __name__ == "__main__":
    main()
