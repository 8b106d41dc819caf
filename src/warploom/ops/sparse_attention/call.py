"""All that a backend of `sparse_attention` sees.

Dropout is the same on every backend, and in both passes. Head h of edge e gets output number `e * heads + h` of the
SplitMix64 stream that starts at the seed. It is dropped if the top `DROPOUT_BITS` bits of that are below `threshold`.
"""

from typing import NamedTuple

from torch import Tensor

DROPOUT_BITS = 24


class Call(NamedTuple):
    """The forward pass's arguments. Those of the backward pass start with the same."""

    q: Tensor  # [rows, H, D]
    k: Tensor  # [columns, H, D]
    v: Tensor  # [columns, H, Dv]
    edges: Tensor  # int32 [2, E]: each edge's column, then its row. In range, and never changed.
    bias: Tensor | None  # [E, H], in q's dtype or float32.
    seed: Tensor | None  # int64 [1]. None without dropout.
    scale: float
    dropout: float
    # Contiguous, and read again by `backward`.
    out: Tensor  # [rows, H, Dv], in q's dtype. For `backward` it must be float32 at least.
    lse: Tensor  # [rows, H]: log2 of each softmax's sum, or any finite number if that is 0.

    @property
    def shape(self) -> tuple[int, int]:
        return self.q.shape[0], self.k.shape[0]

    @property
    def threshold(self) -> int:
        return round(self.dropout * 2**DROPOUT_BITS)

    @property
    def gain(self) -> float:
        """What multiplies the weights that dropout keeps."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    @property
    def has_edge_terms(self) -> bool:
        """Whether a kernel must know each edge's number."""
        return self.bias is not None or self.seed is not None


class Gradients(NamedTuple):
    """The other arguments of `backward`. It reads the first, and fills the contiguous rest."""

    out: Tensor  # In q's dtype.
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None  # None if it is not wanted.


def split(args: tuple) -> tuple[Call, Gradients]:
    """`backward`'s arguments, by name."""
    return Call(*args[:len(Call._fields)]), Gradients(*args[len(Call._fields):])
