"""A call outside its contract names the argument, and writes nothing."""

import pytest
import torch

import warploom
from tests.ops import cases, fp8_cases
from tests.ops.harness import Target

CPU = Target("cpu", "cpu", torch.bfloat16)
BY_NAME = cases.BY_NAME | fp8_cases.BY_NAME

WRONG = [
    (
        "linear-vector",
        "weight",
        lambda w: w[:, 1:],
        r"shape \[out_features, 576\], got \[96, 575\]",
    ),
    ("linear-vector", "weight", lambda w: w.half(), "torch.bfloat16 or .*, got torch.float16"),
    ("linear-vector", "weight", lambda w: w.T.contiguous().T, "a last axis of stride 1"),
    ("linear-vector", "weight", lambda w: w.to("meta"), "a tensor on cpu, got one on meta"),
    ("linear-vector", "x", lambda x: x.tolist(), "a tensor, got list"),
    ("linear-vector", "x", lambda x: x[0, 0], r"shape \[..., in_features\], got \[\]"),
    ("linear-vector", "bias", lambda _: CPU.randn(95), r"shape \[96\]"),
    ("linear-batched", "out", lambda _: CPU.nan(3, 2, 40).transpose(0, 1), "evenly spaced rows"),
    ("rms_norm-residual", "residual", lambda r: r[1:], r"shape \[7, 1536\]"),
    ("silu_mul-ragged", "gate_up", lambda x: x[:, 1:], "an even last axis"),
    ("embed-narrow", "ids", lambda ids: ids + 50, "values from 0 to 49"),
    ("rope_store_kv-plain", "q", lambda q: q[..., 1:], "an even head_dim"),
    ("rope_store_kv-plain", "slots", lambda s: s + 1, "values from -1 to 19, got 20"),
    ("rope_store_kv-plain", "positions", lambda p: p - 30, "values from 0 to 29"),
    ("rope_store_kv-plain", "cos_sin", lambda t: t.bfloat16(), "torch.float32"),
    ("rope_store_kv-plain", "out", lambda _: CPU.nan(4, 9, 32), r"shape \[4, 9, 64\]"),
    ("rope_store_kv-fp8_read", "k_cache", lambda c: c.bfloat16(), ".*fn, since k_scale is given"),
    ("rope_store_kv-fp8_read", "k_scale", lambda s: s[1:], r"one value or shape \[9\] or shape"),
    ("rope_store_kv-fp8_written", "v_scale", lambda s: s.half(), "torch.float32, got"),
    ("rms_norm-fp8", "out_scale", lambda s: s.repeat(2), r"one value, got shape \[2\]"),
    ("rms_norm-fp8", "out_scale", lambda s: s.to("meta"), "a tensor on cpu, got one on meta"),
    ("silu_mul-fp8", "out_scale", lambda _: 0.0, "a positive number"),
    ("silu_mul-fp8", "out_scale", lambda _: [1.0], "a tensor or a number, got list"),
    ("silu_mul-fp8", "out", lambda _: CPU.nan(5, 1025), "torch.float8_e4m3fn, got"),
    ("quantize_fp8-block", "x", lambda x: x.to(fp8_cases.FP8), "torch.bfloat16 or"),
    ("quantize_fp8-block", "granularity", lambda _: "row", "'tensor', 'token' or 'block'"),
    ("quantize_fp8-block", "limit", lambda _: 449, "a number above 0, up to 448"),
    ("quantize_fp8-block_given", "scale", lambda s: s.T, r"shape \[17, 3\], got shape \[3, 17\]"),
    ("quantize_fp8-block_given", "scale", lambda _: 1.0, r"shape \[17, 3\], got one value"),
    ("merge_attention-packed", "lse_a", lambda x: x.bfloat16(), "torch.float32, got"),
    ("merge_attention-packed", "out_b", lambda x: x[1:], r"shape \[7, 3, 128\]"),
    ("merge_attention-packed", "lse_b", lambda x: x.T, r"shape \[7, 3\]"),
    ("attention-full", "q", lambda q: q[:, :, :3], "a multiple of k's 2 heads, got 3"),
    ("attention-full", "v", lambda v: v.repeat(1, 1, 1, 5), "a head dim from 1 to 256, got 320"),
    ("attention-window", "causal", lambda _: False, "True, since a window is given"),
    ("attention-window", "window", lambda _: 0, "a whole number from 1"),
    ("attention-ragged", "cu_seqlens_q", lambda c: c.flip(0), "offsets that rise from 0"),
    ("attention-ragged", "cu_seqlens_q", lambda c: c * 2, "values from 0 to 211"),
    ("attention-ragged_cross", "cu_seqlens_k", lambda _: None, "offsets, since q has 78 tokens"),
    ("paged_attention-decode", "q", lambda q: q[:3], "a multiple of 4 tokens"),
    ("paged_attention-decode", "kv_lens", lambda n: n + 99, "values from 0 to 112"),
    ("paged_attention-decode", "kv_lens", lambda n: n.float(), "torch.int32 or torch.int64"),
    ("paged_attention-decode", "page_table", lambda t: t.flip(1), "values from 0 to 13"),
]


@pytest.mark.parametrize(("name", "argument", "spoil", "expected"), WRONG)
def test_the_error_names_the_argument(name, argument, spoil, expected):
    case = BY_NAME[name]
    kwargs = case.make(CPU)
    kwargs[argument] = spoil(kwargs.get(argument))
    with pytest.raises(warploom.InputError, match=f"^{argument}: expected {expected}"):
        case.operator(**kwargs)
    if "out" in kwargs:
        assert kwargs["out"].float().isnan().all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", torch.tensor([1.0, -1.0])),
        ("top_k", 2.5),
        ("top_p", 0),
        ("top_p", torch.ones(3)),
        ("repetition_penalty", 0),
        ("seen", torch.zeros(2, 5)),
    ],
)
def test_bad_sampling_settings(name, value):
    with pytest.raises(warploom.InputError, match=f"^{name}: expected"):
        warploom.sample(torch.zeros(2, 5), **{name: value})


def test_linear_refuses_to_overwrite_its_input():
    x = CPU.randn(4, 4)
    with pytest.raises(warploom.InputError, match=r"^out: expected a tensor of its own"):
        warploom.linear(x, CPU.randn(4, 4), out=x)


@pytest.mark.gpu
def test_index_values_on_a_gpu_are_checked_on_request(monkeypatch):
    monkeypatch.setenv("WARPLOOM_CHECK", "1")
    with pytest.raises(warploom.InputError, match=r"^ids: expected values from 0 to 2, got 3"):
        warploom.embed(torch.tensor([3], device="cuda"), torch.zeros(3, 8, device="cuda"))
