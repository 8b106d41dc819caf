"""The attention cases that every backend runs. Each maker returns a call's keyword arguments.

Inputs are views with odd strides where the contract allows it, and outputs and unused cache slots
start as NaN.
"""

import itertools

import torch

import warploom
from tests.ops.harness import cases_of
from warploom.runtime.checks import FP8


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
        row[:len(pages)], key = pages, torch.arange(length)
        cache[row[key // page_size], :, key % page_size] = torch.randn(length, 2, heads[1], head_dim)
    k_cache, v_cache = cache.to(t.device, t.dtype).unbind(1)
    if isinstance(q_lens, list):
        options["cu_seqlens_q"] = offsets(t, q_lens)
    tokens = sum(q_lens) if isinstance(q_lens, list) else q_lens * len(kv_lens)
    return {
        "q": t.randn(tokens, heads[0] + 1, head_dim)[:, 1:], "k_cache": k_cache, "v_cache": v_cache,
        "page_table": t.tensor(table), "kv_lens": t.tensor(kv_lens), "return_lse": True, **options
    }


def latent(t, q_lens, kv_lens, heads, form=None, **options):
    """MLA's absorbed form. `form` is that of an FP8 cache's scale."""
    kwargs = paged(t, q_lens, kv_lens, (heads, 1), 576, **options)
    if form is not None:
        kwargs["k_cache"], scale = quantize(t, kwargs["k_cache"], form)
        kwargs |= {"k_scale": scale, "v_scale": scale}
    return kwargs | {"v_cache": kwargs["k_cache"][..., :512]}


def expanded(t, make, *args, **options):
    """MLA's expanded form, in the layout of another maker."""
    kwargs = make(t, *args, head_dim=192, **options)
    return kwargs | {name: kwargs[name][..., :128] for name in kwargs.keys() & {"v", "v_cache", "out"}}


def quantize(t, x, form):
    """x in FP8 with the same strides, and a random scale of that form. NaN rows get NaN scales."""
    if form == "unscaled":
        scale = None
    elif form == "number":
        scale = 3 / 128
    else:
        shape = {"0-d": (), "one": (1,), "head": x.shape[-2:-1], "token": x.shape[:-1]}[form]
        # The axes are reversed in memory, and none of them is dense.
        scale = t.nan(*reversed(shape), 2, dtype=torch.float32)[..., 1]
        scale = scale.permute(tuple(reversed(range(len(shape))))).uniform_(-6, -2).exp2_()
        if form == "token":
            scale.masked_fill_(x[..., 0].isnan(), torch.nan)
    divisor = scale[..., None] if isinstance(scale, torch.Tensor) else scale or 1
    stored = torch.empty_strided(x.shape, x.stride(), dtype=FP8, device=x.device)
    return stored.copy_(x.float() / divisor), scale


def with_options(make):
    """A maker with more keywords, at a head dim of 128.

    `q`, `k` and `v` each take a form of scale, and make that tensor FP8. `sinks` takes a dtype.
    `half` puts float16 in the place of the target's dtype.
    """
    def make_with_options(t, *args, q=None, k=None, v=None, sinks=None, half=False, **options):
        t = t._replace(dtype=torch.float16) if half else t
        kwargs = make(t, *args, **{"head_dim": 128, "return_lse": True} | options)
        for letter, form in zip("qkv", (q, k, v), strict=True):
            if form is not None:
                name = letter if letter in kwargs else f"{letter}_cache"
                kwargs[name], kwargs[f"{letter}_scale"] = quantize(t, kwargs[name], form)
        if sinks is not None:
            # No sink, a slight one, one to rival the keys, and one that outweighs them.
            logits = [-torch.inf, -1.5, 4.0, 7.0] * kwargs["q"].shape[-2]
            kwargs["sinks"] = t.tensor(logits[:kwargs["q"].shape[-2]], sinks)
        return kwargs

    return make_with_options


dense_with, packed_with, paged_with = map(with_options, (dense, packed, paged))

CAUSAL = {"causal": True}
DRAFTS = (list(range(1, 9)), [1, 70, 3, 64, 65, 6, 200, 16])
MIXED = ([1, 90, 1, 0], [50, 200, 1, 9])

GEMMA_4 = {"heads": (8, 1), "head_dim": 512, "page_size": 64}
CASES = [
    *cases_of(
        warploom.attention, dense, no_batch=(0, 3, 3), no_keys=(2, 3, 0), full=(2, 70, 130),
        causal=(1, 200, 200, CAUSAL), causal_end_aligned=(2, 65, 129, CAUSAL), queries_over_one_key=(1, 34, 1, CAUSAL),
        window=(1, 150, 190, CAUSAL | {"window": 70}), window_of_one=(1, 20, 20, CAUSAL | {"window": 1}),
        decode_split=(1, 1, 700, CAUSAL),
        odd_dims=(1, 40, 50, {"heads": (3, 1), "head_dim": 5, "value_dim": 37, "scale": 0.9}),
        dim_256=(1, 70, 70, CAUSAL | {"heads": (1, 1), "head_dim": 256}),
        dim_576_512=(1, 3, 20, {"heads": (2, 2), "head_dim": 576, "value_dim": 512}),
        dim_192_128=(1, 9, 80, {"heads": (2, 2), "head_dim": 192, "value_dim": 128})
    ),
    *cases_of(
        warploom.attention, packed, ragged=([1, 0, 130, 63, 17], CAUSAL),
        ragged_wrong_hint=([1, 0, 130, 63, 17], CAUSAL | {"max_seqlen_q": 1}),
        ragged_cross=([5, 70, 3], [90, 2, 0], {"return_lse": True})
    ),
    *cases_of(
        warploom.paged_attention, paged, decode=(1, [13, 32, 48, 96]), decode_empty_request=(1, [5, 9, 17, 0]),
        decode_split=(1, [1000, 3], {"heads": (8, 1), "head_dim": 128, "page_size": 64}),
        decode_ratio_7=(1, [77], {"heads": (14, 2), "head_dim": 96, "page_size": 1}),
        decode_ratio_40=(1, [77, 5], {"heads": (40, 1), "head_dim": 32, "page_size": 7}),
        decode_window=(1, [500, 40], {"window": 100}), drafts=(4, [4, 130]), drafts_ragged=DRAFTS,
        chunk=(100, [260], {"heads": (9, 3), "page_size": 64}), chunk_window=(100, [260], {"window": 33}), mixed=MIXED,
        not_causal=(3, [2, 100], {"causal": False}), dim_512_decode=(1, [70, 3], GEMMA_4),
        dim_512_chunk=(9, [40], GEMMA_4)
    ),
    *cases_of(
        warploom.paged_attention, latent, latent_decode=(1, [70, 3], 16), latent_ragged=([5, 0, 1], [20, 9, 1], 20)
    ),
]

SINKS = {"sinks": torch.float32}
CAP_SINKS = SINKS | {"softcap": 1.5}
CACHE_SHARED = {"k": "head", "v": "number"}
CACHE_TOKEN = {"k": "token", "v": "token"}
ALL_SHARED = {"q": "0-d", "k": "one", "v": "0-d"}
ALL_TOKEN = {"q": "token", "k": "token", "v": "token"}
V_HEAD = ALL_TOKEN | {"v": "head"}
UNSCALED = dict.fromkeys("qkv", "unscaled")

# These take a bfloat16 target. Each set of options is a kernel to compile, so cases share them.
OPTION_CASES = [
    *cases_of(
        warploom.attention, dense_with, cap_sinks=(2, 40, 70, CAUSAL | CAP_SINKS),
        cap_sinks_few_keys=(1, 34, 1, CAUSAL | CAP_SINKS), cap_sinks_split=(1, 1, 700, CAUSAL | CAP_SINKS),
        fp8_unscaled=(2, 40, 70, UNSCALED), fp8_unscaled_no_keys=(2, 3, 0, UNSCALED),
        fp8_v_token=(2, 65, 129, CAUSAL | {"q": "number", "k": "head", "v": "token"}),
        fp8_v_token_one_key=(2, 1, 1, CAUSAL | {"q": "number", "k": "head", "v": "token"})
    ),
    *cases_of(
        warploom.attention, packed_with, ragged_cap=([5, 70, 3], [90, 2, 0], {"softcap": 30}),
        ragged_fp8_cache=([5, 70, 3], [90, 2, 0], {"k": "0-d", "v": "head"}),
        ragged_fp8_everything=([1, 0, 130, 63, 17], CAUSAL | ALL_TOKEN | CAP_SINKS)
    ),
    *cases_of(
        warploom.paged_attention, paged_with, sinks_split=(1, [1000, 0], SINKS), sinks_chunk=(70, [150], SINKS),
        fp8_cache_decode=(1, [13, 32, 48, 96, 0], CACHE_SHARED), fp8_cache_chunk=(70, [150], CACHE_SHARED),
        fp8_cache_everything_split=(1, [900, 3], CACHE_TOKEN | CAP_SINKS | {"window": 500}),
        fp8_cache_everything_chunk=(70, [150], CACHE_TOKEN | CAP_SINKS | {"window": 33}),
        fp8_cache_float16_split=(2, [700, 2], CACHE_TOKEN | {"half": True}),
        fp8_cache_float16_chunk=(70, [150], CACHE_TOKEN | {"half": True}), fp8_shared_split=(1, [1000, 3], ALL_SHARED),
        fp8_shared_chunk=(70, [150], ALL_SHARED), fp8_token_drafts=(*DRAFTS, V_HEAD), fp8_token_mixed=(*MIXED, V_HEAD),
        fp8_odd_sizes=(3, [77, 5], ALL_TOKEN | {"heads": (3, 1), "head_dim": 37, "page_size": 1})
    ),
    *cases_of(warploom.attention, expanded, ragged_192_128=(packed, [130, 0, 70], CAUSAL | {"heads": (1, 1)})),
    *cases_of(warploom.paged_attention, latent, latent_fp8=(2, [40, 2], 16, "token")),
]

BY_NAME = {case.name: case for case in (*CASES, *OPTION_CASES)}
