"""A call outside its contract names the argument, and writes nothing."""

import pytest
import torch

import warploom
from tests.ops import cases, fp8_cases, gemm_cases
from tests.ops.harness import Target

CPU = Target("cpu", "cpu", torch.bfloat16)
BY_NAME = cases.BY_NAME | fp8_cases.BY_NAME | gemm_cases.BY_NAME
EXPANDED = "a tensor that is not expanded"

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
    ("linear-vector", "x_scale", lambda _: 1.0, "None, since x is torch.bfloat16 and not FP8"),
    ("linear-router", "w_scale", lambda _: 1.0, "None, since weight is torch.float32 and not FP8"),
    ("linear-router", "out", lambda out: out.bfloat16(), "torch.float32, got torch.bfloat16"),
    ("linear-fp8", "weight", lambda w: w.bfloat16(), "torch.float8_e4m3fn, got torch.bfloat16"),
    ("linear-fp8", "x_scale", lambda s: s[0], r"one value or shape \[2, 3, 1\] or shape \[2, 3, 3"),
    ("linear-fp8", "w_scale", lambda s: s.T, r"one value or shape \[144, 1\] or .*got shape \[3,"),
    ("grouped_gemm-plain", "x", lambda x: x[None], r"shape \[M, K\]"),
    ("grouped_gemm-plain", "weight", lambda w: w.float(), ".*fn, got torch.float32"),
    ("grouped_gemm-plain", "offsets", lambda o: o[1:], r"shape \[7\], got \[6\]"),
    ("grouped_gemm-plain", "offsets", lambda o: o + 1, "values from 0 to 137, got 138"),
    ("grouped_gemm-plain", "offsets", lambda o: o.flip(0), "offsets that never fall"),
    ("grouped_gemm-plain", "expected_rows", lambda _: -1, "a number from 0, or None, got -1"),
    ("grouped_gemm-counts", "counts", lambda c: c + 1, "0 to 0 rows in group 1, got 1"),
    ("grouped_gemm-counts", "counts", lambda c: c - 1, "0 to 64 rows in group 0, got -1"),
    ("grouped_gemm-counts", "counts", lambda c: c.float(), "torch.int32 or torch.int64"),
    ("grouped_gemm-fp8", "x_scale", lambda s: s[:, 0], r"one value or shape \[137, 1\] or"),
    ("grouped_gemm-fp8", "w_scale", lambda s: s[0], r"one value or shape \[6\] or shape \[6, 144"),
    ("grouped_gemm-fp8", "w_scale", lambda s: s.double(), "torch.float32, got torch.float64"),
    ("fused_moe-plain", "gate_up", lambda w: w[:, 1:], "an even number of rows"),
    ("fused_moe-plain", "down", lambda w: w.mT.contiguous(), r"shape \[2, 144, 192\]"),
    ("fused_moe-plain", "down", lambda w: w.to(fp8_cases.FP8), "torch.bfloat16, got"),
    ("fused_moe-plain", "topk_ids", lambda ids: ids[1:], r"shape \[9, k\], got \[8, 2\]"),
    ("fused_moe-plain", "topk_weights", lambda w: w[:, :1], r"shape \[9, 2\]"),
    ("fused_moe-plain", "topk_weights", lambda w: w.half(), "torch.bfloat16 or torch.float32"),
    ("fused_moe-plain", "x_scale", lambda _: 1.0, "None, since gate_up is torch.bfloat16"),
    ("fused_moe-plain", "act_scale", lambda _: 1.0, "None, since down is torch.bfloat16"),
    ("fused_moe-plain", "first_expert", lambda _: -1, "a whole number from 0 to .*, got -1"),
    ("fused_moe-shard", "num_experts", lambda _: 5, "a whole number from 6 to .*, got 5"),
    ("fused_moe-shard", "shared_output", lambda x: x[0], r"shape \[3, 3, 48\]"),
    ("fused_moe-fp8", "gate_up", lambda w: w.bfloat16(), "torch.float8_e4m3fn, got"),
    ("fused_moe-fp8", "gate_up_scale", lambda s: s.mT, r".*\[2, 3, 2\].*, got shape \[2, 2, 3\]"),
    ("fused_moe-fp8", "act_scale", lambda _: torch.ones(4), r"one value, got shape \[4\]"),
    ("rms_norm-residual", "residual", lambda r: r[1:], r"shape \[7, 1536\]"),
    ("rms_norm-residual", "residual", lambda r: r[:1].expand_as(r), EXPANDED),
    ("linear-rows_5", "out", lambda out: out[:1].expand_as(out), EXPANDED),
    ("silu_mul-ragged", "out", lambda _: CPU.nan(1025).expand(5, -1), EXPANDED),
    ("attention-full", "out", lambda out: out[:1].expand_as(out), EXPANDED),
    ("rms_norm-plain", "eps", lambda _: None, "a number from 0, got None"),
    ("rope_store_kv-norm_first", "eps", lambda _: -1e-6, "a number from 0, got -1e-06"),
    ("silu_mul-ragged", "gate_up", lambda x: x[:, 1:], "an even last axis"),
    ("silu_mul-ragged", "activation", lambda _: "relu", "one of silu, gelu_tanh, .*got 'relu'"),
    ("fused_moe-biases", "activation", lambda _: None, "one of silu"),
    ("fused_moe-biases", "down_bias", lambda b: b[1:], r"shape \[4, 48\]"),
    ("fused_moe-biases", "gate_up_bias", lambda b: b[:1].expand_as(b), "a contiguous tensor"),
    ("fused_moe-plain", "shared_gate", lambda _: CPU.nan(9, 1), "a shared_output"),
    ("rope_store_kv-plain", "cos_sin", lambda t: t[:, 1:], "an even width of at most 64"),
    ("embed-narrow", "ids", lambda ids: ids + 50, "values from 0 to 49"),
    ("rope_store_kv-plain", "q", lambda q: q[..., 1:], "an even head_dim"),
    ("rope_store_kv-interleaved", "proportional", lambda _: True, "False, since interleaved is True"),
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
    ("attention-full", "v", lambda v: v.repeat(1, 1, 1, 9), "a head dim from 1 to 512, got 576"),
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
    if name.startswith("grouped_gemm"):
        kwargs["out"].fill_(torch.nan)
    with pytest.raises(warploom.InputError, match=f"^{argument}: expected {expected}"):
        case.operator(**kwargs)
    if "out" in kwargs:
        assert kwargs["out"].float().isnan().all()


@pytest.mark.parametrize(
    ("name", "value"), [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", torch.tensor([1.0, -1.0])),
        ("top_k", 2.5),
        ("top_p", 0),
        ("top_p", torch.ones(3)),
        ("repetition_penalty", 0),
        ("seen", torch.zeros(2, 5)),
    ]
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


def test_a_tensor_subclass_without_data_of_its_own():
    from torch.testing._internal.two_tensor import TwoTensor

    x = torch.ones(2, 8)
    with pytest.raises(warploom.InputError, match=r"^weight: expected a plain tensor, got a Two"):
        warploom.linear(x, TwoTensor(x, x))
