"""Tensor parallelism: which rank this is, and its part of a stored tensor."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from warploom.ops.all_reduce_rms_norm.peers import PeerBuffers
from warploom.runtime.errors import InputError

Shape = tuple[int, ...]


class Cut(NamedTuple):
    """Of a stored tensor: these spans of one axis, joined."""

    axis: int
    spans: tuple[range, ...]
    order: Tensor | None = None  # A matrix's or a vector's axis is put in this order first.

    def shape(self, whole: Shape) -> Shape:
        return (*whole[:self.axis], sum(map(len, self.spans)), *whole[self.axis + 1:])

    def take(self, whole: Tensor) -> Tensor:
        if self.order is not None:
            picked = torch.cat([self.order[span.start:span.stop] for span in self.spans]).to(whole.device)
            # Between columns, `gather` is several times as quick as indexing.
            return whole.gather(1, picked.expand(len(whole), -1)) if self.axis == 1 else whole[picked]
        pieces = [whole.narrow(self.axis, span.start, len(span)) for span in self.spans]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.axis)


class Part(NamedTuple):
    """A stored tensor's shape, and what this rank takes of it."""

    whole: Shape
    cut: Cut | None = None

    @property
    def shape(self) -> Shape:
        return self.whole if self.cut is None else self.cut.shape(self.whole)

    @property
    def is_reordered(self) -> bool:
        return self.cut is not None and self.cut.order is not None

    @property
    def is_whole(self) -> bool:
        """Whether it takes all, in the stored order."""
        if self.cut is None:
            return True
        starts, stops = [span.start for span in self.cut.spans], [span.stop for span in self.cut.spans]
        return not self.is_reordered and [0, *stops] == [*starts, self.whole[self.cut.axis]]

    def spans(self, axis: int) -> tuple[range, ...]:
        return self.cut.spans if self.cut is not None and self.cut.axis == axis else (range(self.whole[axis]),)

    def take_columns(self, rows: Tensor) -> Tensor:
        """Of a matrix's whole rows."""
        return self.cut.take(rows) if self.cut is not None and self.cut.axis == 1 else rows

    def columns(self) -> Tensor:
        """Where each of its own lies in the stored matrix."""
        return self.take_columns(torch.arange(self.whole[-1])[None])[0]


@dataclass
class Shard:
    """A model's layers share one. Its ranks connect once all have loaded, and until then there is no `group`."""

    rank: int = 0
    ranks: int = 1
    group: ProcessGroup | None = None
    peers: PeerBuffers | None = None

    def span(self, count: int, what: str) -> range:
        """This rank's equal part."""
        if count % self.ranks:
            raise self.refusal(f"they do not divide the {count:,} {what}")
        return range(self.rank * count // self.ranks, (self.rank + 1) * count // self.ranks)

    def refusal(self, reason: str) -> InputError:
        return InputError(f"tensor_parallel: {self.ranks} ranks cannot share this model: {reason}")
