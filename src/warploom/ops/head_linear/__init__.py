"""A GEMM for each head, with a matrix of its own: how latent attention moves between heads and the latent."""

from torch import Tensor

from warploom.ops.head_linear import reference
from warploom.runtime.checks import FLOATS, MAX_KEY_DIM, check_head_dim, check_output, check_tensor
from warploom.runtime.operator import Operator

_operator = Operator(reference.head_linear, writes=("out",), is_listed=False)


def head_linear(x: Tensor, weight: Tensor, *, transposed: bool = False, out: Tensor | None = None) -> Tensor:
    """`x[:, h] @ weight[h].T` for each head h, summed in float32. Leading axes may have any strides.

    Args:
        x: `[tokens, heads, K]`, a float.
        weight: `[heads, N, K]`, in x's dtype.
        transposed: Whether the weight is `[heads, K, N]` instead.
        out: `[tokens, heads, N]`, filled and returned. It must not overlap an input.
    """
    check_tensor("x", x, ("tokens", "heads", "K"), FLOATS)
    check_head_dim("x", x, MAX_KEY_DIM)
    tokens, heads, size_k = x.shape
    check_tensor("weight", weight, (heads, size_k, "N") if transposed else (heads, "N", size_k), x.dtype, x.device)
    shape = tokens, heads, weight.shape[2 if transposed else 1]
    if out is None:
        out = x.new_empty(shape)
    check_output("out", out, shape, x.dtype, x.device)
    _operator(x, weight, transposed, out)
    return out
