"""A model's two tables: the embedding, and the head that gives logits. Ranks split both by tokens."""

import torch
from torch import Tensor

from warploom.layers import activation, products
from warploom.layers.norm import Residual
from warploom.layers.parameter import Parameter, Scope
from warploom.layers.shard import Cut, Part, Shard
from warploom.ops.rowwise import embed
from warploom.primitives.integers import cdiv
from warploom.quant.formats import BLOCK, INT8
from warploom.runtime.collectives import all_gather, all_reduce
from warploom.runtime.graph import between_kernels

_TOKEN_ALIGNMENT = 8


class Embedding:
    def __init__(self, table: Parameter, own: range, shard: Shard) -> None:
        self.table, self.own, self.shard = table, own, shard

    def __call__(self, ids: Tensor) -> Residual:
        table, own = self.table.value, self.own
        if self.shard.group is None:
            return Residual(embed(ids, table), self.shard)
        embedded = table.new_empty((len(ids), table.shape[1]))

        def look_up() -> None:
            """Zeros for the ids that another rank holds."""
            wanted = ids - own.start
            nearest = wanted.clamp(0, len(own) - 1)
            torch.index_select(table, 0, nearest, out=embedded)
            embedded.masked_fill_((nearest != wanted)[:, None], 0)

        between_kernels(look_up)
        all_reduce(embedded, self.shard.group)
        return Residual(embedded, self.shard)


class Head:
    cap: float | None = None  # With one, a logit is `cap * tanh(product)`.

    def __init__(self, weight: Parameter, tokens: list[range], shard: Shard) -> None:
        self.weight, self.tokens, self.shard = weight, tokens, shard

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        """Fills and returns `out`, float32 `[tokens, vocabulary]`, on every rank."""
        self._multiply(x, out)
        if cap := self.cap:
            between_kernels(lambda: out.tanh_().mul_(cap))
        return out

    def _multiply(self, x: Tensor, out: Tensor) -> Tensor:
        weight, group = self.weight, self.shard.group
        if group is None:
            if activation.runs_as_gemv(x):
                return products.gemv(weight, x, out=out)
            return products.linear(weight, x, out=out)
        own = out.new_empty((len(out), len(self.tokens[0])))
        products.linear(weight, x, out=own[:, :weight.shape[0]])
        all_gather(own, gathered := own.new_empty((len(self.tokens), *own.shape)), group)
        parts = [part[:, :len(span)] for part, span in zip(gathered, self.tokens, strict=True)]
        between_kernels(lambda: torch.cat(parts, dim=1, out=out))
        return out


def embedding_and_head(at: Scope, head_at: Scope, vocabulary: int, width: int, *, tied: bool,
                       gain: float = 1.0) -> tuple[Embedding, Head]:
    """Loading multiplies `gain` into the embedding.

    As in transformers, a tied pair may be stored under either name, and is untied if both are stored and differ. A head
    gets its own copy of an embedding that has a gain, or if loading quantises it. It then loses far more than any
    other matrix, so it is int8.
    """
    names, shard = list(dict.fromkeys((at.name(), head_at.name()))), at.shard
    at.optional.update(names)
    stored = [name for name in names if name in at.tensors]
    if tied and len(stored) == 2:
        pair = [at.tensors[name] for name in stored]
        tied = not any(each.encoding for each in pair) and torch.equal(*(each.read() for each in pair))
    table_name, head_name = [(stored or names)[0]] * 2 if tied else names

    encoding = at.encoding(head_name, (vocabulary, width))
    alignment = BLOCK if encoding and encoding.has_blocks else _TOKEN_ALIGNMENT
    size = cdiv(vocabulary, shard.ranks * alignment) * alignment
    if size * (shard.ranks - 1) >= vocabulary:
        raise shard.refusal(f"a vocabulary of {vocabulary} leaves the last one no tokens")
    tokens = [range(first, min(first + size, vocabulary)) for first in range(0, vocabulary, size)]

    part = Part((vocabulary, width), Cut(0, (tokens[shard.rank],)))
    weight = table = at.parameter({table_name: part})
    if not tied or gain != 1 or at.format:
        table.gain, table.reach = gain, 0.0
        weight = at.matrix({head_name: part}, at.format and INT8)
    return Embedding(table, tokens[shard.rank], shard), Head(weight, tokens, shard)
