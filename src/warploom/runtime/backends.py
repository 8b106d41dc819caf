"""Which backends exist, which devices each serves, and the override that forces one."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from warploom.runtime.device import gpu
from warploom.runtime.errors import InputError

BACKENDS = ("reference", "portable", "hopper", "cpu")

_forced: ContextVar[str | None] = ContextVar("backend", default=None)


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Runs this thread's operator calls on one backend. A call that it declines raises."""
    if name not in BACKENDS:
        raise InputError(f"backend: expected one of {', '.join(BACKENDS)}, got {name!r}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def forced_backend() -> str | None:
    return _forced.get()


def candidates(device: torch.device) -> tuple[str, ...]:
    """The backends that a call on this device may use, fastest first."""
    if forced := _forced.get():
        return (forced,)
    if device.type == "cpu":
        return ("cpu", "reference")
    if device.type == "cuda" and gpu(device).capability >= 80:
        return ("hopper", "portable")  # Never the reference unasked: it would hide a slowdown.
    return ("reference",)


def declines(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this backend runs no operator at all on such tensors, or None."""
    if name == "reference":
        return None
    if dtype == torch.float64:
        return "only the reference computes in float64"
    if name == "cpu":
        return None if device.type == "cpu" else f"it needs tensors on the CPU, not on {device}"
    if not _has_triton():
        return "Triton is not installed"
    if device.type != "cuda":
        interpreted = os.environ.get("TRITON_INTERPRET") == "1" and device.type == "cpu"
        runs = interpreted and name == "portable"  # Gluon has no interpreter.
        return None if runs else f"it needs tensors on a CUDA device, not on {device}"
    capability = gpu(device).capability
    if name == "hopper" and capability != 90:
        return f"it needs sm_90, not sm_{capability}"
    return None if capability >= 80 else f"it needs sm_80 or later, not sm_{capability}"


def declines_fp8(device: torch.device, arguments: tuple) -> str | None:
    """Why no Triton kernel can run on these, if one is FP8 and the GPU lacks FP8."""
    capability = gpu(device).capability
    if capability < 89 and any(getattr(argument, "dtype", None) == torch.float8_e4m3fn for argument in arguments):
        return f"FP8 needs sm_89 or later, not sm_{capability}"
    return None


def allows(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a call may use this backend. For calls that are no `Operator`."""
    return name in candidates(device) and declines(name, device, dtype) is None


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
