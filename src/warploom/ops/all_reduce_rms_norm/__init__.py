"""The sum over ranks that follows a split product, with the residual add and RMSNorm after it."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from warploom.ops.all_reduce_rms_norm.peers import PeerBuffers
from warploom.ops.rowwise import checked_residual, rms_norm
from warploom.runtime import backends
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import as_eps, as_rows, as_writable_rows, check_tensor, make_output
from warploom.runtime.collectives import all_reduce
from warploom.runtime.errors import InputError


@forward_only
def all_reduce_rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, residual: Tensor | None = None, group: ProcessGroup | None = None,
    peers: PeerBuffers | None = None, out: Tensor | None = None
) -> Tensor:
    """`rms_norm` of the sum of every rank's x. All ranks make the same calls, in the same order.

    Args:
        x: `[..., width]`, contiguous. It **may be overwritten**.
        weight: `[width]`, in x's dtype or float32.
        eps: Added under the root.
        residual: Like x. If given, the sum is added into it **in place**, and what is stored there gets normalised.
        group: The ranks. By default those of `peers`, or else torch's default group.
        peers: With these, an x of up to `peers.rows` rows takes one kernel, which adds in float32 in the order of the
            ranks. Otherwise the group's all-reduce runs, then `rms_norm`.
        out: Filled and returned. It may be float32.
    """
    residual, eps = checked_residual(x, weight, residual), as_eps(eps)
    if not x.is_contiguous():
        raise InputError(f"x: expected a contiguous tensor, got strides {list(x.stride())}")
    out = make_output(out, x.shape, x.dtype, x)
    rows, results = as_rows(x), as_writable_rows("out", out)
    if peers is not None:
        check_tensor("x", x, ("...", peers.width), peers.dtype, peers.device)
        group = peers.group if group is None else group
        if len(rows) <= peers.rows and _takes_triton(x):
            run = _traceable if torch.compiler.is_compiling() else _fused
            buffers = peers.slots, peers.words, peers.rank, peers.patience_ms
            run(rows, weight, eps, residual, results, *buffers)
            return out
    if group is None and not dist.is_initialized():
        raise InputError("group: expected a process group, since torch has no default one")
    all_reduce(rows, dist.group.WORLD if group is None else group)  # type: ignore[arg-type]
    rms_norm(rows, weight, eps, residual=residual, out=results)
    return out


def _takes_triton(x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return x.is_cuda
    return backends.allows("portable", x.device, x.dtype)


def _fused(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out: Tensor, slots: list[Tensor],
    words: list[Tensor], rank: int, patience_ms: int
) -> None:
    from warploom.ops.all_reduce_rms_norm import triton  # Imports Triton.

    with torch.cuda.device(x.get_device()):  # Triton launches on the current device.
        triton.launch(x, weight, eps, residual, out, slots, words, rank, patience_ms)


# The buffers are not declared as written: torch.compile could then pass copies of them.
_traceable = torch.library.custom_op("warploom::all_reduce_rms_norm", _fused, mutates_args=("residual", "out"))
