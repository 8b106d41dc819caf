"""A product as the Hopper kernel receives it, and the shared memory of a program."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from warploom.primitives.gpu.layouts import UNSWIZZLED, View, allocate_matrices
from warploom.primitives.gpu.pipeline import make_pipeline

HALF_ROWS = gl.constexpr(64)  # Of x: what one warpgroup multiplies.
PANEL = gl.constexpr(128)  # Weight rows that are copied together, and share a block scale.
STEP_BYTES = gl.constexpr(128)  # Of each row, along K.
FIELDS = gl.constexpr(8)
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Groups(NamedTuple):
    offsets: Any
    counts: Any
    count: Any
    sources: Any


class Sizes(NamedTuple):
    depth: Any
    rows: Any  # Of the output,
    width: Any  # as is this.
    splits: Any


class Pace(NamedTuple):
    claims: Any  # If not, programs take tiles in turn,
    counter: Any  # and this is not touched.
    in_pairs: Any
    starts_early: Any  # Whether the loader begins before the launch ahead has finished.


class Finish(NamedTuple):
    """What is applied to finished sums. Each may be None."""

    row_scale: Any  # Of the weights' rows.
    bias: Any
    out_scale: Any


@dataclass(frozen=True)
class Form:
    """What is fixed when the kernel is compiled, besides dtypes and which arguments are None."""

    halves: int
    panels: int
    stages: int
    groups: int  # A power of two, and no less than their count.
    gathers: bool  # Whether the loader's threads copy x row by row, rather than TMA.
    scales_x: bool
    scales_w: bool  # By panel. Scales of the weights' rows are applied at the end.
    fetches: bool  # See `scaling`.
    gated: bool
    computes_scale: bool

    @property
    def threads_copy(self) -> bool:
        """Whether the loader's threads make asynchronous copies of their own."""
        return self.gathers or ((self.scales_x or self.scales_w) and not self.fetches)

    @property
    def arrivals(self) -> int:
        """The signals that fill a stage: TMA's, each copying thread's, and one for plain stores."""
        return 1 + 128 * self.threads_copy + self.fetches

    @property
    def columns(self) -> int:
        """Of the output, in a tile."""
        return PANEL.value * (1 if self.gated else self.panels)


class Stages(NamedTuple):
    pipeline: Any  # Its buffer holds a step's weights. Its barriers also stand for
    x: Any  # the step's halves of x,
    x_scales: Any  # their scales,
    w_scales: Any  # and the panels'.
    tiles: Any  # A ring of its own.
    out: Any  # A panel for each half, on its way out.


def view_of(x: Tensor | None) -> View | None:
    """An axis of one entry gets stride 0: it applies to every index."""
    if x is None:
        return None
    return View(
        x, tuple(0 if size == 1 else by for size, by in zip(x.shape, x.stride(), strict=True))
    )


@gluon.jit
def allocate_stages(
    dtype: gl.constexpr, out: tma.tensor_descriptor | None, FORM: gl.constexpr
) -> Stages:
    DEPTH: gl.constexpr = STEP_BYTES * 8 // dtype.primitive_bitwidth
    STAGES: gl.constexpr = FORM.stages
    HALVES: gl.constexpr = FORM.halves
    PANELS: gl.constexpr = FORM.panels
    weights = allocate_matrices(dtype, STAGES * PANELS, PANEL, DEPTH)
    return Stages(
        make_pipeline(weights, STAGES, HALVES, FORM.arrivals),
        allocate_matrices(dtype, STAGES * HALVES, HALF_ROWS, DEPTH),
        gl.allocate_shared_memory(gl.float32, [STAGES, HALVES * HALF_ROWS], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, PANELS], UNSWIZZLED),
        make_pipeline(gl.allocate_shared_memory(gl.int32, [4, FIELDS], UNSWIZZLED), 4, HALVES),
        () if out is None else allocate_matrices(out.dtype, HALVES, HALF_ROWS, PANEL),
    )
