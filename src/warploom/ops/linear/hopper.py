"""`linear` on Hopper: a grouped product of one group. One row needs no tensor cores."""

from torch import Tensor

from warploom.ops.grouped_gemm import hopper
from warploom.ops.linear import matvec
from warploom.ops.linear.product import as_product
from warploom.runtime.gpu_kernel import dtypes_of, run_schedule


def declines(*arguments: Tensor) -> str | None:
    x, weight, *_ = product = as_product(*arguments)
    refusal = hopper.declines_x(x, weight, x.shape[0])
    return refusal or hopper.declines_weight(weight, product.w_scale)


def run(*arguments: Tensor) -> None:
    x, weight, *_ = product = as_product(*arguments)

    def launch(one_row: bool) -> None:
        if one_row:
            matvec.run(*arguments)
        else:
            hopper.multiply(product)

    key = (__name__, x.device, weight.shape, dtypes_of(*arguments))
    run_schedule(launch, x.shape[0] == 1, (True, False), key)
