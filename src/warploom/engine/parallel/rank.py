"""What every rank does: it loads its shard, joins the others, and runs steps."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.engine.batch import Inputs, Shape, Step
from warploom.engine.limits import EngineArgs, Limits
from warploom.engine.model_runner import ModelRunner
from warploom.engine.parallel.link import Link
from warploom.layers.shard import Shard
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.decoder import Decoder
from warploom.models.loading import load_decoder
from warploom.ops.all_reduce_rms_norm.peers import PeerBuffers
from warploom.runtime.collectives import broadcast
from warploom.runtime.device import free_memory


class RankArgs(NamedTuple):
    """What the user asked for."""

    model: Any
    revision: str | None
    device: torch.device  # Of each host's first rank.
    dtype: torch.dtype | None
    quantize: str | None
    engine_args: EngineArgs


def join(
    link: Link, order: RankArgs, checkpoint: Checkpoint, check: Callable[[], None] = lambda: None,
    run: Callable[[Callable[[], Any]], Any] = operator.call
) -> tuple[Decoder, Limits]:
    """The limits are rank 0's, and fit the rank with the least memory.

    Rank 0 passes its job's `check` and `run`, so that it does not wait for a rank that has died.
    """
    place, settings, meet = link.place, link.settings, functools.partial(link.meet, check=check)
    device, sharers = place.device(order.device, settings)
    shard = Shard(place.rank, place.ranks)
    decoder = load_decoder(checkpoint, device, order.dtype, order.quantize, shard)
    meet("loaded", 0)
    run(lambda: link.connect(device))
    shard.group = link.group
    if settings.collectives == "fused" and device.type == "cuda":
        form = decoder.config.width, decoder.dtype, device
        shard.peers = run(lambda: PeerBuffers.connect(link.group, *form, timeout=settings.timeout))
    free = min(meet("free", free_memory(device) // sharers))
    if place.rank:
        return decoder, link.hear()
    link.tell(limits := order.engine_args.limits(decoder, free))
    return decoder, limits


class RankRunner(ModelRunner):
    def __init__(self, link: Link, decoder: Decoder, limits: Limits) -> None:
        self._link, self._was_processed = link, False
        super().__init__(decoder, limits)

    def _load(self, step: Step) -> Inputs:
        """Only rank 0 draws a processed step's tokens, and only it has the drafts and knows how many were accepted.

        Both are shared here, where an interrupt cannot come between.
        """
        if self._was_processed and step.fed:
            broadcast(self._drawn, self._link.group)
        self._was_processed = step.processing is not None
        inputs = super()._load(step)
        if step.speculation and step.speculation.gathered:
            broadcast(self._words[:len(step.words)], self._link.group)
        return inputs

    def _run(self, shape: Shape, inputs: Inputs) -> Tensor:
        run = super()._run if self._link.is_capturable else self._forward
        return run(shape, inputs)

    def _sample(self, shape: Shape, inputs: Inputs, hidden: Tensor) -> Tensor:
        drawn = super()._sample(shape, inputs, hidden)
        # The next step takes these from the device, and unlike devices may draw differently.
        if self.limits.policy.overlaps:
            broadcast(drawn, self._link.group)
        return drawn
