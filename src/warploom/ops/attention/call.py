"""The one form that both public calls reduce to, and all that a backend sees."""

from typing import NamedTuple

from torch import Tensor

NO_WINDOW = 2**30  # Longer than any request, and safe to subtract in 32 bits.
MASK_BLOCK = 128  # The queries, and the keys, that one entry of a block mask stands for.


class Call(NamedTuple):
    """A backend's arguments, in order."""

    # [batch, length, q_heads, head_dim]. With `cu_seqlens_q`, batch is 1 and the offsets cut it.
    q: Tensor
    # Likewise with `cu_seqlens_k`; or, with a page table, [pages, page_size, kv_heads, dim].
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    page_table: Tensor | None
    kv_lens: Tensor | None
    # float32, shaped like their tensor without its last axis. A shared scale has strides of 0.
    # Only an FP8 tensor has a scale; None stands for 1.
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

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def group(self) -> int:
        """Query heads that share a KV head."""
        return self.q.shape[2] // self.k.shape[2]

    @property
    def max_keys(self) -> int:
        """The most keys that a request can have, known without reading a length."""
        return self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])
