"""Tensor parallelism: which rank this is, and its part of a stored tensor."""

from dataclasses import dataclass
from typing import NamedTuple

from torch.distributed import ProcessGroup

from warploom.ops.all_reduce_rms_norm.peers import PeerBuffers
from warploom.runtime.errors import InputError

Shape = tuple[int, ...]


class Cut(NamedTuple):
    """Of a stored tensor: these spans of one axis, joined."""

    axis: int
    spans: tuple[range, ...]

    def shape(self, whole: Shape) -> Shape:
        return (*whole[:self.axis], sum(map(len, self.spans)), *whole[self.axis + 1:])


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
