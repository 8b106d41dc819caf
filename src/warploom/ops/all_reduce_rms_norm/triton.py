"""`all_reduce_rms_norm` in Triton. A program takes a row, and meets that row's other programs.

In each *round* it writes its row into its own slot at every rank, adds 1 to every rank's count of arrivals, waits until
its own count is full, and adds up its own slots. No value stands for "not yet", so any bits may be sent. The round is
kept in memory, so a graph's replay continues it.

Even and odd rounds have slots and counts of their own. A rank writes for round n + 2 only after all have arrived in n +
1, and each did so after it had read n. So nothing is ever reset.

A program that has waited too long marks its row as failed, and gives NaN. From then on that row neither waits nor
sends: a peer that was only late fails too, and never adds up stale slots.
"""

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.all_reduce_rms_norm import peers
from warploom.primitives.gpu.arithmetic import INTERPRETED, load_wide, narrow, store_narrow, widen
from warploom.primitives.gpu.pdl import pdl_launch_dependents, pdl_wait
from warploom.runtime.gpu_kernel import gpu_kernel

_WORDS, _ROUND, _FAILED = map(tl.constexpr, (peers.WORDS, peers.ROUND, peers.FAILED))

# $0 tells whether the count at $1 reached $2 within $4 nanoseconds. If not, $3 is set.
_SPIN = tl.constexpr(
    """{
.reg .pred full, patient;
.reg .s64 count, now, deadline;
mov.u64 now, %globaltimer;
add.s64 deadline, now, $4;
POLL:
ld.acquire.sys.global.s64 count, [$1];
setp.ge.s64 full, count, $2;
@full bra DONE;
mov.u64 now, %globaltimer;
setp.lt.s64 patient, now, deadline;
@patient bra POLL;
st.relaxed.sys.global.s64 [$3], 1;
DONE:
selp.s32 $0, 1, 0, full;
}"""
)


def launch(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out: Tensor, slots: list[Tensor],
    words: list[Tensor], rank: int, patience_ms: int
) -> None:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    _all_reduce_rms_norm(
        (rows,), x, weight, eps, residual, 0 if residual is None else residual.stride(0), out, out.stride(0),
        tuple(slots), tuple(words), slots[rank], words[rank], rank, patience_ms, RANKS=len(slots),
        LANES=triton.next_power_of_2(len(slots)), WIDTH=width, BLOCK=block, num_warps=min(max(block // 256, 1), 16)
    )


@gpu_kernel("rank", "patience_ms")
def _all_reduce_rms_norm(
    x: tl.tensor, weight: tl.tensor, eps: float, residual: tl.tensor | None, residual_stride: tl.tensor, out: tl.tensor,
    out_stride: tl.tensor, slots: tl.tuple, words: tl.tuple, own_slots: tl.tensor, own_words: tl.tensor,
    rank: tl.tensor, patience_ms: tl.tensor, RANKS: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    own_words += row * _WORDS
    pdl_wait()

    turn = tl.load(own_words + _ROUND, volatile=True)
    is_sound = tl.load(own_words + _FAILED, volatile=True) == 0
    at = (2 * row + (turn & 1)) * (RANKS * WIDTH) + column
    values = tl.load(x + row * WIDTH + column, inside)
    if is_sound:
        for target in tl.static_range(RANKS):
            tl.store(slots[target] + rank * WIDTH + at, values, inside)
    # The release below must cover every thread's stores, and all must have read the two words.
    tl.debug_barrier()
    if is_sound:
        _arrive(words, row * _WORDS + (turn & 1), RANKS, LANES)
    tl.store(own_words + _ROUND, turn + 1)

    gain = load_wide(weight + column, inside)
    patience = tl.where(is_sound, patience_ms, 0).to(tl.int64) * 1_000_000
    is_full = _wait(own_words + (turn & 1), (turn // 2 + 1) * RANKS, own_words + _FAILED, patience)
    # Not earlier: kernels that start early could fill a GPU that a peer's program has yet to use.
    pdl_launch_dependents()

    total = _received(own_slots + at, inside)  # Not added to 0.0, which would lose -0.0.
    for peer in tl.static_range(1, RANKS):
        total += _received(own_slots + peer * WIDTH + at, inside)
    total = tl.where(is_full & is_sound, total, float("nan"))
    if residual is not None:
        residual += row * residual_stride + column
        stored = narrow(total + load_wide(residual, inside), x.dtype.element_ty)
        tl.store(residual, stored, inside)
        total = widen(stored)
    scale = tl.rsqrt(tl.sum(total * total, 0) / WIDTH + eps)
    store_narrow(out + row * out_stride + column, total * scale * gain, inside)


@triton.jit
def _arrive(words: tl.tuple, at: tl.tensor, RANKS: tl.constexpr, LANES: tl.constexpr) -> None:
    """A lane for each rank, so that one fence serves all."""
    lane = tl.arange(0, LANES)
    counts = words[0] + tl.zeros_like(lane)
    for peer in tl.static_range(1, RANKS):
        counts = tl.where(lane == peer, words[peer], counts)
    tl.atomic_add(counts + at, 1, lane < RANKS, sem="release", scope="sys")


@triton.jit
def _wait(count: tl.tensor, full: tl.tensor, failed: tl.tensor, patience: tl.tensor) -> tl.tensor:
    """Each thread acquires for itself. They may disagree at the deadline, so none may branch."""
    if INTERPRETED:  # Programs take turns there, so waiting would change nothing.
        is_full = tl.load(count) >= full
        tl.store(failed, 1, tl.load(count) < full)
    else:
        answer = tl.inline_asm_elementwise(
            _SPIN, "=r,l,l,l,l,~{memory}", [count, full, failed, patience], tl.int32, False, 1
        )
        is_full = answer != 0
    return is_full


@triton.jit
def _received(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Past L1, which may still hold the round before last."""
    return widen(tl.load(pointers, mask, other=0.0, cache_modifier=".cg"))
