"""Products of groups of rows, each with a weight matrix of its own."""

import math
from typing import Any

from torch import Tensor

from warploom.ops.grouped_gemm import reference
from warploom.ops.grouped_gemm.dtypes import OPERANDS, make_result
from warploom.ops.grouped_gemm.scales import Scale, scale_of_rows
from warploom.ops.grouped_gemm.weights import Weight, checked_scale, checked_weight, unpacks
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import FP8, INDICES, check_range, check_tensor, refuse_any, values_of
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned

_NO_HINT = -1.0


def _check_values(
    x: Tensor, weight: Tensor, offsets: Tensor, counts: Tensor | None, *_: Any
) -> None:
    check_range("offsets", offsets, 0, x.shape[0])
    values = values_of(offsets)
    sizes = values[1:] - values[:-1]
    refuse_any("offsets", sizes < 0, lambda: f"expected offsets that never fall, got {values}")
    if counts is not None:
        used = values_of(counts)
        wrong = (used < 0) | (used > sizes)
        refuse_any(
            "counts",
            wrong,
            lambda: (
                f"expected 0 to {sizes[wrong][0]} rows in group {wrong.argmax()}, "
                f"got {used[wrong][0]}"
            ),
        )


class _GroupedGemm(Operator):
    """Fills in the default hint behind torch.compile, which would specialise on its value."""

    def _run(self, first: Tensor, *rest: Any) -> None:
        weight, *others, expected_rows, out = rest
        if expected_rows == _NO_HINT:
            expected_rows = first.shape[0] / max(weight.shape[0], 1)
        super()._run(first, weight, *others, expected_rows, out)


_operator = _GroupedGemm(reference.run, writes=("out",), check_values=_check_values)


@unpacks(weight="w_scale")
@forward_only
@planned
def grouped_gemm(
    x: Tensor,
    weight: Weight,
    offsets: Tensor,
    *,
    counts: Tensor | None = None,
    x_scale: Scale = None,
    w_scale: Scale = None,
    expected_rows: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x[m] @ weight[g].T` for each row m of each group g, summed in float32: `[M, N]`.

    A row in no group is not written: it keeps its value in a given `out`, and holds anything in a
    new one. What x and x_scale hold in such a row does not matter.

    Args:
        x: `[M, K]`, a float or FP8. The result has its dtype, or is bfloat16 if x is FP8.
        weight: `[E, N, K]`, in x's dtype or FP8, or from `quantize_weight`. A float x is not
            quantised, and int8 and int4 need one.
        offsets: `[E + 1]`. Group g has rows `offsets[g]` to `offsets[g + 1] - 1`. They never fall,
            and lie from 0 to M.
        counts: `[E]`. Group g uses only its first `counts[g]` rows.
        x_scale: Of an FP8 x: one value, `[M, 1]`, or `[M, K / 128]`. None stands for 1.
        w_scale: Of FP8 weights: one value, `[E]`, `[E, N, 1]`, `[E, N / 128, K / 128]` or
            `[E, N, K / 128]`. Block counts round up. None stands for 1.
        expected_rows: The mean rows of a group, by default `M / E`. It only chooses a schedule.
        out: `[M, N]`, filled and returned. It may be float32, or float16 if x is FP8. It must not
            overlap an input.
    """
    check_tensor("x", x, ("M", "K"), OPERANDS)
    weight = checked_weight("weight", weight, ("E", "N"), x.shape[1], (x.dtype, FP8), x)
    groups, columns, _ = weight.shape
    check_tensor("offsets", offsets, (groups + 1,), INDICES, x.device)
    if counts is not None:
        check_tensor("counts", counts, (groups,), INDICES, x.device)
    x_scale = scale_of_rows(x_scale, x)
    w_scale = checked_scale("w_scale", w_scale, "weight", weight)
    if expected_rows is None:
        expected_rows = _NO_HINT
    elif not (isinstance(expected_rows, int | float) and 0 <= expected_rows < math.inf):
        raise InputError(f"expected_rows: expected a number from 0, or None, got {expected_rows!r}")
    out = make_result(out, (x.shape[0], columns), x.dtype, x)
    if out is x:
        raise InputError("out: expected a tensor of its own, got one of the inputs")
    _operator(x, weight, offsets, counts, x_scale, w_scale, float(expected_rows), out)
    return out
