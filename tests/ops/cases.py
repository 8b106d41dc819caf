"""The one set of cases that every backend runs. Each maker returns a call's keyword arguments.

Inputs are views with odd strides where the contract allows it, and outputs and unused cache slots
start as NaN.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

import warploom


def embed(t, tokens, width):
    ids = t.tensor(torch.randint(50, (tokens,)))
    return {"ids": ids, "table": t.randn(50, width + 3)[:, :width]}


def linear(t, rows, columns, depth, bias=False, pad=0, float32=False):
    wide = torch.float32 if float32 else None
    leading = rows if isinstance(rows, tuple) else (rows,)
    return {
        "x": t.randn(*leading, depth + pad)[..., pad:],
        "weight": t.randn(columns, depth + pad)[:, :depth],
        "bias": t.randn(columns, dtype=wide) if bias else None,
        "out": t.nan(*leading, columns + pad, dtype=wide)[..., pad:],
    }


def rms_norm(t, rows, width, residual=False, pad=0, float32=False):
    kwargs = {
        "x": t.randn(rows, width + pad)[:, pad:],
        "weight": t.randn(width, dtype=torch.float32 if float32 else None),
        "eps": 1e-2,
    }
    return kwargs | ({"residual": t.randn(rows, width + pad)[:, :width]} if residual else {})


def silu_mul(t, rows, width, spread=1):
    return {"gate_up": (t.randn(rows, 2 * width + 1) * spread)[:, 1:]}


def rope_store_kv(t, slots, heads, head_dim, value_dim=None, page_size=4, norm_first=None):
    (q_heads, kv_heads), tokens = heads, len(slots)
    fused = t.randn(tokens, q_heads + 2 * kv_heads, head_dim)
    q, k, v = fused.split([q_heads, kv_heads, kv_heads], dim=1)
    k_cache, v_cache = t.nan(5, 2, kv_heads, page_size, head_dim).transpose(2, 3).unbind(1)
    if value_dim is not None:
        v, v_cache = t.randn(tokens, kv_heads, value_dim), t.nan(5, page_size, kv_heads, value_dim)
    angles = torch.rand(30, head_dim // 2) * 7
    kwargs = {
        "q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": t.tensor(slots),
        "cos_sin": t.tensor(torch.cat([angles.cos(), angles.sin()], 1), torch.float32),
        "positions": t.tensor(torch.randint(30, (tokens,)), torch.int64),
    }  # fmt: skip
    if norm_first is None:
        return kwargs
    norms = {"q_norm": t.randn(head_dim), "k_norm": t.randn(head_dim, dtype=torch.float32)}
    return kwargs | norms | {"norm_first": norm_first, "eps": 1e-2}


def offsets(t, lengths):
    return t.tensor([0, *itertools.accumulate(lengths)])


def dense(t, batch, q_len, kv_len, heads=(4, 2), head_dim=64, value_dim=None, **options):
    return {
        "q": t.randn(batch, heads[0], q_len, head_dim).transpose(1, 2),
        "k": t.randn(batch, kv_len + 1, heads[1], head_dim)[:, 1:],
        "v": t.randn(batch, kv_len, heads[1], value_dim or head_dim),
        "out": t.nan(batch, heads[0], q_len, value_dim or head_dim).transpose(1, 2),
        "return_lse": True,
        **options,
    }


def packed(t, q_lens, kv_lens=None, heads=(4, 2), head_dim=64, **options):
    q, k, v = t.randn(sum(q_lens), heads[0] + 2 * heads[1], head_dim).split([*heads, heads[1]], 1)
    if kv_lens is not None:
        k, v = t.randn(2, sum(kv_lens), heads[1], head_dim)
        options["cu_seqlens_k"] = offsets(t, kv_lens)
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets(t, q_lens), **options}


def paged(t, q_lens, kv_lens, heads=(4, 2), head_dim=64, page_size=16, **options):
    """`q_lens` is one count for all requests, or a list that becomes offsets."""
    used = [-(-length // page_size) for length in kv_lens]
    order = torch.randperm(sum(used) + 2)
    cache = torch.full((len(order), 2, heads[1], page_size, head_dim), torch.nan).transpose(2, 3)
    table = torch.full((len(kv_lens), max(used, default=0) + 1), 10**9)  # Far out of range.
    for row, pages, length in zip(table, order[2:].split(used), kv_lens, strict=True):
        row[: len(pages)], key = pages, torch.arange(length)
        cache[row[key // page_size], :, key % page_size] = torch.randn(
            length, 2, heads[1], head_dim
        )
    k_cache, v_cache = cache.to(t.device, t.dtype).unbind(1)
    if isinstance(q_lens, list):
        options["cu_seqlens_q"] = offsets(t, q_lens)
    tokens = sum(q_lens) if isinstance(q_lens, list) else q_lens * len(kv_lens)
    return {
        "q": t.randn(tokens, heads[0] + 1, head_dim)[:, 1:], "k_cache": k_cache, "v_cache": v_cache,
        "page_table": t.tensor(table), "kv_lens": t.tensor(kv_lens), "return_lse": True, **options,
    }  # fmt: skip


class Case(NamedTuple):
    name: str
    operator: Callable
    make: Callable

    def __str__(self):
        return self.name


def _cases(operator, make, **variants):
    return [
        Case(f"{operator.__name__}-{name}", operator, functools.partial(_call, make, arguments))
        for name, arguments in variants.items()
    ]


def _call(make, arguments, target):
    *args, last = arguments
    return make(target, *args, **last) if isinstance(last, dict) else make(target, *arguments)


CAUSAL = {"causal": True}

CASES = [
    *_cases(warploom.embed, embed, none=(0, 8), narrow=(5, 7), wide=(3, 1100)),
    *_cases(
        warploom.linear,
        linear,
        no_rows=(0, 8, 16),
        no_columns=(3, 0, 16),
        no_depth=(7, 5, 0, {"bias": True}),
        scalar=(1, 1, 1),
        vector=(1, 96, 576),
        vector_ragged=(1, 37, 2100, {"bias": True, "pad": 3}),
        vector_float32=(1, 5, 64, {"bias": True, "float32": True}),
        batched=((2, 3), 40, 72),
        # Either side of every row count at which a backend changes its schedule or its block.
        **{
            f"rows_{rows}": (rows, 67, 200, {"bias": True, "pad": 1})
            for rows in (2, 4, 5, 32, 33, 256, 257, 289)
        },
        aligned=(300, 256, 448),
        many_bands=(1160, 130, 24),
    ),
    *_cases(
        warploom.rms_norm,
        rms_norm,
        none=(0, 64),
        scalar=(1, 1),
        plain=(5, 576),
        residual=(7, 1536, {"residual": True}),
        ragged=(3, 333, {"residual": True, "pad": 1, "float32": True}),
        wide=(2, 17000),
        wide_residual=(2, 8193, {"residual": True}),
    ),
    *_cases(
        warploom.silu_mul,
        silu_mul,
        none=(0, 8),
        scalar=(1, 1),
        ragged=(5, 1025),
        extreme=(3, 256, 50),
    ),
    *_cases(
        warploom.rope_store_kv,
        rope_store_kv,
        none=([], (2, 1), 64),
        plain=([7, 0, 19, 4], (9, 3), 64),
        skipped_slot=([3, -1, 7], (4, 4), 128),
        norm_first=([2, 9], (12, 2), 80, {"norm_first": True}),
        norm_last=([2, 9], (2, 1), 256, {"norm_first": False}),
        odd_sizes=([4, 1], (1, 1), 2, {"value_dim": 33, "page_size": 1}),
    ),
    *_cases(
        warploom.attention,
        dense,
        no_batch=(0, 3, 3),
        no_keys=(2, 3, 0),
        full=(2, 70, 130),
        causal=(1, 200, 200, CAUSAL),
        causal_end_aligned=(2, 65, 129, CAUSAL),
        queries_over_one_key=(1, 34, 1, CAUSAL),
        window=(1, 150, 190, CAUSAL | {"window": 70}),
        window_of_one=(1, 20, 20, CAUSAL | {"window": 1}),
        decode_split=(1, 1, 700, CAUSAL),
        odd_dims=(1, 40, 50, {"heads": (3, 1), "head_dim": 5, "value_dim": 37, "scale": 0.9}),
        dim_256=(1, 70, 70, CAUSAL | {"heads": (1, 1), "head_dim": 256}),
        dim_192_128=(1, 9, 80, {"heads": (2, 2), "head_dim": 192, "value_dim": 128}),
    ),
    *_cases(
        warploom.attention,
        packed,
        ragged=([1, 0, 130, 63, 17], CAUSAL),
        ragged_wrong_hint=([1, 0, 130, 63, 17], CAUSAL | {"max_seqlen_q": 1}),
        ragged_cross=([5, 70, 3], [90, 2, 0], {"return_lse": True}),
    ),
    *_cases(
        warploom.paged_attention,
        paged,
        decode=(1, [13, 32, 48, 96]),
        decode_empty_request=(1, [5, 9, 17, 0]),
        decode_split=(1, [1000, 3], {"heads": (8, 1), "head_dim": 128, "page_size": 64}),
        decode_ratio_7=(1, [77], {"heads": (14, 2), "head_dim": 96, "page_size": 1}),
        decode_ratio_40=(1, [77, 5], {"heads": (40, 1), "head_dim": 32, "page_size": 7}),
        decode_window=(1, [500, 40], {"window": 100}),
        drafts=(4, [4, 130]),
        drafts_ragged=(list(range(1, 9)), [1, 70, 3, 64, 65, 6, 200, 16]),
        chunk=(100, [260], {"heads": (9, 3), "page_size": 64}),
        chunk_window=(100, [260], {"window": 33}),
        mixed=([1, 90, 1, 0], [50, 200, 1, 9]),
        not_causal=(3, [2, 100], {"causal": False}),
    ),
]

BY_NAME = {case.name: case for case in CASES}
