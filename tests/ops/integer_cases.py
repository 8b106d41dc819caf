"""Inputs with int8 and 4-bit weights, for the three products."""

import torch

import warploom
from tests.ops import gemm_cases
from tests.ops.harness import assert_close
from warploom import QuantizedWeight

# By a test's id, the arguments of `quantize_weight`.
FORMATS = {
    "int8": {"format": "int8"},
    "int8_128": {"format": "int8", "group_size": 128},
    "int4": {"format": "int4"},
    **{f"int4_{size}": {"format": "int4", "group_size": size}
       for size in (64, 128)},
    **{f"zeros_{size}": {"format": "int4", "group_size": size, "zero_points": True}
       for size in (32, 64, 128)},
    "mxfp4": {"format": "mxfp4"},
}


def group_size(format):
    return FORMATS.get(format, {}).get("group_size", 32)


def fitted(format, depth):
    """Rounded up to whole groups, if those are above 32."""
    return depth if group_size(format) == 32 else depth + -depth % group_size(format)


def real(weight):
    """The float64 values that it stands for, as the manual describes them."""
    stored, scale = weight
    if stored.dtype != torch.uint8:
        in_groups = stored.dtype == torch.int8 and scale.shape[-1] != 1
        return stored.double() * (scale.repeat_interleave(128, -1) if in_groups else scale)
    k = torch.arange(2 * stored.shape[-1], device=stored.device)
    nibbles = (stored[..., k // 32 * 16 + k % 16] >> (k % 32 // 16 * 4) & 15).double()
    if scale.dtype == torch.uint8:
        sign, exponent, fraction = (-1)**(nibbles // 8), nibbles % 8 // 2, nibbles % 2 / 2
        values = sign * torch.where(exponent == 0, fraction, (1 + fraction) * 2**(exponent - 1))
        byte = scale[..., k // 32].double()
        return values * torch.where(byte == 255, torch.nan, 2**(byte - 127))
    group = k * scale.shape[stored.ndim - 1] // max(len(k), 1)
    if scale.dtype == torch.int32:
        word = scale[..., group]
        return (nibbles - word % 16) * (word - word % 16).view(torch.float32).double()
    return nibbles * scale[..., group, 0].double() + scale[..., group, 1].double()


def weight_like(plain, format):
    """Random codes. The real values of 4 bits are exact in 16, so rounding them loses nothing."""
    (*rows, depth), device = plain.shape, plain.device
    exponent = -(6 + depth.bit_length() // 2)
    unit = 2.0**exponent
    if format in ("int8", "int8_128"):
        groups = 1 if format == "int8" else depth // 128
        stored = torch.randint(-128, 128, plain.shape, dtype=torch.int8, device=device)
        return QuantizedWeight(stored, unit * (0.5 + torch.rand(*rows, groups, device=device)))
    stored = torch.randint(256, (*rows, depth // 2), dtype=torch.uint8, device=device)
    step = torch.randint(1, 16, (*rows, depth // group_size(format)), device=device)
    if format == "mxfp4":  # The padding is NaN.
        scale = torch.nn.functional.pad(127 + exponent + 2 + step % 4, (0, -step.shape[-1] % 4), value=255)
        return QuantizedWeight(stored, scale.byte())
    if FORMATS[format].get("zero_points"):
        return QuantizedWeight(stored, (step * unit).view(torch.int32) + torch.randint_like(step, 16).int())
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
