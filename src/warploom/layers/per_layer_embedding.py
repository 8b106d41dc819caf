"""Gemma 4's per-layer embeddings (PLE): a token brings each layer a short input of its own.

An input is `(norm(projection(embedding)) + table[id] * sqrt(dim)) / sqrt(2)`. Here it is divided by `sqrt(dim / 2)`, so
that the table stays as it is stored. A norm follows the product that reads it, and only its epsilon has to know.
"""

from torch import Tensor

from warploom.layers.embedding import Embedding
from warploom.layers.linear import ColumnParallelLinear, RowParallelLinear
from warploom.layers.norm import PostNormed, Residual, RMSNorm
from warploom.layers.parameter import Scope
from warploom.layers.shard import Cut, Part
from warploom.ops.rowwise import activation_mul


class PerLayerEmbedding:
    """Ranks split its table as they do the embedding: each has its `own` tokens. All have the rest whole."""
    def __init__(self, at: Scope, vocabulary: int, own: range, width: int, layers: int, dim: int, eps: float) -> None:
        self.dim, whole = dim, at.replicated()
        table = at.parameter(
            {at.name("embed_tokens_per_layer.weight"): Part((vocabulary, layers * dim), Cut(0, (own,)))}
        )
        table.reach = 0.0
        self.embedding = Embedding(table, own, at.shard)
        self.projection = _whole_linear(whole, "per_layer_model_projection", width, layers * dim)
        self.norm = RMSNorm(whole / "per_layer_projection_norm", dim, eps, dim**-0.5)

    def __call__(self, ids: Tensor, embedded: Tensor) -> Tensor:
        """`[tokens, layers, dim]`. `embedded` has yet to be multiplied by the root of its width."""
        projected = self.norm.after(self.projection(embedded).view(-1, self.dim))
        inputs = self.embedding(ids).stream
        projected.with_norm(inputs.view(-1, self.dim), None, 0.0)
        return inputs.unflatten(1, (-1, self.dim))


class PerLayerInput:
    """The block in which the stream gates a layer's input. It is whole on every rank."""
    def __init__(self, at: Scope, width: int, dim: int, eps: float) -> None:
        at = at.replicated()
        self.gate = _whole_linear(at, "per_layer_input_gate", width, dim)
        self.projection = RowParallelLinear(at / "per_layer_projection", width, dim, range(dim), bias=False)
        self.norm = RMSNorm(at / "post_per_layer_input_norm", width, eps * 2 / dim)

    def __call__(self, x: Residual, own_input: Tensor) -> PostNormed:
        return self.norm.after(self.projection(activation_mul(self.gate(x.read()), own_input, "gelu_tanh")))


def _whole_linear(at: Scope, module: str, inputs: int, outputs: int) -> ColumnParallelLinear:
    return ColumnParallelLinear(at, {module: (outputs, [range(outputs)])}, inputs, bias=False)
