"""All that a backend of `sparse_attention` sees.

An edge from column j to row i has a score and a value. With `e = edge_weight @ edge_attr`, or 0 without those:

    DOT     scale * q_i . (k_j + e) + bias                  v_j + e
    GAT     leaky_relu(q_att . q_i + att . k_j + bias)      k_j
    GATV2   att . leaky_relu(q_i + k_j + e)                 k_j

The last two are *additive*, and their `scale` is LeakyReLU's negative slope. Since `leaky_relu(z)` is z times its slope
at z, their gradients follow from sums that leave `att` out. A node's sum times `att` is the gradient of its q or k. The
same sum times its q or k is its share of the gradient of `att`.

Dropout is the same on every backend, and in both passes. Head h of edge e gets output number `e * heads + h` of the
SplitMix64 stream that starts at the seed. It is dropped if the top `DROPOUT_BITS` bits of that are below `threshold`.
"""

from typing import NamedTuple

from torch import Tensor

DOT, GAT, GATV2 = range(3)
DROPOUT_BITS = 24

# What a layout of the edges lives as long as: one pass, a call and its backward pass, or the mask that they are from.
PASS, CALL, MASK = range(3)


class Call(NamedTuple):
    """The forward pass's arguments. "Wide" is float32, or float64 if q is that, and contiguous."""

    q: Tensor  # [rows, H, D]. Wide for DOT with edge features, as k and v then are.
    k: Tensor  # [columns, H, D]
    v: Tensor | None  # [columns, H, Dv], for DOT.
    bias: Tensor | None  # [num_edges, H], in q's dtype or float32.
    att: Tensor | None  # Wide [1, H, D], for the additive scores.
    q_att: Tensor | None  # The same, for GAT.
    edge_attr: Tensor | None  # Wide [num_edges, F], not for GAT.
    edge_weight: Tensor | None  # Wide [H * D, F]
    # [2, E]: each edge's column, then its row. A mask's are int32, in range, and never changed. Others are int64.
    edges: Tensor
    seed: Tensor | None  # int64 [1]. None without dropout.
    score: int
    scale: float
    dropout: float
    loops: int  # If not 0, edges from a node to itself are left out, and edge E + i is a self-loop of node i < loops.
    lifetime: int
    # Contiguous, and the first two are read again by the backward pass.
    out: Tensor  # [rows, H, Dv], in q's dtype. For the backward pass it must be float32 at least.
    lse: Tensor  # [rows, H]: log2 of each softmax's sum, or any finite number if that is 0.
    scores: Tensor | None  # Wide [num_edges, H], if they are wanted.
    # For the caller, where `out` is kept or lacks a term: `out + addend` in q's dtype, with any shape of that size.
    result: Tensor | None = None
    addend: Tensor | None = None  # float32 and contiguous: like `out`, or `[H * Dv]`.

    @property
    def shape(self) -> tuple[int, int]:
        return self.q.shape[0], self.k.shape[0]

    @property
    def num_edges(self) -> int:
        return self.edges.shape[1] + self.loops

    @property
    def values(self) -> Tensor:
        return self.k if self.v is None else self.v

    @property
    def threshold(self) -> int:
        return round(self.dropout * 2**DROPOUT_BITS)

    @property
    def gain(self) -> float:
        """What multiplies the weights that dropout keeps."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Gradients(NamedTuple):
    """The other arguments of the backward pass. It reads the first two, and fills the contiguous rest."""

    out_grad: Tensor  # In q's dtype.
    scores_grad: Tensor | None
    q_grad: Tensor
    k_grad: Tensor
    v_grad: Tensor | None
    bias_grad: Tensor | None  # None if it is not wanted. With `loops` it starts as zeros.
    att_grad: Tensor | None
    q_att_grad: Tensor | None
    edge_attr_grad: Tensor | None  # None if it is not wanted. It starts as zeros.
    edge_weight_grad: Tensor | None


# Both in one flat tuple, as torch.compile needs them.
Backward = NamedTuple("Backward", [*Call.__annotations__.items(), *Gradients.__annotations__.items()])  # type: ignore


def split(args: tuple) -> tuple[Call, Gradients]:
    return Call._make(args[:len(Call._fields)]), Gradients._make(args[len(Call._fields):])
