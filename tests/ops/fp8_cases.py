"""The cases with FP8 results, and how such a result is compared with an exact one."""

import torch

import warploom
from tests.ops import cases
from tests.ops.harness import cases_of

FP8 = torch.float8_e4m3fn

# What a few float32 steps can lose, as a share of the value and of the largest one in its row.
_OWN_ERROR, _ROW_ERROR = 4e-6, 4e-7


def to_fp8(x):
    return x.clamp(-448, 448).to(FP8)


def assert_rounds_to(stored, exact):
    """Each code must be the nearest to `exact`, saturated, and NaN exactly where that is NaN.

    Only where `exact` lies within float32's error of the boundary between two codes does either
    of them pass.
    """
    assert (stored.dtype, stored.shape) == (FP8, exact.shape)
    stored, exact = stored.cpu().double(), exact.cpu().double()
    assert torch.equal(stored.isnan(), exact.isnan())
    if exact.numel():
        size = exact.abs().nan_to_num(0, 0)
        error = _OWN_ERROR * size + _ROW_ERROR * size.amax(-1, keepdim=True)
        lowest, highest = to_fp8(exact - error).double(), to_fp8(exact + error).double()
        wrong = (stored < lowest) | (stored > highest)
        assert not wrong.any(), (stored[wrong], exact[wrong])


def nan_fp8(t, *shape):
    return torch.full(shape, 0x7F, dtype=torch.uint8, device=t.device).view(FP8)


def scales(t, *shape):
    """Small enough that some of a standard normal's values saturate."""
    return t.tensor(0.003 + 0.004 * torch.rand(shape), torch.float32)


def quantize_fp8(t, shape, granularity, given=None, pad=0, **options):
    *leading, width = shape
    spread = t.tensor(10**(4 * torch.rand(*leading, 1) - 2), t.dtype)
    kwargs = {
        "x": (t.randn(*leading, width + pad) * spread)[..., pad:],
        "granularity": granularity,
        "out": nan_fp8(t, *leading, width + pad)[..., :width],
    }
    if given is not None:  # With its axes reversed in memory.
        kwargs["scale"] = scales(t, *reversed(given)).permute(*reversed(range(len(given))))
    return kwargs | options


def rms_norm(t, *args, **options):
    return cases.rms_norm(t, *args, **options) | {"out_scale": scales(t, 1)}


def silu_mul(t, *args):
    return cases.silu_mul(t, *args) | {"out_scale": scales(t, 1)}


def rope_store_kv(t, slots, heads, head_dim, k_form, v_form, **options):
    """A scale's form is None, "tensor", "head" or "slot"."""
    kwargs = cases.rope_store_kv(t, slots, heads, head_dim, **options)
    for kind, form in (("k", k_form), ("v", v_form)):
        pages, page_size, kv_heads, dim = kwargs[f"{kind}_cache"].shape
        kwargs[f"{kind}_cache"] = nan_fp8(t, pages, kv_heads, page_size, dim).transpose(1, 2)
        kwargs[f"{kind}_scale"] = {
            None: None,
            "tensor": scales(t, 1),
            "head": scales(t, kv_heads, 2)[:, 1],
            "slot": t.nan(pages, kv_heads, page_size, dtype=torch.float32).transpose(1, 2),
        }[form]
    return kwargs


QUANTIZE = cases_of(
    warploom.quantize_fp8, quantize_fp8, tensor=((37, 128), "tensor"), tensor_wide=((3, 4100), "tensor", {"pad": 1}),
    tensor_given=((37, 128), "tensor", (1,)), tensor_no_rows=((0, 128), "tensor"), token=((2, 9, 128), "token"),
    token_limit=((18, 128), "token", {"limit": 100}), token_given=((18, 128), "token", (18, 1)),
    token_wide=((2, 17000), "token", {"pad": 1}), token_no_columns=((3, 0), "token"), block=((17, 384), "block"),
    block_ragged=((3, 129), "block", {"pad": 2}), block_given=((17, 384), "block", (17, 3)),
    block_no_rows=((0, 384), "block")
)
ROWWISE = [
    *cases_of(warploom.rms_norm, rms_norm, fp8=(7, 1536, {"residual": True}), fp8_wide=(2, 8193, {"pad": 1})),
    *cases_of(warploom.silu_mul, silu_mul, fp8=(5, 1025)),
]
ROPE = cases_of(
    warploom.rope_store_kv, rope_store_kv, fp8_read=([7, -1, 0, 19], (9, 9), 64, "head", "tensor"),
    fp8_written=([3, -1, 18, 4], (12, 2), 80, "slot", "slot", {"norm_first": False}),
    fp8_odd_sizes=([4, 1], (1, 1), 2, None, "slot", {"value_dim": 33, "page_size": 1})
)

CASES = [*QUANTIZE, *ROWWISE, *ROPE]
BY_NAME = {case.name: case for case in CASES}
