"""All that a backend of `fused_decode` sees."""

from typing import NamedTuple

from torch import Tensor

from warploom.ops.attention.call import Call


class Step(NamedTuple):
    heads: Tensor  # [tokens, q_heads + 2 * kv_heads, head_dim]
    cos_sin: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k_scale: Tensor | None  # [pages, page_size, kv_heads], of an FP8 cache.
    v_scale: Tensor | None
    page_table: Tensor
    kv_lens: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    scale: float
    window: int
    out: Tensor  # [tokens, q_heads, head_dim]
    out_scale: Tensor | None  # [tokens, q_heads], if `out` is FP8.
    norm_first: bool
    interleaved: bool
    softcap: float  # 0 for none.
    sinks: Tensor | None
    slots: Tensor | None  # [tokens], if a request has several.

    @property
    def width(self) -> int:
        """The tokens of each request."""
        return 1 if self.slots is None else len(self.heads)

    def attention(self) -> Call:
        """With queries that have yet to be rotated."""
        q, out = (
            x.unflatten(0, (len(self.kv_lens), self.width)) for x in (self.heads[:, :self.out.shape[1]], self.out)
        )
        return Call(
            q, self.k_cache, self.v_cache, None, None, self.page_table, self.kv_lens, None, self.k_scale, self.v_scale,
            self.sinks, None, self.width, True, self.scale, self.window, self.softcap, out, None
        )
