"""What attention's options accept and refuse, and the form in which a backend gets them."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import warploom
from tests.ops import attention_cases as cases
from tests.ops.harness import TRITON_DEVICE, Target
from warploom.runtime.checks import FP8
from warploom.runtime.device import Gpu

CPU = Target("cpu", "cpu", torch.bfloat16)

PLAIN, ALL_FP8 = "attention-cap_sinks", "attention-fp8_v_token"
PACKED, CACHE = "attention-ragged_fp8_everything", "paged_attention-fp8_cache_decode"
POSITIVE = "a positive number in float32's range, or None, got"

WRONG = [
    *[(PLAIN, "softcap", cap, POSITIVE) for cap in (0, -1.0, math.inf, math.nan, torch.ones(()))],
    (PLAIN, "sinks", torch.zeros(2), r"shape \[4\], got \[2\]"),
    (PLAIN, "sinks", torch.zeros(4).double(), "torch.float32 or .*, got torch.float64"),
    (PLAIN, "sinks", torch.zeros(8)[::2], "a last axis of stride 1"),
    (PLAIN, "sinks", torch.zeros(4, device="meta"), "a tensor on cpu, got one on meta"),
    (PLAIN, "sinks", [0.0] * 4, "a tensor, got list"),
    (PLAIN, "q_scale", 1.0, "None, since its tensor is torch.bfloat16 and not FP8"),
    (PLAIN, "k_scale", torch.ones(2), "None, since its tensor is torch.bfloat16"),
    (PLAIN, "v_scale", torch.ones(()), "None, since its tensor is torch.bfloat16"),
    (CACHE, "q_scale", 0.5, "None, since its tensor is torch.bfloat16"),
    *[(CACHE, "k_scale", scale, POSITIVE) for scale in (0, -2, 1e39, 1e-50, math.nan, [1.0])],
    (CACHE, "v_scale", torch.ones(2).half(), "torch.float32, got torch.float16"),
    (CACHE, "v_scale", torch.ones(2, device="meta"), "a tensor on cpu, got one on meta"),
    (CACHE, "k_scale", torch.ones(4), r"shape \[\], \[1\], \[2\] or \[14, 16, 2\], got \[4\]"),
    (ALL_FP8, "q_scale", torch.ones(4), r"shape \[\], \[1\] or \[2, 65, 4\], got \[4\]"),
    (ALL_FP8, "v_scale", torch.ones(2, 129, 2, 1), r"shape .* or \[2, 129, 2\], got"),
    (PACKED, "k_scale", torch.ones(1, 211, 2), r"shape .* or \[211, 2\], got"),
]


@pytest.mark.parametrize(("name", "argument", "value", "expected"), WRONG)
def test_the_error_names_the_option(name, argument, value, expected):
    case = cases.BY_NAME[name]
    kwargs = case.make(CPU) | {argument: value}
    with pytest.raises(warploom.InputError, match=f"^{argument}: expected {expected}"):
        case.operator(**kwargs)
    if "out" in kwargs:
        assert kwargs["out"].isnan().all()


@pytest.mark.parametrize(
    ("dtypes", "message"), [
        ((FP8, torch.bfloat16, torch.bfloat16, torch.bfloat16), f"k: expected {FP8}, got"),
        ((torch.float32, FP8, FP8, torch.float32), "k: expected torch.float32, got"),
        ((torch.float16, FP8, torch.float16, torch.float16), f"v: expected {FP8}, got"),
        ((torch.float16, torch.float16, FP8, torch.float16), "v: expected torch.float16, got"),
        ((torch.float8_e5m2,) * 4, "q: expected .*, got torch.float8_e5m2"),
        ((FP8, FP8, FP8, FP8), "out: expected torch.bfloat16, got"),
        ((torch.float16, FP8, FP8, torch.bfloat16), "out: expected torch.float16, got"),
    ]
)
def test_dtypes_that_do_not_go_together(dtypes, message):
    q, k, v, out = (CPU.randn(1, 3, 2, 16, dtype=dtype) for dtype in dtypes)
    with pytest.raises(warploom.InputError, match=f"^{message}"):
        warploom.attention(q, k, v, out=out)


@pytest.fixture
def calls(monkeypatch):
    """What reaches the CPU backend, which computes nothing."""
    received = []
    monkeypatch.setattr("warploom.runtime.operator._implementation", lambda *_: received.append)
    return received


@pytest.mark.parametrize("form", ["number", "0-d", "one", "head", "token"])
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 3), (3, 1), (3, 3)])
def test_only_a_scale_per_token_has_strides_over_tokens(calls, form, batch, length):
    forms = {"k": form, "v": form}
    warploom.attention(**cases.dense_with(CPU, batch, 2, length, **forms))
    warploom.attention(**cases.packed_with(CPU, [length] * batch, **forms))
    warploom.paged_attention(**cases.paged_with(CPU, 1, [1] * batch, page_size=length, **forms))
    assert len(calls) == 3
    for call in calls:
        assert call.k_scale.shape == call.k.shape[:-1]
        assert any(call.k_scale.stride()[:2]) == (form == "token")
        assert bool(call.k_scale.stride(2)) == (form in ("head", "token"))


@pytest.mark.parametrize("name", [PACKED, "paged_attention-fp8_shared_split", "paged_attention-fp8_token_mixed"])
def test_the_call_only_allocates_and_takes_views(calls, name):
    case, others = cases.BY_NAME[name], set()
    kwargs = case.make(CPU)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            if not operator.is_view:
                others.add(operator)
            return operator(*args, **kwargs or {})

    with Watch():
        case.operator(**kwargs)
    assert others == {torch.ops.aten.new_empty.default}
    assert calls[0].k_scale.data_ptr() == kwargs["k_scale"].data_ptr()


def test_fp8_is_refused_by_name_below_sm_89(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("warploom.runtime.backends.gpu", lambda _: Gpu(capability=86, multiprocessors=8))
    target = Target("portable", TRITON_DEVICE, torch.bfloat16)
    with pytest.raises(warploom.BackendError, match="FP8 needs sm_89 or later, not sm_86"):
        target(warploom.paged_attention, **cases.BY_NAME[CACHE].make(target))
