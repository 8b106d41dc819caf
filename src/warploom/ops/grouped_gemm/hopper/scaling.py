"""How the loader brings a step's FP8 scales into its stage.

Either each thread copies its scale asynchronously, or it *fetches* it into a register one step
ahead and stores it from there. Fetching is about 3% faster while the tensor cores set the pace,
but the loader then waits for each miss in L1.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.runtime.renames import async_load


class Scales(NamedTuple):
    """The scales of a tile's rows of x, or of its panels, at one step."""

    pointers: Any
    stride: Any  # From step to step.
    fetched: Any


@gluon.jit
def at_step(pointers: gl.tensor, stride: gl.tensor, k: gl.tensor, FORM: gl.constexpr) -> Scales:
    pointers += k.to(gl.int64) * stride
    return Scales(pointers, stride, gl.load(pointers) if FORM.fetches else ())


@gluon.jit
def put(
    target: gl.shared_memory_descriptor, scales: Scales, has_next: gl.tensor, FORM: gl.constexpr
) -> Scales:
    """Sends a step's scales on their way to `target`. Returns the next step's."""
    following = scales.pointers + scales.stride
    if FORM.fetches:
        target.store(scales.fetched)
        return Scales(following, scales.stride, gl.load(following, has_next, scales.fetched))
    else:
        async_load(target, scales.pointers)
        return Scales(following, scales.stride, ())
