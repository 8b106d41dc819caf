"""The one form that every product reduces to, and all that a kernel sees."""

from typing import NamedTuple

import torch
from torch import Tensor

from warploom.quant.formats import BLOCK, Format, dequantize, format_of

NO_HINT = -1.0
MAX_UNSORTED_TOKENS = 4  # Of `Gemm.ids`. With 8, claiming tiles from the counter of a sort gains more than that costs.
NORM_PART = 64  # Columns that share a sum of squares: see `deferred_norm`.


class Gemm(NamedTuple):
    """`out[m] = x[m] @ weight[g].T` for each row m of each group g. Other rows are not written.

    A gated GEMM has gate rows and then up rows in its weights, and gives their `activation`, half as wide. If its `out`
    is FP8, there is an `out_scale`.
    """

    x: Tensor  # [rows, K]
    weight: Tensor  # [groups, N, K], as its format stores that.
    out: Tensor  # [M, N], or [M, N / 2] if gated. With split-K, a kernel gets float32 [splits, M, N].
    offsets: Tensor | None = None  # [groups + 1]. Without them, one group has all rows.
    counts: Tensor | None = None  # [groups]
    x_scale: Tensor | None = None  # [rows, 1 or K blocks], with any strides.
    w_scale: Tensor | None = None  # Its format's, with dense rows. FP8's is [groups, N or blocks, 1 or K blocks].
    bias: Tensor | None = None  # [N], or with offsets or ids a contiguous [groups, N].
    sources: Tensor | None = None  # [M] int32: row m reads x and x_scale at row sources[m].
    out_scale: Tensor | None = None  # [1] is given. [M, blocks of out's width] is computed.
    counter: Tensor | None = None  # [1] int32 scratch that holds 0. It saves a launch to clear one.
    gated: bool = False
    activation: str = "silu"
    rows_hint: float = NO_HINT  # A default computed from shapes would make torch.compile specialise on it.
    # Whether all but x, its scale and `out` are final before the launch ahead starts, and so may be read early.
    weights_ready: bool = False
    fast_accum: bool = False  # Whether FP8 tensor cores may keep a whole sum.
    # In place of offsets, for `sm90_mixed_gemm` only: a routing, [tokens, k]. Each pair has a row for every token,
    # in group `id - first_id` if there is one. A pair whose id an earlier token has too is passed over.
    ids: Tensor | None = None
    first_id: int = 0
    shares_x: bool = False  # Whether all those groups read the same rows of x, one for each token.
    # Only a model's fused products have these.
    norm: Tensor | None = None  # [K], the weight of an RMSNorm that x, one row, passes first.
    squares: Tensor | None = None  # [rows, K parts and padding]. x has passed an RMSNorm but for the division.
    eps: float = 0.0
    accumulate: bool = False  # Whether the result is added to what `out` holds.
    next_norm: Tensor | None = None  # [N], the weight of an RMSNorm that the new `out` starts to pass. That fills
    next_x: Tensor | None = None  # the next GEMM's x
    next_squares: Tensor | None = None  # and its `squares`,
    next_scale: float = 1.0  # both from `out` times this.

    @property
    def format(self) -> Format | None:
        return format_of(self.weight, self.w_scale)

    @property
    def is_dense(self) -> bool:
        return self.offsets is None and self.ids is None

    @property
    def defers_norm(self) -> bool:
        """Whether it is on either side of a `deferred_norm`."""
        return self.squares is not None or self.next_norm is not None

    @property
    def expected_rows(self) -> float:
        """A group's, on average over all groups."""
        return self.out.shape[-2] / max(self.weight.shape[0], 1) if self.rows_hint == NO_HINT else self.rows_hint

    @property
    def w_span(self) -> int:
        """The weights of a row that share 32 bits of scales, or 0 if all of them do."""
        if self.w_scale is None or (format := self.format) is None:
            return 0
        if format.bits == 4 and format.group_size:
            return format.group_size * (4 if self.w_scale.itemsize == 1 else 1)
        return BLOCK if weight_steps(self.w_scale, 0)[2] else 0

    @property
    def scale_words(self) -> Tensor | None:
        """`w_scale` as `[groups, N, words]` of 32 bits, if the weights have 4, and else as it is."""
        if self.w_scale is None or (format := self.format) is None or format.bits != 4:
            return self.w_scale
        words = self.w_scale.view(torch.int32)
        return words[..., 0] if words.ndim == 4 else words

    @property
    def x_span(self) -> int:
        return BLOCK if row_steps(self.x_scale)[1] else 0

    @property
    def computes_scale(self) -> bool:
        return self.out_scale is not None and self.out_scale.ndim == 2

    def for_kernels(self) -> "Gemm":
        """Itself, or with its weights dequantised if no kernel unpacks their format."""
        if (format := self.format) is None or format.has_kernels or self.w_scale is None:
            return self
        matrices = [dequantize(*matrix).to(self.x.dtype) for matrix in zip(self.weight, self.w_scale, strict=True)]
        return self._replace(weight=torch.stack(matrices), w_scale=None)


def row_steps(x_scale: Tensor | None) -> tuple[int, int]:
    """`(a, b)`: the scale of `x[m, k]` lies at `m * a + k // BLOCK * b`."""
    if x_scale is None:
        return 0, 0
    return x_scale.stride(0), x_scale.stride(1) if x_scale.shape[1] > 1 else 0


def weight_steps(w_scale: Tensor | None, height: int) -> tuple[int, int, int, int]:
    """`(a, b, c, s)`: that of `weight[g, n, k]` at `g * a + (n >> s) * b + k // BLOCK * c`."""
    if w_scale is None:
        return 0, 0, 0, 0
    group, row, block = w_scale.stride()[:3]
    shift = 0 if w_scale.shape[1] == height else BLOCK.bit_length() - 1
    return group, row, block if w_scale.shape[2] > 1 else 0, shift


def is_aligned(x: Tensor) -> bool:
    """Whether x can be copied 16 bytes at a time. Triton only sees multiples of 16 elements."""
    return x.data_ptr() % 16 == 0 and all(step > 0 and step % 16 == 0 for step in (*x.stride()[:-1], x.shape[-1]))
