"""Stream-K for `sm90_mixed_gemm`: programs take equal runs of all tiles' steps along K, so that no SM idles.

A run may begin and end inside a tile. The program that has a tile's first step owns it. Its peers, which have the later
steps, leave their sums in a workspace and raise a flag. The owner adds them in a fixed order, and applies the epilogue.

Runs are dealt out from the last program to the first. So an owner only waits for programs that started before it, and
for work that they do first.

The workspace needs no clearing, which would cost a launch. A raised flag is 64 bits that depend on its address, and the
owner lowers it again, so no launch leaves one behind. A flag beside each pair of sums, as in NCCL's LL protocol, was up
to 1 us slower on an H200.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.gemm import tile_scheduler
from warploom.ops.gemm.call import Gemm
from warploom.ops.gemm.mixed_tiles import MOST_PARTS
from warploom.ops.gemm.select import Sm90MixedGemm
from warploom.ops.gemm.tile_scheduler import ONE_EACH
from warploom.primitives.integers import cdiv
from warploom.runtime.renames import barrier

_FLAG = gl.constexpr(32)  # Floats behind a consumer's sums: a cache line for their flag.
_RAISED = gl.constexpr(0x7F9A_53C6_FFA7_19E5)  # Its upper half is a signalling NaN, which no arithmetic gives.
_MOST_PARTS = gl.constexpr(MOST_PARTS)
_VECTORS = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


class StreamK(NamedTuple):
    # So many programs take the same run, each for a block of rows, and so share its weights in L2. If 0, programs take
    # whole tiles.
    team: Any
    head_start: Any  # See `Runs`.
    workspace: Any


def arguments(call: Gemm, config: Sm90MixedGemm) -> StreamK:
    tile, (programs, head_start) = config.tile, config.runs
    if not programs:  # Any address will do, and this one costs the host no allocation.
        return StreamK(0, 0, call.x[0, :4].view(torch.float32))
    team = cdiv(call.out.shape[-2], tile.rows) if call.is_dense else 1
    floats = programs * tile.consumers * (tile.rows * tile.height + _FLAG.value)
    return StreamK(team, head_start, call.x.new_empty(floats, dtype=torch.float32))


@gluon.jit
def _place() -> gl.tensor:
    return gl.num_programs(0) - 1 - gl.program_id(0)


@gluon.jit
def run_of(stream: StreamK, tiles: gl.tensor, steps: gl.tensor) -> gl.tuple:
    """This program's first tile, its first step in that, its count of steps, and a peer's."""
    run, member = tile_scheduler.unsigned_divmod(_place(), stream.team)
    steps -= stream.head_start
    length = gl.maximum(gl.cdiv(tiles * steps, gl.num_programs(0)), gl.cdiv(steps, _MOST_PARTS))
    column, first = tile_scheduler.unsigned_divmod(run * length, steps)
    lead = gl.where(first == 0, stream.head_start, 0)
    return column * stream.team + member, first + stream.head_start - lead, length + lead, length


@gluon.jit
def _slot(stream: StreamK, peer: gl.tensor, TRAITS: gl.constexpr, CONSUMER: gl.constexpr) -> gl.tensor:
    """A consumer's sums, part by part, and then its flag. Peer 0 is this program."""
    slot = (_place() + peer * stream.team) * TRAITS.consumers + CONSUMER
    return stream.workspace + slot * (TRAITS.rows * TRAITS.height + _FLAG)


@gluon.jit
def send(stream: StreamK, acc: gl.tuple, TRAITS: gl.constexpr, CONSUMER: gl.constexpr) -> None:
    at = _slot(stream, 0, TRAITS, CONSUMER)
    for part in gl.static_range(len(acc)):
        sums = _in_register_order(acc[part])
        gl.store(_vectors(at, sums), sums)
        at += sums.numel
    barrier()  # One thread raises the flag for all.
    _on_flags("@p st.release.gpu.b64 [$1], $2;", at, gl.arange(0, 128, ONE_EACH) == 0)


@gluon.jit
def collect(stream: StreamK, acc: gl.tuple, peers: gl.tensor, TRAITS: gl.constexpr, CONSUMER: gl.constexpr) -> gl.tuple:
    """`acc` plus the peers' sums."""
    COUNT: gl.constexpr = TRAITS.rows * TRAITS.height
    UNROLL: gl.constexpr = max(min(4096 // COUNT, 4), 1)  # Peers whose loads are in flight together.
    sums = [_in_register_order(each) for each in acc]
    if peers > 0:
        thread = gl.arange(0, 128, ONE_EACH)
        _on_flags(
            "@!p bra DONE; WAIT: ld.acquire.gpu.b64 seen, [$1]; setp.ne.b64 p, seen, $2; @p bra WAIT;"
            "st.relaxed.gpu.b64 [$1], 0; DONE:",
            _slot(stream, thread + 1, TRAITS, CONSUMER) + COUNT, thread < peers
        )
        barrier()
        for first in range(1, peers + 1, UNROLL):
            for peer in gl.static_range(UNROLL):
                sums = _add(sums, _slot(stream, first + peer, TRAITS, CONSUMER), peer == 0 or first + peer <= peers)
    totals: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        totals += (_as_matrix(sums[part], acc[part]),)
    return totals


@gluon.jit
def _add(sums: gl.tuple, at: gl.tensor, exists: gl.tensor) -> gl.tuple:
    totals: gl.tuple = ()
    for part in gl.static_range(len(sums)):
        totals += (sums[part] + gl.load(_vectors(at, sums[part]), exists, 0.0, cache_modifier=".cg"),)
        at += sums[part].numel
    return totals


@gluon.jit
def _vectors(at: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return gl.multiple_of(at + gl.arange(0, sums.numel, _VECTORS), 16)


@gluon.constexpr_function
def _if_chosen(text: str) -> str:
    return f"{{.reg .pred p; .reg .b64 seen; setp.ne.b32 p, $3, 0; {text} mov.b32 $0, 0;}}"


@gluon.jit
def _on_flags(TEXT: gl.constexpr, flags: gl.tensor, chosen: gl.tensor) -> None:
    """Assembly in which `p` is `chosen`, `$1` a flag's address, and `$2` its value when raised."""
    arguments = [flags, flags.to(gl.int64) ^ _RAISED, chosen.to(gl.int32)]
    gl.inline_asm_elementwise(_if_chosen(TEXT), "=r,l,l,r,~{memory}", arguments, gl.int32, False, 1)


@gluon.jit
def _in_register_order(acc: gl.tensor) -> gl.tensor:
    """A thread's four sums of each 16 by 8 become neighbours. That moves no value."""
    split = acc.reshape([acc.shape[0] // 64, 4, 2, 8, acc.shape[1] // 8, 4, 2])
    return gl.convert_layout(split.permute(0, 4, 1, 3, 5, 2, 6).reshape([acc.numel]), _VECTORS, assert_trivial=True)


@gluon.jit
def _as_matrix(sums: gl.tensor, like: gl.tensor) -> gl.tensor:
    split = sums.reshape([like.shape[0] // 64, like.shape[1] // 8, 4, 8, 4, 2, 2])
    matrix = split.permute(0, 2, 5, 3, 1, 4, 6).reshape(like.shape)
    return gl.convert_layout(matrix, like.type.layout, assert_trivial=True)
