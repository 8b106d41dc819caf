"""A call outside its contract names the argument, and writes nothing."""

import pytest
import torch

import warploom
from tests.ops.cases import BY_NAME
from tests.ops.harness import Target

CPU = Target("cpu", "cpu", torch.bfloat16)

WRONG = [
    (
        "linear-vector",
        "weight",
        lambda w: w[:, 1:],
        r"shape \[out_features, 576\], got \[96, 575\]",
    ),
    ("linear-vector", "weight", lambda w: w.half(), "torch.bfloat16, got torch.float16"),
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
        assert kwargs["out"].isnan().all()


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
