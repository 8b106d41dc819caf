"""A model's two tables: the embedding, and the head that gives logits. Ranks split both by tokens."""

import torch
from torch import Tensor

from warploom.layers.norm import Residual, fuses
from warploom.layers.parameter import Parameter, Part, Scope
from warploom.layers.shard import Cut, Shard
from warploom.ops.gemm import fused_gemv, linear
from warploom.ops.rowwise import embed
from warploom.primitives.integers import cdiv
from warploom.quant.formats import BLOCK, E4M3, INT8
from warploom.runtime.checks import FP8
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
    def __init__(self, weight: Parameter, tokens: list[range], shard: Shard) -> None:
        self.weight, self.tokens, self.shard = weight, tokens, shard

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        """Fills and returns `out`, float32 `[tokens, vocabulary]`, on every rank."""
        weight, scale, group = self.weight.value, self.weight.scale, self.shard.group
        if group is None:
            gemm = fused_gemv if fuses(x) else linear
            return gemm(x, weight, w_scale=scale, out=out)
        own = out.new_empty((len(out), len(self.tokens[0])))
        linear(x, weight, w_scale=scale, out=own[:, :len(weight)])
        all_gather(own, gathered := own.new_empty((len(self.tokens), *own.shape)), group)
        parts = [part[:, :len(span)] for part, span in zip(gathered, self.tokens, strict=True)]
        between_kernels(lambda: torch.cat(parts, dim=1, out=out))
        return out


def embedding_and_head(at: Scope, head_at: Scope, vocabulary: int, width: int, *, tied: bool,
                       gain: float = 1.0) -> tuple[Embedding, Head]:
    """Loading multiplies `gain` into the embedding.

    As in transformers, a tied pair may be stored under either name, and is untied if both are stored and differ. A head
    gets its own copy of an embedding that has a gain, or if it is quantised. It then loses far more than any other
    matrix, so it is int8.
    """
    names, shard = list(dict.fromkeys((at.name(), head_at.name()))), at.shard
    at.optional.update(names)
    stored = [name for name in names if name in at.tensors]
    if tied and len(stored) == 2:
        tied = FP8 not in at.stored_dtypes(stored) and torch.equal(*(at.tensors[name].read() for name in stored))
    table_name, head_name = [(stored or names)[0]] * 2 if tied else names

    is_fp8 = at.stored_dtypes([head_name]) == {FP8}
    alignment = BLOCK if is_fp8 else _TOKEN_ALIGNMENT
    size = cdiv(vocabulary, shard.ranks * alignment) * alignment
    if size * (shard.ranks - 1) >= vocabulary:
        raise shard.refusal(f"a vocabulary of {vocabulary} leaves the last one no tokens")
    tokens = [range(first, min(first + size, vocabulary)) for first in range(0, vocabulary, size)]

    part = Part((vocabulary, width), Cut(0, (tokens[shard.rank],)))
    weight = table = at.parameter({table_name: part})
    if not tied or gain != 1 or at.format:
        table.gain, table.reach = gain, 0.0
        weight = at.matrix({head_name: part}, at.format and (E4M3 if at.format is E4M3 and is_fp8 else INT8))
    return Embedding(table, tokens[shard.rank], shard), Head(weight, tokens, shard)
