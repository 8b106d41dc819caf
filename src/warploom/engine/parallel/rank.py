"""What every rank does: it loads its shard, joins the others, and runs steps."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.engine.limits import Limits, Wishes
from warploom.engine.parallel.link import Link
from warploom.engine.runner import Runner
from warploom.engine.step import Inputs, Shape
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.loading import load_decoder
from warploom.models.sharded_decoder import ShardedDecoder
from warploom.models.sharding import Shard
from warploom.ops.all_reduce_rms_norm.peers import PeerBuffers
from warploom.runtime.collectives import broadcast
from warploom.runtime.device import free_memory


class Order(NamedTuple):
    """What the user asked for."""

    model: Any
    revision: str | None
    device: torch.device  # Of each host's first rank.
    dtype: torch.dtype | None
    quantize: str | None
    wishes: Wishes


def join(
    link: Link, order: Order, checkpoint: Checkpoint, check: Callable[[], None] = lambda: None,
    run: Callable[[Callable[[], Any]], Any] = operator.call,
) -> tuple[ShardedDecoder, Limits]:  # fmt: skip
    """The limits are rank 0's, and fit the rank with the least memory.

    Rank 0 passes its job's `check` and `run`, so that it does not wait for a rank that has died.
    """
    place, settings, meet = link.place, link.settings, functools.partial(link.meet, check=check)
    device, sharers = place.device(order.device, settings)
    shard = Shard(place.rank, place.ranks)
    part = load_decoder(checkpoint, device, order.dtype, order.quantize, shard)
    meet("loaded", 0)
    run(lambda: link.connect(device))
    peers = None
    if settings.collectives == "fused" and device.type == "cuda":
        form = part.config.width, part.dtype, device
        peers = run(lambda: PeerBuffers.connect(link.group, *form, timeout=settings.timeout))
    decoder = ShardedDecoder(part, shard.tokens(checkpoint), link.group, peers)
    free = min(meet("free", free_memory(device) // sharers))
    if place.rank:
        return decoder, link.hear()
    link.tell(limits := order.wishes.limits(decoder, free))
    return decoder, limits


class RankRunner(Runner):
    def __init__(self, link: Link, decoder: ShardedDecoder, limits: Limits) -> None:
        super().__init__(decoder, limits)
        self._link = link

    def _run(self, shape: Shape, inputs: Inputs) -> Tensor:
        run = super()._run if self._link.is_capturable else self._forward
        return run(shape, inputs)

    def _forward(self, shape: Shape, inputs: Inputs) -> Tensor:
        drawn = super()._forward(shape, inputs)
        # The next step takes these from the device, and unlike devices may draw differently.
        if self.limits.pace.overlaps:
            broadcast(drawn, self._link.group)
        return drawn
