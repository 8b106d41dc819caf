"""A pipeline: shared-memory stages between the producer warps that fill them and the consumer warps that read them.

Both sides count steps from 0. Step n uses stage `n % stages`, whose barriers change phase each time round.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Pipeline(NamedTuple):
    buffer: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class PipelineState(NamedTuple):
    """A step's stage and phase. A short loop carries them, which spares it a division."""

    stage: gl.tensor
    phase: gl.tensor


@gluon.jit
def make_pipeline(
    buffer: gl.shared_memory_descriptor, STAGES: gl.constexpr, CONSUMERS: gl.constexpr, ARRIVALS: gl.constexpr = 1
) -> Pipeline:
    """A stage is full after `ARRIVALS` signals, and empty once `CONSUMERS` partitions release it."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), ARRIVALS)
        mbarrier.init(empty.index(stage), CONSUMERS)
    return Pipeline(buffer, full, empty)


@gluon.jit
def stage_of(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % pipeline.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) // pipeline.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def state_of(pipeline: Pipeline, step: gl.tensor) -> PipelineState:
    return PipelineState(stage_of(pipeline, step), _phase(pipeline, step))


@gluon.jit
def advance(pipeline: Pipeline, state: PipelineState) -> PipelineState:
    wraps = state.stage == pipeline.full.shape[0] - 1
    return PipelineState(gl.where(wraps, 0, state.stage + 1), state.phase ^ wraps.to(gl.int32))


@gluon.jit
def producer_acquire(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    """Waits until this step's stage may be filled, and returns it. The first round passes at once."""
    stage = stage_of(pipeline, step)
    mbarrier.wait(pipeline.empty.index(stage), _phase(pipeline, step) ^ 1)
    return stage


@gluon.jit
def consumer_wait(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    """Waits until this step's stage may be read, and returns it."""
    stage = stage_of(pipeline, step)
    mbarrier.wait(pipeline.full.index(stage), _phase(pipeline, step))
    return stage


@gluon.jit
def producer_commit(pipeline: Pipeline, stage: gl.tensor) -> None:
    """Marks a stage that this partition's own stores have filled."""
    mbarrier.arrive(pipeline.full.index(stage))


@gluon.jit
def consumer_release(pipeline: Pipeline, stage: gl.tensor) -> None:
    mbarrier.arrive(pipeline.empty.index(stage))
