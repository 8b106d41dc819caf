"""For each operator, a function that draws a call and checks it as that operator's own tests do.

Keywords fix a part of the call. On Hopper, a function draws only what that backend accepts.
"""

import torch

import warploom
from tests.ops import (
    attention_cases,
    block_mask_cases,
    cases,
    delta_cases,
    fp8_cases,
    gemm_cases,
    integer_cases,
    sparse_cases,
    test_fp8,
    test_fused_gemv,
)
from tests.ops.gemm_cases import W_FORMS, X_FORMS
from tests.ops.harness import EXACT, Case, assert_close, assert_matches_reference, in_float64
from tests.ops.test_pick_blocks import assert_well_picked
from tests.ops.test_sample import assert_draws_as_the_reference
from warploom.ops.attention.fused_decode import fused_decode
from warploom.runtime.checks import HALVES, INDICES

HEADS = ((4, 2), (1, 1), (3, 3), (3, 1), (8, 1), (14, 2), (20, 1))
FEW_HEADS = ((2, 1), (1, 1), (2, 2), (3, 1), (5, 1))  # The interpreter runs each KV head apart.
SCALE_FORMS = {
    "q": ("token", "one", "number", "unscaled"),
    "k": ("one", "token", "head", "0-d", "unscaled"),
    "v": ("head", "token", "one", "number", "unscaled"),
}


def _draw_requests(draw, t, layout, count, most_keys, masked=False, **options):
    """The arguments of attention over a ragged batch, in which a request may be empty."""
    pick = (lambda *choices: draw.choice(choices)) if draw.is_hopper else draw.fixed
    causal = pick(True, True, False)
    options |= {"heads": pick(*FEW_HEADS if draw.is_interpreted else HEADS), "causal": causal}
    if causal and draw.random() < 0.4:
        options["window"] = draw.length(400, 1)
    most_queries = draw.choice([1, 8, 400, 400] if masked else [1, 8, 40, 300])
    q_lens, kv_lens = (  # Hopper needs a query and a key.
        [draw.length(most, draw.is_hopper and at == count // 2) for at in range(count)]
        for most in (max(most_queries, 3), most_keys)
    )
    q_lens = [min(length, most_queries) for length in q_lens]
    if layout == "dense":
        lengths = min(count, 3), max(q_lens, default=1), max(kv_lens, default=1)
    elif layout == "packed":
        lengths = q_lens, draw.choice([kv_lens, kv_lens, None])
    else:
        lengths = draw.option(q_lens, max(q_lens, default=1)), kv_lens
        if "page_size" not in options:
            whole, any_size = draw.option(64, 16, 48, 256), draw.fixed(1, 7, 16, 48, 64)
            options["page_size"] = whole if draw.is_hopper else any_size
    if masked:
        options |= {"share": draw.choice([0.2, 0.6, 0.9]), "spare": draw.randint(0, 1)}
    make = getattr(attention_cases, f"{layout}_with")
    kwargs = (block_mask_cases.with_mask(make) if masked else make)(t, *lengths, **options)
    index = draw.option(*INDICES)
    for name in kwargs.keys() & {"cu_seqlens_q", "cu_seqlens_k", "page_table", "kv_lens"}:
        kwargs[name] = kwargs[name].to(index)
    return kwargs


def attention(draw, layout, fp8="", **options):
    """`fp8` names the tensors that are FP8: "", "kv" or "qkv"."""
    t = draw.target(*HALVES[:2 - ("q" in fp8)]) if fp8 else draw.target()
    drawn = {letter: draw.option(*SCALE_FORMS[letter])
             for letter in fp8} | {
                 "softcap": draw.option(None, None, 2.0),
                 "sinks": draw.option(None, None, torch.float32, torch.bfloat16),
                 "return_lse": draw.option("q" not in fp8, True, False),
             }
    options = drawn | options
    if draw.is_hopper:
        has_room = not ("q" in fp8 and options["return_lse"])
        head_dim = value_dim = draw.option(*(128, 64, 256)[:2 + has_room])
    else:
        head_dim, value_dim = (draw.fixed_size(256, 8) for _ in "kv")
    width = max(head_dim, value_dim)
    is_empty = draw.random() < 0.1 and not (draw.is_hopper or "masked" in options)
    count = 0 if is_empty else draw.length(7, 1)
    kwargs = _draw_requests(draw, t, layout, count, 900, head_dim=width, **options)
    for name in kwargs.keys() & {"q", "k", "v", "k_cache", "v_cache"}:
        kwargs[name] = kwargs[name][..., :value_dim if name[0] == "v" else head_dim]
    kwargs["out"] = t.nan(*kwargs["q"].shape[:-1], value_dim)
    if "cu_seqlens_q" in kwargs:  # Right or wrong, a hint changes speed only.
        longest = max(block_mask_cases.lengths_of(kwargs)[0], default=0)
        kwargs["max_seqlen_q"] = draw.choice([None, longest, longest, draw.size(300, 1)])
    operator = warploom.paged_attention if layout == "paged" else warploom.attention
    assert_matches_reference(t, operator, kwargs)


def pick_blocks(draw, layout, **options):
    t, count, head_dim = draw.target(*HALVES), draw.length(7, 1), draw.fixed_size(128)
    kwargs = _draw_requests(draw, t, layout, count, 3000, head_dim=head_dim, **options)
    kwargs = block_mask_cases.picking(kwargs) | {
        "budget": draw.choice([0, 0.25, 0.5, 0.75, 1]),
        "first_blocks": draw.randint(0, 2),
        "local_blocks": draw.randint(0, 2),
    }
    assert_well_picked(t(warploom.pick_blocks, **kwargs), kwargs)


def one_token(draw):
    t = draw.target()
    heads, head_dim = draw.fixed(*HEADS), draw.fixed_size(256, 8, step=2)
    length, page_size = draw.length(2500, 1), draw.fixed(1, 7, 16, 64)
    paged = cases.paged(t, 1, [length], heads, head_dim, page_size)
    kwargs = {name: paged[name]
              for name in ("k_cache", "v_cache", "page_table", "kv_lens")} | {
                  "heads": t.randn(1, heads[0] + 2 * heads[1], head_dim),
                  "cos_sin": t.randn(length, head_dim, dtype=torch.float32).cos(),
                  "window": draw.choice([None, draw.length(900, 1)]),
              }
    norms = {f"{x}_norm": t.randn(head_dim) for x in "qk" if draw.fixed(True, False)}
    wanted = [kwargs[name].clone() for name in ("k_cache", "v_cache")]
    actual = t(fused_decode, **kwargs, **norms)

    # Attention sees the query and the key as they are rounded.
    table, last = kwargs["page_table"], t.tensor([length - 1])
    slot = table[0, last // page_size] * page_size + last % page_size
    parts = kwargs["heads"].split([*heads, heads[1]], dim=1)
    with warploom.backend("reference"):
        q = warploom.rope_store_kv(*parts, kwargs["cos_sin"], last, *wanted, slot, **norms)
        exact = (x.double() for x in (q, *wanted))
        expected = warploom.paged_attention(*exact, table, last + 1, window=kwargs["window"])
    assert_close(actual, expected)
    assert_close(kwargs["k_cache"], wanted[0])
    assert_close(kwargs["v_cache"], wanted[1])


def merge_attention(draw):
    t = draw.target()
    kwargs = cases.merge_attention(t, (draw.length(70),), draw.fixed_size(9), draw.fixed_size(256))
    for half in "ab":  # A half that saw no key may hold anything.
        is_empty = t.tensor(torch.rand(kwargs["lse_a"].shape) < 0.2, torch.bool)
        kwargs[f"lse_{half}"].masked_fill_(is_empty, -torch.inf)
        kwargs[f"out_{half}"].masked_fill_(is_empty[..., None], torch.nan)
    assert_matches_reference(t, warploom.merge_attention, kwargs)


def _depth_step(draw, weights):
    if weights in integer_cases.FORMATS and weights != "int8":
        return integer_cases.group_size(weights)
    return 16 if draw.is_hopper else 1


def _draw_scales(draw, has_x_scale, has_w_scale):
    """Forms of scales. On a GPU, the form of the weights' chooses the kernel."""
    x, w = draw.fixed(*X_FORMS), draw.fixed(*W_FORMS)
    return {"x": x if has_x_scale else None, "w": w if has_w_scale else None}


def _product_target(draw, weights):
    """Under FP8 the result is bfloat16."""
    if weights == "fp8":
        return draw.target(torch.bfloat16)
    return draw.target(*HALVES) if weights == "float32" else draw.target()


def _check_product(t, operator, weights, *sizes, **options):
    if weights in integer_cases.FORMATS:
        integer_cases.check(t, weights, operator, *sizes, **options)
    else:
        make = getattr(gemm_cases, "router" if weights == "float32" else operator.__name__)
        gemm_cases.assert_right(t, operator, make(t, *sizes, **options))


def _fp8_options(draw, weights):
    """`weights` is "fp8" under an FP8 x, and "fp8_alone" under a float."""
    if not weights.startswith("fp8"):
        return {}
    both = weights == "fp8"
    return {"fp8": "xw" if both else "w"} | _draw_scales(draw, both, True)


def linear(draw, weights):
    t = _product_target(draw, weights)
    options = _fp8_options(draw, weights) | {"bias": draw.option(weights == "plain", True, False)}
    if weights != "float32":
        options["out"] = draw.option(None, None, torch.float32)
    rows = draw.choice([1, draw.size(9, draw.is_hopper), *[draw.length(600, 1)] * 2])
    columns, depth = draw.width(400), draw.fixed_size(1500, 0, _depth_step(draw, weights))
    _check_product(t, warploom.linear, weights, rows, columns, depth, **options)


def fused_gemv(draw, weights, gated):
    t = draw.target(torch.bfloat16) if draw.is_hopper else _product_target(draw, weights)
    height = draw.width(150, 8) * (1 + gated)
    step = {"int4": 128, "mxfp4": 512}.get(weights) if draw.is_hopper else None  # Scales fill 16 bytes.
    step = step or _depth_step(draw, weights)
    depth = draw.fixed_size(6000, step=step)
    test_fused_gemv.check(t, weights, gated, height, depth)


def grouped_gemm(draw, weights):
    t = _product_target(draw, weights)
    most = draw.choice([6, 40, 300])
    sizes = [draw.length(most) for _ in range(draw.length(9, 1))]
    sizes[draw.randrange(len(sizes))] += draw.is_hopper
    options = _fp8_options(draw, weights) | {
        "margin": draw.size(3),
        "index": draw.option(*INDICES),
        "counts": [draw.size(size) for size in sizes] if draw.option(False, True) else None,
        "out": draw.option(None, None, torch.float32),
        "expected_rows": draw.choice([None, None, draw.size(300)]),
    }
    columns, depth = draw.width(300), draw.width(900, step=_depth_step(draw, weights))
    _check_product(t, warploom.grouped_gemm, weights, sizes, columns, depth, **options)


def fused_moe(draw, weights):
    t = _product_target(draw, weights)
    experts, top_k = draw.fixed_size(9), draw.fixed(1, 2, 3)
    first = draw.randint(0, 3)
    options = {
        "shard": draw.choice([None, (first, first + experts + draw.randint(0, 3))]),
        "hot": draw.choice([0, 0.7]),
        "shared": draw.option(False, True),
        "index": draw.option(*INDICES),
        "out": draw.option(None, None, torch.float32),
    }
    if weights == "fp8":
        options |= {"fp8": True, "act": draw.option(None, "one")} | _draw_scales(draw, True, True)
    tokens = draw.length(draw.choice([12, 200]), draw.is_hopper)
    hidden, width = (draw.fixed_size(most, 8, _depth_step(draw, weights)) for most in (700, 300))
    sizes = tokens, experts, top_k, hidden, width
    _check_product(t, warploom.fused_moe, weights, *sizes, **options)


def route(draw, biased):
    t = draw.target()
    groups, size = draw.fixed(1, 2, 3, 8), draw.fixed_size(70, 1 + biased)
    top_groups = draw.fixed(*range(1, groups + 1))
    kwargs = {
        "logits": t.randn(draw.length(20), groups * size),
        "top_k": draw.fixed_size(min(top_groups * size, 17)),
        "scoring": draw.fixed("softmax", "sigmoid"),
        "renormalize": draw.fixed(True, False),
        "selection_bias": t.randn(groups * size, dtype=torch.float32) / size if biased else None,
        "groups": groups,
        "top_groups": top_groups,
        "scale": draw.uniform(-3, 3),
    }
    expected_ids, expected_weights = EXACT(warploom.route, **in_float64(kwargs))
    ids, weights = t(warploom.route, **kwargs)
    assert torch.equal(ids.cpu(), expected_ids)
    assert_close(weights, expected_weights)


def _check_row_wise(t, operator, kwargs, width, fp8):
    rows = len(next(iter(kwargs.values())))
    if fp8:
        kwargs["out_scale"] = fp8_cases.scales(t, 1)
        test_fp8.test_an_out_scale_gives_fp8(Case("", operator, lambda _: kwargs), t)
    else:
        assert_matches_reference(t, operator, kwargs | {"out": t.nan(rows, width)})


def rms_norm(draw, fp8=False):
    t, width = draw.target(), draw.fixed_size(20_000, 0)
    options = {"residual": draw.option(True, False), "float32": draw.option(False, True)}
    kwargs = cases.rms_norm(t, draw.length(12), width, **options)
    _check_row_wise(t, warploom.rms_norm, kwargs, width, fp8)


def silu_mul(draw, fp8=False):
    t, width = draw.target(), draw.width(5000)
    _check_row_wise(t, warploom.silu_mul, cases.silu_mul(t, draw.length(12), width), width, fp8)


def rope_store_kv(draw, fp8=False):
    t = draw.target()
    heads, head_dim = draw.fixed(*HEADS), draw.fixed_size(256, step=2)
    options = {
        "value_dim": draw.fixed_size(256),
        "page_size": draw.fixed(1, 4, 7, 16),
        "norm_first": draw.option(False, True, None),
    }
    free = [*range(5 * options["page_size"]), -1, -1, -1]  # The caches have five pages.
    slots = draw.sample(free, draw.length(len(free)))
    if fp8:
        forms = [draw.option("slot", "head", "tensor", None) for _ in "kv"]
        kwargs = fp8_cases.rope_store_kv(t, slots, heads, head_dim, *forms, **options)
        case = Case("", warploom.rope_store_kv, lambda _: kwargs)
        test_fp8.test_rope_store_kv_into_fp8_caches(case, t)
    else:
        kwargs = cases.rope_store_kv(t, slots, heads, head_dim, **options)
        kwargs["out"] = t.nan(*kwargs["q"].shape)
        assert_matches_reference(t, warploom.rope_store_kv, kwargs)


def quantize_fp8(draw, granularity):
    t, rows = draw.target(), draw.length(40)
    width = draw.fixed_size(2000 if granularity == "block" else 20_000)
    groups = gemm_cases.blocks(width) if granularity == "block" else 1
    given = draw.option(None, (1,) if granularity == "tensor" else (rows, groups))
    limit = draw.choice([448, 100])
    kwargs = fp8_cases.quantize_fp8(t, (rows, width), granularity, given, limit=limit)
    test_fp8.test_quantize_fp8(Case("", warploom.quantize_fp8, lambda _: kwargs), t)


def sample(draw):
    t, rows, vocabulary = draw.target(), draw.length(9), draw.fixed_size(20_000)

    def by_row(dtype, *choices):
        values = [draw.choice(choices) for _ in range(rows + 1)]
        return draw.option(t.tensor(values[1:], dtype), values[0])

    logits = t.randn(rows, vocabulary) * draw.choice([0.1, 2, 10])
    is_banned = torch.rand(rows, vocabulary) < draw.choice([0, 0.5, 0.99])
    logits.masked_fill_(is_banned.to(t.device), draw.choice([-torch.inf, torch.nan]))
    settings = {
        "temperature": by_row(torch.float32, 0.0, 0.7, 1.0, 1.6),
        "top_k": by_row(torch.int32, 0, draw.size(70), draw.size(vocabulary + 1)),
        "top_p": by_row(torch.float32, 1.0, draw.uniform(0.01, 1), draw.uniform(0.9, 1)),
        "repetition_penalty": draw.choice([1.0, 1.3]),
        "seen": t.tensor(torch.rand(rows, vocabulary) < 0.3, torch.bool),
        "seeds": t.tensor(torch.randint(-(2**62), 2**62, (rows,)), torch.int64),
        "offsets": t.tensor(torch.randint(2**20, (rows,))),
    }
    assert_draws_as_the_reference(t, logits, settings)


def sparse_attention(draw):
    t = draw.target()
    rows, columns = (draw.length(150, 8) for _ in range(2))
    edges = sparse_cases.with_hubs(rows, columns, draw.length(400), draw.length(600, 8))
    heads = draw.choice([1, 2] if draw.is_interpreted else [1, 2, 3, 8])
    head_dim, value_dim = (draw.fixed_size(130, 8) for _ in "kv")
    options = {"bias": draw.option(t.dtype, None), "dropout": draw.option(0.3, 0.0)}
    kwargs = sparse_cases.inputs(t, edges, heads, head_dim, value_dim, **options)
    upstream = draw.scattered(sparse_cases.upstream_for(t, kwargs))
    # In a row of one edge, a score's gradient is the difference of two equal sums. With many such
    # rows, even the reference in float32 is further from float64 than float32's tolerance.
    gradients = t.dtype != torch.float32
    sparse_cases.assert_matches_float64(t, edges, kwargs, gradients=gradients, upstream=upstream)


def gated_delta_rule(draw):
    t = draw.target()
    lengths = [draw.length(100) for _ in range(draw.randint(0, 3))]
    dims = draw.fixed_size(130, 8), draw.fixed_size(130, 8)
    kwargs = delta_cases.rule(t, lengths, draw.fixed((1, 2), (2, 2), (1, 3)), dims)
    delta_cases.assert_matches_float64(t, warploom.gated_delta_rule, kwargs)


def embed(draw):
    t = draw.target()
    kwargs = cases.embed(t, draw.length(20), draw.width(5000))
    kwargs["ids"] = kwargs["ids"].to(draw.option(*INDICES))
    assert_matches_reference(t, warploom.embed, kwargs)
