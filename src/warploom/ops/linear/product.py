"""`linear` as a grouped product of one group."""

from torch import Tensor

from warploom.ops.grouped_gemm.product import Product


def as_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Tensor | None, w_scale: Tensor | None,
    out: Tensor,
) -> Product:  # fmt: skip
    w_scale = None if w_scale is None else w_scale[None]
    return Product(
        x, weight[None], out, x_scale=x_scale, w_scale=w_scale, bias=bias, expected_rows=x.shape[0]
    )
