"""Draws the next token from each row of logits.

Every backend takes the largest `score + Gumbel noise` among the tokens that are kept, which is a draw from their
softmax. The kernels never sort: see `triton`.
"""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from warploom.ops.sample import reference
from warploom.ops.sample.processors import Processors
from warploom.ops.sample.reference import NO_TOKEN
from warploom.runtime.checks import FLOATS, INDICES, check_tensor, refuse_any, values_of
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator

__all__ = ["NO_TOKEN", "check_setting", "sample", "sample_step"]

MAX_VOCABULARY = 2**26  # Beyond it, the kernels' fixed-point sums would overflow.

# For each setting: what it may be, as words and as a test of a number or an array.
_RULES = {
    "temperature": ("a finite number from 0", lambda x: (x >= 0) & (x < math.inf)),
    "top_k": ("a whole number from 0", lambda x: x >= 0),
    "top_p": ("a number above 0, up to 1", lambda x: (x > 0) & (x <= 1)),
    "repetition_penalty": ("a finite number above 0", lambda x: (x > 0) & (x < math.inf)),
    "min_p": ("a number from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    "frequency_penalty": ("a number from -2 to 2", lambda x: abs(x) <= 2),
    "presence_penalty": ("a number from -2 to 2", lambda x: abs(x) <= 2),
    "logit_bias": ("a number from -100 to 100", lambda x: abs(x) <= 100),
}
_SETTINGS = ("temperature", "top_k", "top_p", "repetition_penalty")  # Those of `sample`, in the backends' order.

# The kernels read these as float32. A temperature may underflow: that small, it is greedy anyway.
_FLOAT32 = torch.finfo(torch.float32)
_SMALLEST = {"temperature": 0.0, "top_p": _FLOAT32.tiny, "repetition_penalty": _FLOAT32.tiny}


def check_setting(name: str, value: object, called: str = "") -> None:
    """Checks one value of a sampling setting, such as temperature.

    `called` is the argument's name, if the caller has another for it.
    """
    (expected, allows), called = _RULES[name], called or name
    if isinstance(value, bool):
        raise InputError(f"{called}: expected a number, got {value}")
    if not (isinstance(value, Integral if name == "top_k" else Real) and allows(value)):
        raise InputError(f"{called}: expected {expected}, got {value!r}")
    if name in _SMALLEST and not _SMALLEST[name] <= value <= _FLOAT32.max:  # type: ignore[operator]
        raise InputError(f"{called}: expected a number in float32's range, got {value!r}")


def _check_values(logits: Tensor, by_row: list[Tensor | None], *_: object) -> None:
    for name, values in zip(_SETTINGS, by_row, strict=True):
        if values is not None:
            _check_rows(name, values_of(values))


def _check_rows(name: str, values: Any) -> None:
    expected, allows = _RULES[name]
    wrong = ~allows(values) | (values < _SMALLEST.get(name, 0))
    refuse_any(name, wrong, lambda: f"expected {expected}, got {values[wrong][0].item()!r}")


_operator = Operator(reference.sample, writes=("out",), check_values=_check_values)


def sample(
    logits: Tensor, *, temperature: float | Tensor = 1.0, top_k: int | Tensor = 0, top_p: float | Tensor = 1.0,
    repetition_penalty: float | Tensor = 1.0, seen: Tensor | None = None, seeds: Tensor | None = None,
    offsets: Tensor | None = None, noise: Tensor | None = None
) -> Tensor:
    """int64 ids `[batch]`, after penalty, temperature, top-k and top-p, in that order.

    Each of those four is a number, or a tensor with one value a row.

    Args:
        logits: `[batch, vocabulary]`. A row that has a NaN, or nothing but -inf, gives -1.
        temperature: 0, or anything below 1e-6, is greedy; ties go to the lowest id.
        top_k: Keeps the k best, and any that tie with the last of them. 0 keeps all.
        top_p: Keeps the fewest best tokens whose share of what top-k left reaches p. Among equals, a lower id is the
            better.
        repetition_penalty: Divides the positive logits of `seen` tokens, multiplies the others.
        seen: bool `[batch, vocabulary]`. Only read. A penalty needs it.
        seeds: `[batch]`. A row's noise depends on its seed and offset alone, on any device. Without them it follows
            torch's generator, so each replay of a graph differs.
        offsets: `[batch]`, such as each row's position. Seeds need them: they must change from call to call, or the
            noise repeats.
        noise: float32 `[batch, vocabulary]` of Gumbel noise, used instead of seeds.
    """
    check_tensor("logits", logits, ("batch", "vocabulary"), FLOATS)
    (batch, vocabulary), device = logits.shape, logits.device
    if not 1 <= vocabulary <= MAX_VOCABULARY:
        raise InputError(f"logits: expected 1 to {MAX_VOCABULARY} columns, got {vocabulary}")
    given = (temperature, top_k, top_p, repetition_penalty)
    settings = [_setting(name, value, logits) for name, value in zip(_SETTINGS, given, strict=True)]
    if seen is not None:
        check_tensor("seen", seen, logits.shape, torch.bool, device)
    elif isinstance(repetition_penalty, Tensor) or repetition_penalty != 1:
        raise InputError("seen: expected the tokens that repetition_penalty applies to, got None")
    for name, counters in (("seeds", seeds), ("offsets", offsets)):
        if counters is not None:
            check_tensor(name, counters, (batch,), INDICES, device)
            if noise is not None:
                raise InputError(f"{name}: expected None, since noise is given")
    if seeds is not None and offsets is None:
        raise InputError("offsets: expected positions beside seeds, or each call draws the same noise")
    if noise is not None:
        check_tensor("noise", noise, logits.shape, torch.float32, device)
    elif seeds is None:
        seeds = torch.randint(2**62, (batch,), device=device)
    out = logits.new_empty(batch, dtype=torch.int64)
    by_row, for_all = [rows for rows, _ in settings], [number for _, number in settings]
    _operator(logits, by_row, for_all, seen, None, seeds, offsets, noise, [], out)
    return out


def sample_step(
    logits: Tensor, settings: list[Tensor], seen: Tensor, seen_rows: Tensor, seeds: Tensor, offsets: Tensor,
    processors: Processors | None = None
) -> Tensor:
    """`sample` of an engine's own tensors. The four settings are by row, and a row has `seen[seen_rows[row]]`."""
    out = logits.new_empty(len(logits), dtype=torch.int64)
    _operator(
        logits, settings, [0.0] * len(settings), seen, seen_rows, seeds, offsets, None, list(processors or ()), out
    )
    return out


def _setting(name: str, value: float | Tensor, logits: Tensor) -> tuple[Tensor | None, float]:
    """Its entries in the backends' two lists, `by_row` and `for_all`."""
    is_count = name == "top_k"
    if isinstance(value, Tensor):
        check_tensor(name, value, logits.shape[:1], INDICES if is_count else FLOATS, logits.device)
        return value if is_count else value.to(torch.float32), 0.0
    check_setting(name, value)
    return None, float(min(value, logits.shape[1]) if is_count else value)
