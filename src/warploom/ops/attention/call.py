"""The one form that both public calls reduce to, and how the kernels cut it into independent work.

GQA is packed: a row is one query token with one of the `group` query heads that share a KV head, and the token is the
slower axis. A program takes a block of one request's rows, for one KV head and one split of the keys (split-KV). Each
split gives a partial result and its LSE, which a second kernel combines. A sink counts as a key of the first split.

Packed lengths live on the device, so request r's blocks are numbered from `cu_seqlens_q[r] * group // block_rows + r`.
That wastes at most one number a request, needs no planning on the host, and a kernel finds its request by bisection.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from warploom.primitives.integers import next_power_of_2
from warploom.quant.kv import INT4

NO_WINDOW = 2**30  # Longer than any request, and safe to subtract in 32 bits.
MASK_BLOCK = 128  # The queries, and the keys, that one entry of a block mask stands for.
PREFILL_ROWS = 128  # The queries in a tile of `sm90_prefill`.
MAX_DRAFT = 8  # Up to so many queries, a request to latent attention counts as a decode, however many rows they make.
RUNS = 4  # Of shared pages, that a request may have: see `cascade_plan`.


class Call(NamedTuple):
    # [batch, length, q_heads, head_dim]. With `cu_seqlens_q`, batch is 1 and the offsets cut it.
    q: Tensor
    # Likewise with `cu_seqlens_k`; or, with a page table, [pages, page_size, kv_heads, dim]. int4 has dim / 2 bytes.
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    page_table: Tensor | None
    kv_lens: Tensor | None
    # float32, shaped like their tensor without its last axis. A shared scale has strides of 0. Only an FP8 tensor has a
    # scale; None stands for 1. An int4 cache has those of `quant.kv`.
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    sinks: Tensor | None  # [q_heads], dense; float32 or a 16-bit float.
    # bool [batch, q_heads, query blocks, key blocks], with any strides. It may be too small.
    block_mask: Tensor | None
    max_seqlen_q: int  # Exact without offsets. With them a hint, or 0 if none was given.
    causal: bool
    scale: float
    window: int
    softcap: float  # 0 for none.
    out: Tensor  # Like q, with v's head dim; bfloat16 if q is FP8.
    lse: Tensor | None  # Contiguous float32, like q without its last axis.
    # With `share_prefixes`: int64 room for `cascade_plan`, and whether this call fills it, or an earlier one has.
    prefixes: Tensor | None = None
    finds_prefixes: bool = False

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def tokens(self) -> int:
        """The queries of all requests."""
        return self.q.shape[0] * self.q.shape[1]

    @property
    def group(self) -> int:
        """The GQA group: query heads that share a KV head."""
        return self.q.shape[2] // self.k.shape[2]

    @property
    def is_int4(self) -> bool:
        return self.k.dtype == INT4

    @property
    def is_latent(self) -> bool:
        """Whether v is a view of k's first columns (MLA), so that loading a key loads its value."""
        k, v = self.k, self.v
        axes = 2 if k.shape[2] == 1 else 3  # A single head may have any stride.
        return k.data_ptr() == v.data_ptr() and k.stride()[:axes] == v.stride()[:axes] and v.shape[3] <= k.shape[3]

    @property
    def max_keys(self) -> int:
        """The most keys that a request can have, known without reading a length."""
        return self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])


def split_head_dim(head_dim: int) -> tuple[int, int]:
    """The two powers of two in which GPU kernels take q and k: 576 is 512 and 64. The second may be 0."""
    whole = max(16, next_power_of_2(head_dim))
    tail = max(16, next_power_of_2(max(head_dim - whole // 2, 1)))
    return (whole // 2, tail) if whole > 128 and tail < whole // 2 else (whole, 0)


def count_blocks(call: Call, block_rows: int) -> int:
    """How many block numbers the requests span."""
    batch, rows = call.batch, call.q.shape[1] * call.group
    if call.cu_seqlens_q is None:
        return batch * -(-rows // block_rows)
    return rows // block_rows + batch if batch else 0


def expected_rows(call: Call) -> int:
    """The rows of a request to schedule for: by the caller's hint, or else the mean."""
    return (call.max_seqlen_q or -(-call.q.shape[1] // max(call.batch, 1))) * call.group


def prefix_tables(batch: int, tokens: int) -> list[int]:
    """The sizes of the parts of `Call.prefixes`."""
    runs = RUNS * tokens
    return [5, batch, RUNS * batch, runs + 1, *[runs] * 5]


def allocate_partials(out: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """float32 results and LSEs for every split, with the split as the first axis."""
    shape = (splits, *out.shape)
    return out.new_empty(shape, dtype=torch.float32), out.new_empty(shape[:-1], dtype=torch.float32)


def most_blocks(call: Call) -> int:
    """Of `PREFILL_ROWS` queries, over all requests."""
    blocks = -(-call.q.shape[1] // PREFILL_ROWS)
    return blocks * call.batch if call.cu_seqlens_q is None else blocks + call.batch - 1
