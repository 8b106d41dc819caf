"""Inputs with int8 and int4 weights, for the three products."""

import torch

import warploom
from tests.ops import gemm_cases
from tests.ops.harness import assert_close
from warploom import QuantizedWeight


def real(weight):
    """The float64 values that it stands for, as the manual describes them."""
    stored, scale = weight
    if stored.dtype != torch.uint8:
        return stored.double() * scale
    k = torch.arange(2 * stored.shape[-1], device=stored.device)
    nibbles = stored[..., k // 32 * 16 + k % 16] >> (k % 32 // 16 * 4) & 15
    return nibbles * scale[..., k // 32, 0].double() + scale[..., k // 32, 1].double()


def weight_like(plain, format):
    """Random codes. int4's real values are exact in 16 bits, so rounding them loses nothing."""
    (*rows, depth), device = plain.shape, plain.device
    unit = 2.0**-(6 + depth.bit_length() // 2)
    if format == "int8":
        stored = torch.randint(-128, 128, plain.shape, dtype=torch.int8, device=device)
        return QuantizedWeight(stored, unit * (0.5 + torch.rand(*rows, 1, device=device)))
    stored = torch.randint(256, (*rows, depth // 2), dtype=torch.uint8, device=device)
    step = torch.randint(1, 16, (*rows, depth // 32), device=device)
    offset = -7 * step - torch.randint_like(step, 16)
    return QuantizedWeight(stored, (torch.stack([step, offset], -1) * unit).bfloat16())


def with_integers(kwargs, format):
    """The arguments of a call from `gemm_cases`, with other weights."""
    names = [name for name in ("weight", "gate_up", "down") if name in kwargs]
    return kwargs | {name: weight_like(kwargs[name], format) for name in names}


def check(target, format, operator, *args, **options):
    """Runs the call that `gemm_cases` makes of these arguments, against the plainest formula."""
    make = getattr(gemm_cases, operator.__name__)
    kwargs = with_integers(make(target, *args, **options), format)
    exact = {name: real(x) if isinstance(x, QuantizedWeight) else x for name, x in kwargs.items()}
    before = kwargs["out"].clone()
    actual = target(operator, **kwargs)
    if operator is warploom.linear:
        assert_close(actual, gemm_cases.exact_linear(**exact))
    elif operator is warploom.grouped_gemm:
        expected, used = gemm_cases.exact_grouped_gemm(**exact)
        assert_close(actual[used], expected[used])
        assert torch.equal(actual[~used], before[~used])
    else:
        gemm_cases.assert_within(actual, *gemm_cases.exact_fused_moe(**exact, dtype=actual.dtype))
