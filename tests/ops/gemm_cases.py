"""Inputs for `linear`, `grouped_gemm` and `fused_moe`, and their results by the plainest formula.

A scale's form is None or one of `X_FORMS` or `W_FORMS`. Rows that belong to no group hold NaN, and
so do the weights of slots that are not local.
"""

import itertools

import torch

import warploom
from tests.ops.fp8_cases import FP8, to_fp8
from tests.ops.harness import assert_close, cases_of

X_FORMS = ("number", "one", "row", "block")
W_FORMS = ("number", "one", "expert", "row", "block", "row_block")
ACTIVATIONS = {
    "silu": lambda g, u: g / (1 + (-g).exp()) * u,
    "gelu_tanh": lambda g, u: g / 2 * (1 + ((2 / torch.pi)**0.5 * (g + 0.044715 * g**3)).tanh()) * u,
    "swiglu_oai": lambda g, u: g.clamp(max=7) / (1 + (-1.702 * g.clamp(max=7)).exp()) * (u.clamp(-7, 7) + 1),
    "sigmoid": lambda g, u: u / (1 + (-g).exp()),
}


def blocks(size):
    return -(-size // 128)


def stored(t, *shape, fp8=False, pad=0, spread=1.0, dtype=None):
    """Random values, in rows that `pad` moves off their alignment.

    FP8 values are whole numbers up to 4, whose sums are exact even in the narrow accumulator of FP8
    tensor cores. So a float32 result is held to float32's precision everywhere.
    """
    *leading, width = shape
    size = (*leading, width + pad)
    if fp8:
        return torch.randint(-4, 5, size, device=t.device).float().to(FP8)[..., pad:]
    return (torch.randn(size, device=t.device) * spread).to(dtype or t.dtype)[..., pad:]


def scale(t, form, size, *shape):
    """Around `size`, and with its axes reversed in memory."""
    if form in (None, "number"):
        return form and 0.75 * size
    values = size * (0.5 + torch.rand(shape[::-1], device=t.device))
    return values.permute(*reversed(range(len(shape))))


def x_scale(t, form, *shape):
    *leading, depth = shape
    shapes = {"row": (*leading, 1), "block": (*leading, blocks(depth))}
    return scale(t, form, 0.4, *shapes.get(form, (1,)))


def w_scale(t, form, *shape):
    *groups, height, depth = shape
    shapes = {
        "expert": groups or (1,),
        "row": (*groups, height, 1),
        "block": (*groups, blocks(height), blocks(depth)),
        "row_block": (*groups, height, blocks(depth)),
    }
    return scale(t, form, 0.4 / max(depth, 1)**0.5, *shapes.get(form, (1,)))


def operands(t, x_shape, w_shape, fp8, x_form, w_form, pad):
    """`fp8` names the operands that are FP8: "", "w" or "xw"."""
    return {
        "x": stored(t, *x_shape, fp8="x" in fp8, pad=pad),
        "weight": stored(t, *w_shape, fp8="w" in fp8, pad=pad),
        "x_scale": x_scale(t, x_form, *x_shape),
        "w_scale": w_scale(t, w_form, *w_shape),
    }


def linear(t, rows, columns, depth, fp8="", x=None, w=None, bias=False, pad=0, out=None):
    leading = rows if isinstance(rows, tuple) else (rows,)
    return operands(t, (*leading, depth), (columns, depth), fp8, x, w, pad) | {
        "bias": t.randn(columns) if bias else None,
        "out": t.nan(*leading, columns + pad, dtype=out)[..., pad:],
    }


def router(t, rows, columns, depth, bias=False, pad=0):
    kwargs = linear(t, rows, columns, depth, bias=bias, pad=pad, out=torch.float32)
    return kwargs | {"weight": stored(t, columns, depth, pad=pad, dtype=torch.float32)}


def grouped_gemm(
    t, sizes, columns, depth, fp8="", x=None, w=None, counts=None, margin=0, pad=0, out=None, index=torch.int32,
    **options
):
    """`margin` rows before the first group, and as many after the last, belong to none."""
    offsets = list(itertools.accumulate(sizes, initial=margin))
    rows = offsets[-1] + margin
    kwargs = operands(t, (rows, depth), (len(sizes), columns, depth), fp8, x, w, pad)
    unused = torch.ones(rows, 1, dtype=torch.bool)
    for start, count in zip(offsets, counts or sizes, strict=False):
        unused[start:start + count] = False
    unused = unused.to(t.device)
    kwargs["x"].copy_(kwargs["x"].float().masked_fill(unused, torch.nan))
    if x in ("row", "block"):
        kwargs["x_scale"].masked_fill_(unused, torch.nan)
    return kwargs | options | {
        "offsets": t.tensor(offsets, index),
        "counts": counts and t.tensor(counts, index),
        "out": t.nan(rows, columns + pad, dtype=out)[:, pad:].fill_(7),
    }


def fused_moe(
    t, tokens, experts, top_k, hidden, width, fp8=False, x=None, w=None, act=None, hot=0.0, shard=None, shared=False,
    pad=0, out=None, index=torch.int32, activation="silu", bias=False
):
    """A share `hot` of the slots goes to expert 1. `shard` is (first_expert, num_experts). `shared` may be "gated".

    Biases reach past the limits of "swiglu_oai".
    """
    leading = tokens if isinstance(tokens, tuple) else (tokens,)
    first, total = shard or (0, experts)
    ids = torch.randint(-1 if shard else 0, total, (*leading, top_k + pad))
    ids[torch.rand(ids.shape) < hot] = first + 1
    weights = torch.rand(ids.shape).where((first <= ids) & (ids < first + experts), torch.nan)
    gate_up, down = (experts, 2 * width, hidden), (experts, hidden, width)
    return {
        "x": stored(t, *leading, hidden, fp8=fp8, pad=pad),
        "gate_up": stored(t, *gate_up, fp8=fp8, pad=pad, spread=max(hidden, 1)**-0.5),
        "down": stored(t, *down, fp8=fp8, pad=pad, spread=max(width, 1)**-0.5),
        "topk_ids": t.tensor(ids, index)[..., pad:],
        "topk_weights": t.tensor(weights, torch.float32)[..., pad:],
        "x_scale": x_scale(t, x, *leading, hidden),
        "gate_up_scale": w_scale(t, w, *gate_up),
        "down_scale": w_scale(t, w, *down),
        "act_scale": scale(t, act, 0.01, 1),  # The largest activations saturate.
        "first_expert": first,
        "num_experts": total,
        "shared_output": stored(t, *leading, hidden, pad=pad) if shared else None,
        "shared_gate": t.randn(*leading, 3, dtype=torch.float32)[..., 2:] if shared == "gated" else None,
        "activation": activation,
        "gate_up_bias": 4 * t.randn(*gate_up[:2]) if bias else None,
        "down_bias": 4 * t.randn(*down[:2], dtype=torch.float32) if bias else None,
        "out": t.nan(*leading, hidden + pad, dtype=out)[..., pad:],
    }


def real(values, scale):
    """Stored values times their scale, in float64. The scale's shape says how it applies."""
    values = values.double()
    if scale is None:
        return values
    scale = torch.as_tensor(scale, dtype=torch.float32, device=values.device).double()
    if scale.ndim < values.ndim:
        return values * scale.view(-1, *[1] * (values.ndim - 1))
    for axis, size in enumerate(values.shape):
        if scale.shape[axis] not in (1, size):
            scale = scale.index_select(axis, torch.arange(size, device=scale.device) // 128)
    return values * scale


def exact_linear(x, weight, bias=None, x_scale=None, w_scale=None, **_):
    return real(x, x_scale) @ real(weight, w_scale).T + (0 if bias is None else bias.double())


def exact_grouped_gemm(x, weight, offsets, counts=None, x_scale=None, w_scale=None, **_):
    """The result, and which of its rows are in a group."""
    x, weight, row = real(x, x_scale), real(weight, w_scale), torch.arange(len(x), device=x.device)
    result, used = x.new_zeros(len(x), weight.shape[1]), row < 0
    ends = offsets[1:] if counts is None else offsets[:-1] + counts
    for matrix, start, end in zip(weight, offsets, ends, strict=False):
        inside = (start <= row) & (row < end)
        result[inside], used = x[inside] @ matrix.T, used | inside
    return result, used


def exact_fused_moe(
    x, gate_up, down, topk_ids, topk_weights, x_scale=None, gate_up_scale=None, down_scale=None, act_scale=None,
    first_expert=0, shared_output=None, shared_gate=None, activation="silu", gate_up_bias=None, down_bias=None,
    dtype=torch.bfloat16, **_
):
    """The result, and how far from it the roundings that the contract allows can take each value.

    Those are an activation that lies within float32's error of the boundary between two codes, and
    goes to the other one; and rounding an expert's output to the result's `dtype`.
    """
    storage = FP8 if down.dtype == FP8 else x.dtype
    x = real(x, x_scale).reshape(-1, x.shape[-1])
    ids, weights = (y.reshape(len(x), y.shape[-1]) for y in (topk_ids, topk_weights.double()))
    result, slack = torch.zeros_like(x), torch.zeros_like(x)
    matrices = zip(real(gate_up, gate_up_scale), real(down, down_scale), strict=True)
    for expert, (first, second) in enumerate(matrices, first_expert):
        tokens, slots = torch.where(ids == expert)
        shifts = [0 if bias is None else bias[expert - first_expert] for bias in (gate_up_bias, down_bias)]
        gate, up = (x[tokens] @ first.T + shifts[0]).tensor_split(2, dim=1)
        a = ACTIVATIONS[activation](gate, up)
        error = 4e-6 * (a.abs() + gate.abs() + up.abs())  # gate and up are about 1 in size.
        low, nearest, high = _as_stored(a, error, storage, act_scale)
        output, weight = nearest @ second.T + shifts[1], weights[tokens, slots, None]
        doubt = (high - low) @ second.abs().T + torch.finfo(dtype).eps / 2 * output.abs()
        if storage == FP8 and x.is_cuda:  # FP8 tensor cores keep 14 bits of a sum's largest term.
            doubt += 2**-13 * (nearest.abs() @ second.abs().T)
        result.index_add_(0, tokens, weight * output)
        slack.index_add_(0, tokens, weight * doubt)
    if shared_output is not None:
        result += (shared_output * (1 if shared_gate is None else shared_gate.double().sigmoid())).reshape(x.shape)
    return result, slack


def _as_stored(a, error, dtype, scale):
    """What `a - error`, `a` and `a + error` stand for once they are stored."""
    if dtype != FP8:
        exact = dtype == torch.float32  # Its error is continuous, and the tolerance covers it.
        return [(a + side * error * (not exact)).to(dtype).double() for side in (-1, 0, 1)]
    if scale is None:
        scale = torch.empty_like(a)
        for block, target in zip(a.split(128, 1), scale.split(128, 1), strict=True):
            target[:] = (block.abs().amax(1, keepdim=True) / 448).clamp(min=2**-60)
    return [to_fp8((a + side * error) / scale).double() * scale for side in (-1, 0, 1)]


def assert_within(actual, expected, slack):
    """`assert_close`, for the part of the error that exceeds `slack`."""
    expected, slack = expected.view(actual.shape), slack.view(actual.shape)
    assert_close(actual, expected + (actual.double() - expected).clamp(-slack, slack).nan_to_num())


def assert_right(target, operator, kwargs):
    """Runs the call, and checks its result, that other rows and all inputs stay, and a repeat."""
    before = {name: x.double() for name, x in kwargs.items() if isinstance(x, torch.Tensor)}
    actual = target(operator, **kwargs)
    assert actual is kwargs.get("out", actual)
    if operator is warploom.linear:
        assert_close(actual, exact_linear(**kwargs))
    elif operator is warploom.grouped_gemm:
        expected, used = exact_grouped_gemm(**kwargs)
        assert_close(actual[used], expected[used])
        assert torch.equal(actual[~used].double(), before["out"][~used])
    else:
        assert_within(actual, *exact_fused_moe(**kwargs, dtype=actual.dtype))
    for name in before.keys() - {"out"}:
        after = kwargs[name].double()
        torch.testing.assert_close(after, before[name], rtol=0, atol=0, equal_nan=True)
    if actual.is_cuda or target.backend == "cpu":  # Their threads run in any order.
        first = actual.clone()
        assert torch.equal(target(operator, **kwargs), first)


BLOCKWISE = {"x": "block", "w": "block"}
RAGGED = [64, 0, 1, 0, 5, 67]

CASES = [
    *cases_of(
        warploom.linear, linear, fp8=((2, 3), 144, 272, "xw", BLOCKWISE), fp8_vector=(1, 144, 272, "xw", BLOCKWISE),
        fp8_weights=(7, 144, 272, "w", {"w": "block"}), fp8_weights_vector=(1, 16, 272, "w", {"w": "block"})
    ),
    *cases_of(warploom.linear, router, router=(7, 32, 1024)),
    *cases_of(
        warploom.grouped_gemm, grouped_gemm, plain=(RAGGED, 144, 80),
        counts=(RAGGED, 48, 16, {"counts": [0, 0, 1, 0, 4, 65], "index": torch.int64}),
        fp8=(RAGGED, 144, 272, "xw", BLOCKWISE), fp8_weights=([3, 0, 9], 144, 272, "w", {"w": "expert"})
    ),
    *cases_of(
        warploom.fused_moe, fused_moe, plain=(9, 2, 2, 144, 192),
        shard=((3, 3), 4, 2, 48, 16, {"shard": (2, 8), "shared": True}), fp8=(9, 2, 2, 144, 192, True, BLOCKWISE),
        biases=((3, 3), 4, 2, 48, 16, {"shard": (2, 8), "shared": "gated", "activation": "swiglu_oai", "bias": True}),
        fp8_static=(9, 4, 2, 48, 32, True, {"x": "one", "w": "expert", "act": "one"})
    ),
]
BY_NAME = {case.name: case for case in CASES}
