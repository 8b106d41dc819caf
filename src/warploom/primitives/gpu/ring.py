"""A ring of shared-memory stages between the warps that fill them and the warps that read them.

Both sides count steps from 0. Step n uses stage `n % stages`, whose barriers change phase each lap.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Ring(NamedTuple):
    buffer: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def make_ring(
    buffer: gl.shared_memory_descriptor, STAGES: gl.constexpr, READERS: gl.constexpr,
    ARRIVALS: gl.constexpr = 1,
) -> Ring:  # fmt: skip
    """A stage is full after `ARRIVALS` signals, and empty once `READERS` partitions release it."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), ARRIVALS)
        mbarrier.init(empty.index(stage), READERS)
    return Ring(buffer, full, empty)


@gluon.jit
def stage_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) // ring.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def wait_empty(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Waits until this step's stage may be filled, and returns it. The first lap passes at once."""
    stage = stage_of(ring, step)
    mbarrier.wait(ring.empty.index(stage), _lap(ring, step) ^ 1)
    return stage


@gluon.jit
def wait_full(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Waits until this step's stage may be read, and returns it."""
    stage = stage_of(ring, step)
    mbarrier.wait(ring.full.index(stage), _lap(ring, step))
    return stage


@gluon.jit
def publish(ring: Ring, stage: gl.tensor) -> None:
    """Marks a stage that this partition's own stores have filled."""
    mbarrier.arrive(ring.full.index(stage))


@gluon.jit
def release(ring: Ring, stage: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(stage))
