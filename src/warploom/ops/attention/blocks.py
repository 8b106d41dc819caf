"""How the kernels cut attention into independent pieces of work.

A *row* is one query token with one of the `group` query heads that share a KV head; the token is
the slower axis. A piece is a *block* of one request's rows, for one KV head and one *split* of the
keys that those rows see. Each split gives a result and an LSE, and a second kernel merges them.

Packed lengths live on the device, so request r's blocks are numbered from
`cu_seqlens_q[r] * group // block_rows + r`. That wastes at most one number a request, needs no
planning on the host, and a kernel finds its request by bisection.
"""

import torch
from torch import Tensor


def count_blocks(
    q: Tensor, group: int, cu_seqlens_q: Tensor | None, block_rows: int
) -> tuple[int, int]:
    """The number of requests, and of block numbers that they span."""
    batch, rows = q.shape[0], q.shape[1] * group
    if cu_seqlens_q is None:
        return batch, batch * -(-rows // block_rows)
    batch = cu_seqlens_q.shape[0] - 1
    return batch, rows // block_rows + batch if batch else 0


def max_keys(k: Tensor, page_table: Tensor | None) -> int:
    """The most keys that a request can have, known without reading a length."""
    return k.shape[1] if page_table is None else k.shape[1] * page_table.shape[1]


def partial_results(out: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """float32 results and LSEs for every split, with the split as the first axis."""
    shape = (splits, *out.shape)
    return out.new_empty(shape, dtype=torch.float32), out.new_empty(shape[:-1], dtype=torch.float32)
