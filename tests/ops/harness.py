"""What operator tests share: where a backend runs, random inputs, and the one tolerance."""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import warploom
from tests.ops import hopper_limits

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Target(NamedTuple):
    """A backend at one precision, and a maker of inputs for it."""

    backend: str
    device: str
    dtype: torch.dtype

    def __str__(self):
        return f"{self.backend}-{str(self.dtype).removeprefix('torch.')}"

    def __call__(self, operator, *args, **kwargs):
        with warploom.backend(self.backend):
            try:
                return operator(*args, **kwargs)
            except warploom.BackendError as error:
                if self.backend == "hopper" and hopper_limits.is_expected(str(error)):
                    pytest.skip(str(error))  # Such a call falls to the portable backend.
                raise

    def randn(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def nan(self, *shape, dtype=None):
        return torch.full(shape, torch.nan, device=self.device, dtype=dtype or self.dtype)

    def tensor(self, values, dtype=torch.int32):
        return torch.as_tensor(values, dtype=dtype).to(self.device)


EXACT = Target("reference", "cpu", torch.float64)


def targets(*dtypes, backends=("reference", "cpu", "portable")):
    """Parametrises `target`."""
    no_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
    params = []
    for backend in backends:
        for dtype in dtypes or (torch.bfloat16, torch.float16, torch.float32):
            is_triton = backend in ("portable", "hopper")
            marks = [no_triton] * is_triton + [pytest.mark.hopper] * (backend == "hopper")
            target = Target(backend, TRITON_DEVICE if is_triton else "cpu", dtype)
            params.append(pytest.param(target, id=str(target), marks=marks))
    return pytest.mark.parametrize("target", params)


class Case(NamedTuple):
    name: str
    operator: Callable
    make: Callable

    def __str__(self):
        return self.name


def cases_of(operator, make, **variants):
    """A case for each variant: `make`'s arguments, with any keywords in a last dict."""
    return [
        Case(f"{operator.__name__}-{name}", operator, functools.partial(_call, make, arguments))
        for name, arguments in variants.items()
    ]


def _call(make, arguments, target):
    *args, last = arguments
    return make(target, *args, **last) if isinstance(last, dict) else make(target, *arguments)


def in_float64(kwargs):
    """Copies of the arguments on the CPU, for the reference. `cos_sin` and `sinks` stay narrow."""
    def convert(name, value):
        if not isinstance(value, torch.Tensor):
            return value
        widen = value.is_floating_point() and name not in ("cos_sin", "sinks")
        return value.to("cpu", torch.float64 if widen else value.dtype, copy=True)

    return {name: convert(name, value) for name, value in kwargs.items()}


def dequantized(kwargs):
    """Attention's float64 arguments, with each scale multiplied into its tensor."""
    kwargs = dict(kwargs)
    for letter in "qkv":
        if (scale := kwargs.pop(f"{letter}_scale", None)) is not None:
            name = letter if letter in kwargs else f"{letter}_cache"
            kwargs[name] = kwargs[name] * torch.as_tensor(scale, dtype=torch.float64)[..., None]
    return kwargs


def traced(function, device, dynamic=True):
    """Compiled afresh as one graph. On the CPU, generating code would only cost time."""
    torch.compiler.reset()
    compiler = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend=compiler)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_close(actual, expected):
    """Bounds the largest and the RMS error by the precision of `actual`'s dtype.

    Rounding once costs up to half a unit. float32 results get a wider unit, since there the error
    of the float32 sums themselves shows. NaN and infinities must match exactly.
    """
    unit = max(torch.finfo(actual.dtype).eps, 1e-5)
    assert actual.shape == expected.shape
    actual, expected = actual.cpu().double(), expected.cpu().double()
    finite = expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
    if not finite.any():
        return
    error, size = (actual - expected).where(finite, 0), expected.where(finite, 0)
    rms = size[finite].square().mean().sqrt()
    typical = size.square().mean(-1, keepdim=True).sqrt().maximum(rms)
    assert (error.abs() <= unit * (size.abs() + typical)).all(), error.abs().max()
    assert error[finite].square().mean().sqrt() <= unit / 2 * rms


def assert_matches_reference(target, operator, kwargs):
    """Compares the results, and every argument afterwards, with the float64 reference."""
    exact = in_float64(kwargs)
    is_attention = operator in (warploom.attention, warploom.paged_attention)
    with warploom.backend("reference"):
        expected = operator(**(dequantized(exact) if is_attention else exact))
    actual = target(operator, **kwargs)
    if isinstance(actual, torch.Tensor):
        actual, expected = (actual,), (expected,)
    for result, wanted in zip(actual, expected, strict=True):
        assert_close(result, wanted)
    for name, argument in kwargs.items():
        if name in ("out", "residual") or (operator is warploom.rope_store_kv and "cache" in name):
            assert_close(argument, exact[name])
        elif isinstance(argument, torch.Tensor):
            after = argument.cpu().to(exact[name].dtype)
            torch.testing.assert_close(after, exact[name], rtol=0, atol=0, equal_nan=True)
