"""The one set of cases that every backend runs. Each maker returns a call's keyword arguments.

Inputs are views with odd strides where the contract allows it, and outputs and unused cache slots
start as NaN.
"""

import torch

import warploom
from tests.ops import attention_cases
from tests.ops.attention_cases import dense, offsets, packed, paged  # noqa: F401
from tests.ops.harness import cases_of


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


def silu_mul(t, rows, width, spread=1, activation="silu"):
    return {"gate_up": (t.randn(rows, 2 * width + 1) * spread)[:, 1:], "activation": activation}


def merge_attention(t, leading, heads, head_dim, spread=3, level=0):
    return {
        "out_a": t.randn(*leading, heads + 1, head_dim)[..., 1:, :],
        "lse_a": (t.randn(*leading, heads + 1, dtype=torch.float32) * spread + level)[..., 1:],
        "out_b": t.randn(*leading, heads, head_dim),
        "lse_b": t.randn(*leading, heads, dtype=torch.float32) * spread + level,
    }


def rope_store_kv(
    t, slots, heads, head_dim, value_dim=None, page_size=4, norm_first=None, rotary_dim=None, interleaved=False,
    **options
):
    (q_heads, kv_heads), tokens = heads, len(slots)
    fused = t.randn(tokens, q_heads + 2 * kv_heads, head_dim)
    q, k, v = fused.split([q_heads, kv_heads, kv_heads], dim=1)
    k_cache, v_cache = t.nan(5, 2, kv_heads, page_size, head_dim).transpose(2, 3).unbind(1)
    if value_dim is not None:
        v, v_cache = t.randn(tokens, kv_heads, value_dim), t.nan(5, page_size, kv_heads, value_dim)
    angles = torch.rand(30, (head_dim if rotary_dim is None else rotary_dim) // 2) * 7
    kwargs = {
        "q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": t.tensor(slots),
        "cos_sin": t.tensor(torch.cat([angles.cos(), angles.sin()], 1), torch.float32),
        "positions": t.tensor(torch.randint(30, (tokens,)), torch.int64), "interleaved": interleaved, **options
    }
    if norm_first is None:
        return kwargs
    norms = {"q_norm": t.randn(head_dim), "k_norm": t.randn(head_dim, dtype=torch.float32)}
    return kwargs | norms | {"norm_first": norm_first, "eps": 1e-2}


CASES = [
    *cases_of(warploom.embed, embed, none=(0, 8), narrow=(5, 7), wide=(3, 1100)),
    *cases_of(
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
        **{f"rows_{rows}": (rows, 67, 200, {"bias": True, "pad": 1})
           for rows in (2, 4, 5, 32, 33, 256, 257, 289)},
        aligned=(300, 256, 448),
        many_bands=(1160, 130, 24)
    ),
    *cases_of(
        warploom.rms_norm, rms_norm, none=(0, 64), scalar=(1, 1), plain=(5, 576),
        residual=(7, 1536, {"residual": True}), ragged=(3, 333, {"residual": True, "pad": 1, "float32": True}),
        wide=(2, 17000), wide_residual=(2, 8193, {"residual": True})
    ),
    *cases_of(
        warploom.silu_mul, silu_mul, none=(0, 8), scalar=(1, 1), ragged=(5, 1025), extreme=(3, 256, 50), **
        {name: (3, 130, 6, name)
         for name in ("gelu_tanh", "swiglu_oai", "sigmoid")}
    ),
    *cases_of(
        warploom.rope_store_kv, rope_store_kv, none=([], (2, 1), 64), plain=([7, 0, 19, 4], (9, 3), 64),
        skipped_slot=([3, -1, 7], (4, 4), 128), norm_first=([2, 9], (12, 2), 80, {"norm_first": True}),
        norm_last=([2, 9], (2, 1), 256, {"norm_first": False}),
        partial=([2, 9],
                 (3, 1), 80, {"rotary_dim": 24, "norm_first": True}), no_rope=([2, 9], (2, 1), 64, {"rotary_dim": 0}),
        interleaved=([2, 9], (3, 1), 80, {"rotary_dim": 24, "interleaved": True, "norm_first": False}),
        gemma_4=([2, 9], (3, 1), 512, {"rotary_dim": 128, "norm_first": True, "proportional": True, "v_norm": True}),
        only_q=([2, 9],
                (3, 0), 64, {"norm_first": True}), odd_sizes=([4, 1], (1, 1), 2, {"value_dim": 33, "page_size": 1})
    ),
    *cases_of(
        warploom.merge_attention, merge_attention, none=((0,), 3, 128), packed=((7,), 3, 128),
        far_apart=((7,), 3, 128, {"spread": 200}), far_from_zero=((7,), 3, 128, {"level": -3000}),
        dense_odd_dim=((2, 3), 1, 37)
    ),
    *attention_cases.CASES,
]

BY_NAME = {case.name: case for case in CASES}
