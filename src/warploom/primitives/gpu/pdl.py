"""Programmatic dependent launch (PDL): a kernel starts while the one before it still runs.

The kernel before may be writing anything, weights included, so nothing is read until `pdl_wait`, unless the caller
knows that it is final. A prefetch is safe earlier: it only moves lines into L2, where writes land too. Below sm_90
there is no PDL, and all of this compiles to nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from warploom.primitives.gpu.arithmetic import INTERPRETED


@triton.jit
def pdl_sync(LAUNCH_EARLY: tl.constexpr = True) -> None:
    """Waits until earlier kernels have finished, and lets the next kernel start.

    By default the next one starts even before the wait is over, so that a chain of small kernels is already resident
    when its turn comes.
    """
    if LAUNCH_EARLY:
        pdl_launch_dependents()
        pdl_wait()
    else:
        pdl_wait()
        pdl_launch_dependents()


@triton.jit
def pdl_launch_dependents() -> None:
    if not INTERPRETED and cuda_capability_geq(9, 0):
        gdc_launch_dependents()


@triton.jit
def pdl_wait() -> None:
    if not INTERPRETED and cuda_capability_geq(9, 0):
        gdc_wait()


@triton.jit
def fence_acquire() -> None:
    """Comes before any read ahead of `pdl_wait`: it drops what L1 may hold from earlier."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Starts to bring the line at each address into L2."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise(
            "{.reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1];} // $0", "=r,l,r",
            [pointers, mask.to(tl.int32)], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def prefetch_bytes(first: tl.tensor, SIZE: tl.constexpr, condition: tl.tensor, BY_WARP: tl.constexpr = False) -> None:
    """On sm_90, a run of memory that starts and ends at multiples of 16 bytes. One thread asks for all of it.

    With `BY_WARP`, each warp has runs of its own, which all of its threads hold.
    """
    THREAD: tl.constexpr = "%laneid" if BY_WARP else "%tid.x"
    tl.inline_asm_elementwise(
        "{.reg .pred p; .reg .b32 t; mov.u32 t, " + THREAD + "; setp.lt.u32 p, t, $3;"
        "@p cp.async.bulk.prefetch.L2.global [$1], $2;} // $0", "=r,l,r,r",
        [first, SIZE, condition.to(tl.int32)], tl.int32, is_pure=False, pack=1
    )
