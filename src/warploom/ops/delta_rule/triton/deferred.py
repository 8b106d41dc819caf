"""Updates that decode steps keep beside a state, so that they need not write it. `Deferred` has the layout."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.delta_rule.call import Deferred
from warploom.ops.delta_rule.triton.common import head_at, strided
from warploom.primitives.gpu.layouts import UNSWIZZLED


def as_argument(deferred: Deferred | None) -> Deferred | None:
    return deferred and deferred._replace(updates=strided(deferred.updates))  # type: ignore[arg-type]


@triton.jit
def append(
    first: tl.tensor, count: tl.tensor, key: tl.tensor, error: tl.tensor, g: tl.tensor, feature: tl.tensor,
    column: tl.tensor, has_key: tl.tensor, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr
) -> None:
    """Of the programs that share a head, one `has_key`, and stores g too."""
    own = first + count * (KEY_DIM + VALUE_DIM + 1)
    tl.store(own + KEY_DIM + column, error, column < VALUE_DIM)
    if has_key:
        tl.store(own + feature, key, feature < KEY_DIM)
        tl.store(own + KEY_DIM + VALUE_DIM, g)


@triton.jit
def find_updates(deferred: tl.tuple, row: tl.tensor, source: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a head's first update lies, and how many it has."""
    return head_at(deferred.updates, source, head), tl.load(deferred.pending + row).to(tl.int32)


@triton.jit
def replay(
    state: tl.tensor, first: tl.tensor, count: tl.tensor, feature: tl.tensor, column: tl.tensor, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr
) -> tl.tensor:
    for index in range(count):
        own = first + index * (KEY_DIM + VALUE_DIM + 1)
        key = tl.load(own + feature, feature < KEY_DIM, other=0.0)
        error = tl.load(own + KEY_DIM + column, column < VALUE_DIM, other=0.0)
        state = state * tl.exp(tl.load(own + KEY_DIM + VALUE_DIM)) + key[:, None] * error[None, :]
    return state


# On Hopper, `replay` comes in three parts, so that no load waits for another. A thread loads one word of each update.


@gluon.jit
def load_updates(first: gl.tensor, count: gl.tensor, MOST: gl.constexpr, DIM: gl.constexpr) -> gl.tuple:
    word = gl.arange(0, 2 * DIM, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    loaded: gl.tuple = ()
    for index in gl.static_range(MOST):
        own = first + index * (2 * DIM + 1)
        loaded += ((gl.load(own + word, index < count, other=0.0), gl.load(own + 2 * DIM, index < count, other=0.0)),)
    return loaded


@gluon.jit
def stage_updates(loaded: gl.tuple, g: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    """Puts them into shared memory, each error decayed by the later steps and this one's g. Also gives all decay."""
    staged = gl.allocate_shared_memory(gl.float32, [len(loaded), 2 * DIM], UNSWIZZLED)
    is_key = gl.arange(0, 2 * DIM, loaded[0][0].type.layout) < DIM
    for index in gl.static_range(len(loaded) - 1, -1, -1):
        staged.index(index).store(loaded[index][0] * gl.where(is_key, 1.0, gl.exp(g)))
        g += loaded[index][1]
    return staged, gl.exp(g)


@gluon.jit
def replay_staged(
    state: gl.tensor, staged: gl.shared_memory_descriptor, decay: gl.tensor, count: gl.tensor,
    FIRST_COLUMN: gl.constexpr
) -> gl.tensor:
    DIM: gl.constexpr = state.shape[0]
    COLUMNS: gl.constexpr = state.shape[1]
    state *= decay
    for index in range(count):
        key = staged.index(index).slice(0, DIM).load(gl.SliceLayout(1, state.type.layout))
        error = staged.index(index).slice(DIM + FIRST_COLUMN, COLUMNS).load(gl.SliceLayout(0, state.type.layout))
        state += key[:, None] * error[None, :]
    return state
