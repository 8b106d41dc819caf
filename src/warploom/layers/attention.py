"""Grouped-query attention (GQA) with RoPE, over a paged KV cache. Ranks split the heads."""

from typing import NamedTuple

import torch

from warploom.layers.activation import QuantizedActivation
from warploom.layers.cache import Batch, CacheSpec
from warploom.layers.linear import ColumnParallelLinear, RowParallelLinear
from warploom.layers.norm import Normed, Projection, RMSNorm
from warploom.layers.parameter import Scope
from warploom.layers.shard import Shard
from warploom.ops.attention import paged_attention
from warploom.ops.attention.fused_decode import fused_decode, has_fused_decode
from warploom.ops.rope_store_kv import rope_store_kv
from warploom.quant.formats import BLOCK


class Heads(NamedTuple):
    queries: int
    kv: int
    dim: int

    def of_rank(self, shard: Shard) -> tuple[range, range]:
        """Its query heads and KV heads. With more ranks than KV heads, each of those is on several."""
        queries = shard.span(self.queries, "query heads")
        if self.kv % shard.ranks == 0:
            return queries, shard.span(self.kv, "KV heads")
        if shard.ranks % self.kv:
            raise shard.refusal(f"they neither divide the {self.kv} KV heads nor are a multiple of them")
        copied = shard.rank * self.kv // shard.ranks
        return queries, range(copied, copied + 1)


class Attention:
    """With `qk_norm_eps`, each head of q and k passes an RMSNorm before RoPE."""
    def __init__(
        self, at: Scope, width: int, heads: Heads, *, window: int | None = None, scale: float | None = None,
        qkv_bias: bool = False, o_bias: bool = False, qk_norm_eps: float | None = None,
        names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    ) -> None:
        own_q, own_kv = heads.of_rank(at.shard)
        self.heads, self.window, self.scale = Heads(len(own_q), len(own_kv), heads.dim), window, scale
        self.qk_norms = [RMSNorm(at / name, heads.dim, qk_norm_eps) for name in ("q_norm", "k_norm") if qk_norm_eps]
        q_rows, kv_rows = (range(own.start * heads.dim, own.stop * heads.dim) for own in (own_q, own_kv))
        q, kv = (heads.queries * heads.dim, [q_rows]), (heads.kv * heads.dim, [kv_rows])
        self.qkv = ColumnParallelLinear(at, dict(zip(names[:3], (q, kv, kv), strict=True)), width, qkv_bias)
        self.o = RowParallelLinear(at / names[3], width, heads.queries * heads.dim, q_rows, o_bias)
        self.cache = at.cache(CacheSpec(len(own_kv), heads.dim, window))

    def __call__(self, x: Normed, batch: Batch) -> Projection:
        qkv = self.qkv(x)
        qkv = qkv.view(len(qkv), -1, self.heads.dim)
        keys, values, k_scale, v_scale = batch.caches[self.cache]
        slots, page_table = batch.slots[self.cache], batch.page_tables[self.cache]
        q_norm, k_norm = [norm.weight.value for norm in self.qk_norms] or (None, None)
        eps = self.qk_norms[0].eps if self.qk_norms else 0.0
        if batch.decodes and has_fused_decode(qkv, keys):
            rounds = self.heads.dim == BLOCK and self.o.weight.takes_fp8(len(qkv), qkv.dtype)
            out_scale = qkv.new_empty((len(qkv), self.heads.queries), dtype=torch.float32) if rounds else None
            out = fused_decode(
                qkv, batch.cos_sin, keys, values, page_table, batch.kv_lens, k_scale=k_scale, v_scale=v_scale,
                q_norm=q_norm, k_norm=k_norm, eps=eps, scale=self.scale, window=self.window, out_scale=out_scale
            )
            if out_scale is not None:
                return self.o(QuantizedActivation(out.flatten(1), out_scale, qkv.dtype))
        else:
            q, k, v = qkv.split([self.heads.queries, self.heads.kv, self.heads.kv], dim=1)
            q = rope_store_kv(
                q, k, v, batch.cos_sin, batch.positions, keys, values, slots, q_norm=q_norm, k_norm=k_norm, eps=eps,
                k_scale=k_scale, v_scale=v_scale
            )
            out = paged_attention(
                q, keys, values, page_table, batch.kv_lens, cu_seqlens_q=batch.cu_seqlens_q,
                max_seqlen_q=batch.max_seqlen_q, scale=self.scale, window=self.window, k_scale=k_scale, v_scale=v_scale
            )
        return self.o(out.flatten(1))
