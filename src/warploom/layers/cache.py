"""What a layer keeps between steps, and how a step finds it."""

from typing import NamedTuple

from torch import Tensor


class CacheSpec(NamedTuple):
    """What a layer keeps between steps: each token's keys and values, in pages."""

    kv_heads: int
    head_dim: int
    window: int | None  # The most tokens that a step reads.


class KVCache(NamedTuple):
    """One layer's `[pages, page_size, kv_heads, head_dim]`. FP8 pages have a scale for each token and head."""

    keys: Tensor
    values: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


class Batch(NamedTuple):
    """The new tokens of one step, the caches, and where the tokens' requests lie in them."""

    ids: Tensor
    positions: Tensor
    slots: Tensor
    page_table: Tensor
    kv_lens: Tensor
    caches: list[KVCache]
    cos_sin: Tensor
    cu_seqlens_q: Tensor | None = None  # Without it, all requests have equally many new tokens.
    max_seqlen_q: int | None = None

    @property
    def decodes(self) -> bool:
        """Whether each request has one new token."""
        return self.cu_seqlens_q is None and len(self.ids) == len(self.kv_lens)
