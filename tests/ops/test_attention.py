"""Attention's options on every backend, and the inputs that have broken other kernels."""

import math

import pytest
import torch

import warploom
from tests.ops import attention_cases as cases
from tests.ops.harness import Target, assert_close, assert_matches_reference, assert_same, targets, traced
from warploom.runtime.checks import FP8
from warploom.runtime.graph import Graph

KERNELS = ("cpu", "portable", "hopper")
ALL = ("reference", *KERNELS)
CACHES = pytest.mark.parametrize("forms", [{}, cases.ALL_TOKEN], ids=["16-bit", "fp8"])


def long_length(target):
    """128K keys, or as many as Triton's interpreter gets through in about a second."""
    return 2**10 if target.device == "cpu" and target.backend != "cpu" else 2**17


def as_one_request(target, q, k, v):
    """`paged_attention`'s arguments for queries over all of k and v, `[keys, heads, dim]`."""
    return {
        "q": q.to(target.device),
        "k_cache": k.unflatten(0, (-1, 16)).to(target.device),
        "v_cache": v.unflatten(0, (-1, 16)).to(target.device),
        "page_table": target.tensor(torch.arange(len(k) // 16)[None]),
        "kv_lens": target.tensor([len(k)]),
        "return_lse": True,
    }


def over_one_kv_head(q, k, v):
    """Causal attention in float64, in less memory than the reference takes."""
    scores = q.double() @ k[:, 0].double().T / math.sqrt(q.shape[-1])
    scores[..., -len(q):] += torch.full((len(q), len(q)), -torch.inf).triu(1)[:, None]
    return scores.softmax(-1) @ v[:, 0].double()


@targets(torch.bfloat16, backends=ALL)
@pytest.mark.parametrize("case", cases.OPTION_CASES, ids=str)
def test_matches_the_float64_reference(case, target):
    assert_matches_reference(target, case.operator, case.make(target))


@targets(torch.bfloat16, backends=("hopper",))
@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_hopper_matches_the_float64_reference_on_the_plain_cases(case, target):
    assert_matches_reference(target, case.operator, case.make(target))


@pytest.mark.parametrize(
    ("options", "dtype"), [
        (cases.ALL_TOKEN, torch.bfloat16),
        (cases.ALL_TOKEN | {"half": True}, torch.bfloat16),
        (cases.CACHE_TOKEN, torch.bfloat16),
        (cases.CACHE_TOKEN | {"half": True}, torch.float16),
    ]
)
def test_the_dtype_of_the_result(options, dtype):
    target = Target("reference", "cpu", torch.bfloat16)
    out, _ = target(warploom.paged_attention, **cases.paged_with(target, 1, [5], **options))
    assert out.dtype == dtype


@targets(torch.float32, backends=("cpu", "portable"))
@pytest.mark.parametrize("softcap", [0.01, 2, 50, 1e6])
def test_the_soft_cap_is_as_precise_as_float32(target, softcap):
    kwargs = cases.dense_with(target, 1, 20, 60, head_dim=16, scale=1.0, softcap=softcap)
    assert_matches_reference(target, warploom.attention, kwargs)


@targets(torch.bfloat16, backends=ALL)
def test_a_row_that_sees_no_key_is_zero_with_an_lse_of_minus_infinity(target):
    out, lse = target(warploom.attention, **cases.dense(target, 1, 34, 1, causal=True))
    assert (out[0, :33] == 0).all()
    assert (lse[0, :33] == -torch.inf).all()
    assert lse[0, 33].isfinite().all()

    for lengths in ([5, 9, 17, 0], [5, 9, 170, 0]):
        out, lse = target(warploom.paged_attention, **cases.paged(target, 1, lengths))
        assert (out[3] == 0).all()
        assert (lse[3] == -torch.inf).all()


@targets(torch.bfloat16, backends=ALL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_that_sees_only_its_sink_counts_it_once(target, dtype):
    kwargs = cases.paged_with(target, 1, [1000, 0], sinks=dtype)
    out, lse = target(warploom.paged_attention, **kwargs)
    assert (out[1] == 0).all()
    assert_close(lse[1], kwargs["sinks"])


@targets(torch.bfloat16, backends=ALL)
def test_scores_far_from_zero(target):
    kwargs = cases.dense(target, 1, 3, 300, return_lse=False)
    kwargs["k"][..., 0], kwargs["q"][..., 0] = 40, -40  # Lowers every score by 200.
    assert_matches_reference(target, warploom.attention, kwargs)


@targets(torch.bfloat16, backends=KERNELS)
@CACHES
@pytest.mark.parametrize("q_len", [1, 33])
def test_nan_in_unused_slots_changes_nothing(target, forms, q_len):
    kwargs = cases.paged_with(target, q_len, [13, 32, 48, 96], **forms)
    with_nan = target(warploom.paged_attention, **kwargs)
    for name in kwargs.keys() & {"k_cache", "v_cache", "k_scale", "v_scale"}:
        kwargs[name].copy_(kwargs[name].float().nan_to_num(0))
    assert_same(with_nan, target(warploom.paged_attention, **kwargs))


@targets(torch.bfloat16, backends=KERNELS)
def test_every_fp8_value_comes_through(target):
    kwargs = cases.dense_with(target, 1, 1, 1, **cases.UNSCALED)
    kwargs["v"] = target.tensor(range(256), torch.uint8).view(FP8).view(1, 1, 2, 128)
    out, _ = target(warploom.attention, **kwargs)
    expected = kwargs["v"].bfloat16().repeat_interleave(2, dim=2)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@targets(torch.bfloat16, backends=KERNELS)
def test_the_soft_cap_keeps_nan(target):
    kwargs = cases.dense_with(target, 1, 2, 200, causal=True, **cases.CAP_SINKS)
    kwargs["q"][0, 1, 2, 3] = torch.nan
    assert_matches_reference(target, warploom.attention, kwargs)


@targets(torch.bfloat16, backends=KERNELS)
@pytest.mark.parametrize("q_len", [1, 33])
@pytest.mark.parametrize("q_dtype", [torch.bfloat16, FP8], ids=str)
def test_fp8_over_128k_keys_of_which_one_matters(target, q_dtype, q_len):
    length = long_length(target)
    q, k, v = torch.randn(q_len, 2, 128), torch.randn(length, 1, 128), torch.rand(length, 1, 128)
    # Key 5 takes about half of the weight. The other half comes later, in crumbs of one sign.
    q[..., 0], k[..., 0], k[5] = 8, 0, 0
    k[5, :, 0], v[5] = (math.log(length) + 0.5) * math.sqrt(128) / 8, torch.randn(128)
    q, k, v = q.to(q_dtype), k.to(FP8), v.to(FP8)
    out, _ = target(warploom.paged_attention, **as_one_request(target, q, k, v))
    assert_close(out, over_one_kv_head(q, k, v))


@targets(torch.float16, backends=KERNELS)
@pytest.mark.parametrize("cache_dtype", [torch.float16, FP8], ids=str)
def test_float16_keeps_the_mass_of_many_tiny_weights(target, cache_dtype):
    length = long_length(target)
    q, k, v = torch.randn(1, 2, 128), torch.randn(length, 1, 128) / 4, torch.rand(length, 1, 128)
    # Key 0 has no value, and leaves each other key about 2 ** -26, which float16 rounds to 0.
    q[..., 0], k[..., 0], k[0] = 8, 0, 0
    k[0, :, 0], v[0] = 26, 0
    q, k, v = q.half(), k.to(cache_dtype), (v * 400).to(cache_dtype)
    out, _ = target(warploom.paged_attention, **as_one_request(target, q, k, v))
    assert_close(out, over_one_kv_head(q, k, v))


@targets(torch.float16, backends=KERNELS)
@pytest.mark.parametrize("q_len", [1, 33])
def test_float16_keeps_the_precision_of_tiny_v_scales(target, q_len):
    kwargs = cases.paged_with(target, q_len, [60], **cases.CACHE_TOKEN)
    kwargs["v_scale"] *= 2**-9  # Times a weight, these lie among float16's subnormals.
    assert_matches_reference(target, warploom.paged_attention, kwargs)


@targets(torch.bfloat16, backends=KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_views_give_the_same_as_contiguous_copies(target, dtype):
    q, k, v = target.randn(40, 8, 128, dtype=dtype).split([4, 2, 2], dim=1)
    options = {"cu_seqlens_q": cases.offsets(target, [34, 6]), "return_lse": True}
    assert_same(
        target(warploom.attention, q, k, v, **options),
        target(warploom.attention, q.contiguous(), k.contiguous(), v.contiguous(), **options)
    )

    halves = target.randn(6, 2, 16, 2, 128, dtype=dtype).unbind(1)
    indices = target.tensor([[4, 0, 3], [1, 5, 2]]), target.tensor([48, 35])
    copies = (x.contiguous() for x in (q[:2], *halves))
    assert_same(
        target(warploom.paged_attention, q[:2], *halves, *indices, return_lse=True),
        target(warploom.paged_attention, *copies, *indices, return_lse=True)
    )


@targets(torch.bfloat16, backends=KERNELS)
@pytest.mark.parametrize("q_len", [1, 33])
def test_an_fp8_cache_of_over_two_billion_elements(target, q_len):
    kwargs = cases.paged_with(target, q_len, [40], **cases.ALL_TOKEN)
    expected = target(warploom.paged_attention, **kwargs)
    # On the CPU, only the pages that are touched take memory.
    first, used = 2**31 // (16 * 2 * 2 * 128) + 1, len(kwargs["k_cache"])
    cache = torch.empty((first + used, 2, 16, 2, 128), dtype=FP8, device=target.device)
    scales = torch.empty(cache.shape[:-1], device=target.device)
    for half, letter in enumerate("kv"):
        for name, large in ((f"{letter}_cache", cache), (f"{letter}_scale", scales)):
            large[first:, half] = kwargs[name]
            kwargs[name] = large[:, half]
    kwargs["page_table"] += first
    assert_same(target(warploom.paged_attention, **kwargs), expected)


def test_a_graph_follows_scales_and_sinks_that_change_in_place(device):
    target = Target("any", device, torch.bfloat16)
    kwargs = cases.paged_with(target, 1, [900, 3], q="number", k="token", v="head", **cases.SINKS)
    graph = Graph(lambda: warploom.paged_attention(**kwargs)[0], torch.device(device))
    for name in ("k_scale", "v_scale", "sinks"):
        kwargs[name] *= 1.5
    assert_same(graph.replay(), warploom.paged_attention(**kwargs)[0])


@pytest.mark.parametrize(
    "name", [
        "attention-fp8_v_token_one_key",
        "attention-ragged_fp8_everything",
        "paged_attention-fp8_cache_decode",
        "paged_attention-fp8_shared_split",
    ]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_options_trace_as_one_graph(device, name, dynamic):
    case = cases.BY_NAME[name]
    kwargs = case.make(Target("any", device, torch.bfloat16)) | {"out": None}
    compiled = traced(case.operator, device, dynamic)
    assert_same(compiled(**kwargs), case.operator(**kwargs))
