"""Multi-head latent attention (MLA). Ranks split the heads, and each keeps all of the cache.

A token's cache holds one latent, from which `kv_b_proj` makes every head's key and value, and one rotated key that all
heads share. There are two ways to attend:

- **Absorbed:** the queries are multiplied into the latent's space and the results out of it, so that the cache is read
  as it is. A score then costs 3.4 times the arithmetic, in DeepSeek's sizes.
- **Expanded:** keys and values are made for each head.

A long step's tokens attend to each other expanded. They attend to earlier tokens absorbed, since a graph's shape does
not tell how many of those there are.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.layers.cache import Batch, CacheSpec
from warploom.layers.linear import ColumnParallelLinear, RowParallelLinear
from warploom.layers.norm import Normed, Projection, Residual, RMSNorm
from warploom.layers.parameter import Scope
from warploom.layers.shard import Cut, Part
from warploom.ops.attention import attention, paged_attention
from warploom.ops.head_linear import head_linear
from warploom.ops.rowwise import merge_attention
from warploom.ops.store_latent import store_latent
from warploom.runtime.graph import between_kernels

# An estimate: in a step of up to so many tokens, expanding and merging cost more than they save.
MOST_ABSORBED_TOKENS = 512
_NORM_EPS = 1e-6  # Of both inner norms, whatever the model's own is.


class LatentHeads(NamedTuple):
    heads: int
    q_rank: int | None  # Of the queries' own bottleneck, if they have one.
    latent_dim: int
    nope_dim: int  # A query or key is so many features that do not turn,
    rope_dim: int  # and then so many that do.
    value_dim: int

    @property
    def key_dim(self) -> int:
        return self.nope_dim + self.rope_dim


class LatentAttention:
    """A layer of it, with its projections. `kv_b_proj` is read along both of its axes, so it is never quantised."""
    def __init__(self, at: Scope, width: int, sizes: LatentHeads, *, scale: float, interleaved: bool) -> None:
        own = at.shard.span(sizes.heads, "query heads")
        self.sizes, self.scale, self.interleaved = sizes._replace(heads=len(own)), scale, interleaved

        def rows(dim: int) -> range:
            return range(own.start * dim, own.stop * dim)

        self.cached_dim, expanded_dim = sizes.latent_dim + sizes.rope_dim, sizes.nope_dim + sizes.value_dim
        q_rows = sizes.heads * sizes.key_dim, [rows(sizes.key_dim)]
        q = {"q_a_proj": (sizes.q_rank, [range(sizes.q_rank)])} if sizes.q_rank else {"q_proj": q_rows}
        kv = {"kv_a_proj_with_mqa": (self.cached_dim, [range(self.cached_dim)])}
        self.q_kv = ColumnParallelLinear(at, q | kv, width, False)
        if sizes.q_rank:
            self.q_norm = RMSNorm(at / "q_a_layernorm", sizes.q_rank, _NORM_EPS)
            self.q_up = ColumnParallelLinear(at, {"q_b_proj": q_rows}, sizes.q_rank, False)
        self.kv_norm = RMSNorm(at / "kv_a_layernorm", sizes.latent_dim, _NORM_EPS)
        kv_up = Part((sizes.heads * expanded_dim, sizes.latent_dim), Cut(0, (rows(expanded_dim),)))
        self.kv_up = at.parameter({(at / "kv_b_proj").name(): kv_up})
        self.kv_up.is_matrix = True
        self.o = RowParallelLinear(at / "o_proj", width, sizes.heads * sizes.value_dim, rows(sizes.value_dim), False)
        self.cache = at.cache(CacheSpec(1, self.cached_dim, None, sizes.latent_dim))

    def __call__(self, x: Tensor | Normed, batch: Batch) -> Projection:
        projected = self.q_kv(x)
        q, kv = projected[:, :-self.cached_dim], projected[:, -self.cached_dim:]
        if self.sizes.q_rank:
            q = self.q_up(self.q_norm(Residual(q, self.q_norm.shard)))
        return self.o(self.attend(q.unflatten(1, (self.sizes.heads, -1)), kv, batch).flatten(1))

    def attend(self, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        """Each head's result. It changes q and kv."""
        heads, _, latent_dim, nope_dim, _, value_dim = self.sizes
        k_up, v_up = self.kv_up.value.unflatten(0, (heads, -1)).split([nope_dim, value_dim], 1)
        cache, offsets, counts = batch.caches[self.cache], batch.sequences.cu_seqlens, batch.sequences.counts
        absorbed = q.new_empty((len(q), heads, self.cached_dim))
        k = q.new_empty(q.shape) if offsets is not None and len(q) > MOST_ABSORBED_TOKENS else None
        store_latent(
            kv, q[..., nope_dim:], self.kv_norm.weight.value, self.kv_norm.eps, batch.cos_sin, batch.positions,
            cache.keys, batch.slots[self.cache], absorbed[..., latent_dim:], scale=cache.k_scale,
            k_out=None if k is None else k[..., nope_dim:], interleaved=self.interleaved
        )
        head_linear(q[..., :nope_dim], k_up, transposed=True, out=absorbed[..., :latent_dim])

        def over_cache(kv_lens: Tensor, **more: Any) -> Any:
            return paged_attention(
                absorbed, cache.keys, cache.values, batch.page_tables[self.cache], kv_lens, k_scale=cache.k_scale,
                v_scale=cache.v_scale, cu_seqlens_q=batch.cu_seqlens_q, max_seqlen_q=batch.max_seqlen_q,
                scale=self.scale, **more
            )

        if k is None or offsets is None or counts is None:
            return head_linear(over_cache(batch.kv_lens), v_up)
        earlier_lengths, own_offsets = _split_rows(batch.kv_lens, offsets, counts)
        earlier, earlier_lse = over_cache(earlier_lengths, causal=False, return_lse=True)
        latents = kv[:, None, :latent_dim].expand(-1, heads, -1)
        head_linear(latents, k_up, out=k[..., :nope_dim])
        own, own_lse = attention(
            q, k, head_linear(latents, v_up), cu_seqlens_q=own_offsets, max_seqlen_q=len(q), causal=True,
            scale=self.scale, return_lse=True
        )
        return merge_attention(head_linear(earlier, v_up), earlier_lse, own, own_lse)[0]


def _split_rows(kv_lens: Tensor, offsets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each request's tokens before this step; and offsets that make each row's padding a sequence of its own."""
    lengths, finer = torch.empty_like(kv_lens), offsets.new_empty(2 * len(offsets) - 1)

    def fill() -> None:
        torch.sub(kv_lens, counts, out=lengths)
        torch.sub(offsets[1:], counts, out=finer[1::2])
        finer[::2] = offsets

    between_kernels(fill)
    return lengths, finer
