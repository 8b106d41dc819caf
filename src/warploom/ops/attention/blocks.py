"""How the kernels cut attention into independent pieces of work.

A *row* is one query token with one of the `group` query heads that share a KV head; the token is
the slower axis. A piece is a *block* of one request's rows, for one KV head and one *split* of the
keys that those rows see. Each split gives a result and an LSE, and a second kernel merges them.
A sink counts as one more key of the first split.

Packed lengths live on the device, so request r's blocks are numbered from
`cu_seqlens_q[r] * group // block_rows + r`. That wastes at most one number a request, needs no
planning on the host, and a kernel finds its request by bisection.
"""

import torch
from torch import Tensor

from warploom.ops.attention.call import Call


def count_blocks(call: Call, block_rows: int) -> int:
    """How many block numbers the requests span."""
    batch, rows = call.batch, call.q.shape[1] * call.group
    if call.cu_seqlens_q is None:
        return batch * -(-rows // block_rows)
    return rows // block_rows + batch if batch else 0


def expected_rows(call: Call) -> int:
    """The rows of a request to schedule for: by the caller's hint, or else the mean."""
    return (call.max_seqlen_q or -(-call.q.shape[1] // max(call.batch, 1))) * call.group


def partial_results(out: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """float32 results and LSEs for every split, with the split as the first axis."""
    shape = (splits, *out.shape)
    return out.new_empty(shape, dtype=torch.float32), out.new_empty(shape[:-1], dtype=torch.float32)
