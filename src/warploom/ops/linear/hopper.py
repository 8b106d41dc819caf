"""`linear` on Hopper: a grouped product of one group, or a kernel for very few rows."""

import torch
from torch import Tensor

from warploom.ops.grouped_gemm import hopper
from warploom.ops.grouped_gemm.weights import INTEGERS
from warploom.ops.linear import few_rows, many_rows
from warploom.ops.linear.matvec import portable as one_row
from warploom.ops.linear.product import as_product
from warploom.ops.linear.rows import run_rows
from warploom.runtime.checks import FP8


def declines(*arguments: Tensor) -> str | None:
    x, weight, *_ = product = as_product(*arguments)
    if weight.dtype in INTEGERS:
        return few_rows.declines(x, weight[0])
    if weight.dtype == FP8 and x.dtype == torch.bfloat16:
        return many_rows.declines(product)
    refusal = hopper.declines_x(x, weight, x.shape[0])
    return refusal or hopper.declines_weight(weight, product.w_scale)


def run(*arguments: Tensor) -> None:
    x, weight, *_ = arguments
    multiply = hopper.multiply if weight.dtype == x.dtype else many_rows.multiply
    if weight.dtype in INTEGERS:
        run_rows(few_rows.MAX_ROWS, few_rows.launch, multiply, arguments)
    else:
        run_rows(1, one_row.launch, multiply, arguments)
