"""Named barriers within and between the consumer warpgroups of a program. Triton's own have numbers up to 7."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_TURNS, _VOTES = 8, 12  # The first consumer's.


@gluon.constexpr_function
def _turn_barrier(verb: str, consumer: int) -> str:
    return f"bar.{verb} {_TURNS + consumer}, 256; // $0"


@gluon.jit
def wait_turn(CONSUMER: gl.constexpr) -> None:
    """Ping-pong: consumers take turns at a section, which lies between this and `pass_turn`."""
    gl.inline_asm_elementwise(_turn_barrier("sync", CONSUMER), "=r", [], gl.int32, False, 1)


@gluon.jit
def pass_turn(CONSUMER: gl.constexpr, CONSUMERS: gl.constexpr) -> None:
    """The last consumer also calls it once at its start."""
    gl.inline_asm_elementwise(_turn_barrier("arrive", (CONSUMER + 1) % CONSUMERS), "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _vote(consumer: int) -> str:
    return f"""{{
    .reg .pred own, any;
    setp.ne.b32 own, $1, 0; bar.red.or.pred any, {_VOTES + consumer}, 128, own;
    selp.b32 $0, -1, 0, any; add.cc.u32 $0, $0, 1;
}}"""


@gluon.jit
def any_thread(condition: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    """Of a tensor with one value a thread, by one barrier. A reduction would take two, and shared memory.

    Gluon has no other way from a tensor to a scalar, so the result passes through the carry flag.
    """
    gl.static_assert(condition.numel == 128)
    gl.inline_asm_elementwise(_vote(CONSUMER), "=r,r", [condition.to(gl.int32)], gl.int32, False, 1)
    return gl.inline_asm_elementwise("addc.u32 $0, 0, 0;", "=r", [], gl.int32, False, 1) != 0
