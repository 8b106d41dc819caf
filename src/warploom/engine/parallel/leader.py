"""Rank 0: a runner that has every other rank run each step too."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warploom.engine.batch import Step
from warploom.engine.limits import Limits
from warploom.engine.parallel.follower import follow
from warploom.engine.parallel.job import Job
from warploom.engine.parallel.link import Link, torchrun_store
from warploom.engine.parallel.place import Place, Settings
from warploom.engine.parallel.rank import RankArgs, RankRunner, join
from warploom.engine.sampler import Arrival, SamplerOutput
from warploom.layers.shard import Shard
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.decoder import Decoder
from warploom.models.loading import declare
from warploom.runtime.backends import forced_backend
from warploom.runtime.errors import CheckpointError, RankError


class Leader(RankRunner):
    """The job ends when this is dropped, or with the first error in mid-step."""
    def __init__(self, job: Job, decoder: Decoder, limits: Limits) -> None:
        super().__init__(job.link, decoder, limits)
        self.job, self._peers = job, decoder.shard.peers
        self.close = weakref.finalize(self, _close, job, self._graphs)

    def launch(self, step: Step) -> SamplerOutput:
        return self._watched(self.job.run(lambda: self._launch(step)))

    def draw(self, step: Step, launched: SamplerOutput, bitmask: np.ndarray) -> SamplerOutput:
        """The other ranks have no part in it."""
        return self._watched(self.job.run(functools.partial(super().draw, step, launched, bitmask)))

    def score(self, steps: Iterator[Step], tokens: int) -> Tensor:
        listed = list(steps)  # Making them uses the scheduler, which is the caller's.
        return self.job.run(lambda: self._score(listed, tokens))

    def nan_error(self) -> CheckpointError:
        if self._peers is not None:
            with _fatal(self.job):
                self._peers.check()
        return super().nan_error()

    def _watched(self, draws: SamplerOutput) -> SamplerOutput:
        return draws._replace(arrival=draws.arrival and _Watched(self.job, draws.arrival))

    def _launch(self, step: Step) -> SamplerOutput:
        with _fatal(self.job):
            self._link.tell((step, 0, forced_backend()))
            return super().launch(step)

    def _score(self, steps: list[Step], tokens: int) -> Tensor:
        """Too little memory for the logits, or a NaN in them, leaves the ranks in step."""
        size, in_mid_step = self.limits.chunk_tokens, False

        def announced() -> Iterator[Step]:
            nonlocal in_mid_step
            for index, step in enumerate(steps):
                in_mid_step = True
                self._link.tell((step, min(size, tokens - index * size), forced_backend()))
                yield step
            in_mid_step = False

        try:
            return super().score(announced(), tokens)
        except Exception as error:
            if in_mid_step:
                raise self.job.fail(error) from error
            raise


class _Watched(NamedTuple):
    """A GPU waits for a lost rank for ever."""

    job: Job
    arrival: Arrival

    def synchronize(self) -> None:
        self.job.run(_fatal(self.job)(self.arrival.synchronize))


@contextlib.contextmanager
def _fatal(job: Job) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise job.fail(error) from error


def _close(job: Job, graphs: dict) -> None:
    job.close(last_task=graphs.clear)  # NCCL cannot end before its graphs have.


def lead(order: RankArgs, checkpoint: Checkpoint, ranks: int) -> Leader:
    """Starts or joins the job. Under torchrun, ranks other than 0 follow in here, and then exit."""
    settings, place = Settings.from_environment(), Place.from_torchrun(ranks)
    # All that can be refused is, before a process starts.
    declare(checkpoint, order.quantize, Shard(0, ranks))
    (place or Place(0, ranks, 0, ranks)).device(order.device, settings)

    if place is None:
        job = Job.start(order, ranks, settings)
    elif place.rank == 0:
        link = Link(torchrun_store(settings), place, settings)
        job = Job(link, order.device, torch.get_num_threads())
    else:
        with contextlib.closing(Link(torchrun_store(settings), place, settings)) as link:
            follow(link, order._replace(model=checkpoint))
        raise SystemExit(0)

    try:
        leader = Leader(job, *join(job.link, order, checkpoint, job.check, job.run))
        job.link.meet("ready", 0, job.check)
    except RankError as error:
        raise job.fail(error) from error
    except BaseException as error:
        job.link.report(error)
        job.abandon()
        raise
    return leader
