"""Grouped-query attention (GQA) with RoPE, over a paged KV cache. Ranks split the heads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.layers.activation import QuantizedActivation
from warploom.layers.cache import Batch, CacheSpec
from warploom.layers.linear import ColumnParallelLinear, RowParallelLinear
from warploom.layers.norm import Normed, Projection, RMSNorm
from warploom.layers.parameter import Scope, value_of
from warploom.layers.products import takes_fp8
from warploom.layers.shard import Cut, Part, Shard
from warploom.ops.attention import paged_attention
from warploom.ops.attention.fused_decode import fused_decode, has_fused_decode, has_fused_drafts
from warploom.ops.rope_store_kv import rope_store_kv
from warploom.ops.rowwise import activation_mul
from warploom.quant.formats import BLOCK
from warploom.runtime import modes

ALL_OF_THE_TABLE, NO_ROPE = slice(None), slice(0)


class Heads(NamedTuple):
    queries: int
    kv: int
    dim: int

    def rows(self, heads: range) -> range:
        return range(heads.start * self.dim, heads.stop * self.dim)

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
    """A layer of attention, with its projections.

    Args:
        qk_norms: Those that each head of q and of k passes: before RoPE with `norm_first`, or else after it.
        v_norm: Whether each head of v passes a norm with no weight, and with the epsilon of `qk_norms`.
        rope: This layer's columns of RoPE's table. It turns as many of a head's features.
        proportional: As in `rope_store_kv`, like `interleaved`.
        sinks: Whether each head has a sink, in the tensor of that name.
        gated: Whether each head of q is stored with a gate behind it, whose sigmoid multiplies the head's result.
        k_eq_v: Whether k's projection also gives v.
        kv_from: An earlier layer whose cache this one reads. It then has no k and no v, and only q has a norm.
        names: The modules of q, k, v and the output. If there are two, the first is q, k and v in one.
    """
    def __init__(
        self, at: Scope, width: int, heads: Heads, *, window: int | None = None, scale: float | None = None,
        qkv_bias: bool = False, o_bias: bool = False, qk_norms: Sequence[RMSNorm] = (), norm_first: bool = True,
        rope: slice = ALL_OF_THE_TABLE, interleaved: bool = False, softcap: float | None = None, sinks: bool = False,
        gated: bool = False, v_norm: bool = False, proportional: bool = False, k_eq_v: bool = False,
        kv_from: "Attention | None" = None, names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    ) -> None:
        own_q, own_kv = heads.of_rank(at.shard)
        self.heads, self.window, self.scale = Heads(len(own_q), len(own_kv), heads.dim), window, scale
        self.qk_norms, self.norm_first, self.rope, self.interleaved = qk_norms, norm_first, rope, interleaved
        self.softcap, self.gate_width = softcap, len(own_q) * heads.dim * gated
        self.v_norm, self.proportional = v_norm, proportional
        self.may_fuse = not (v_norm or proportional or k_eq_v or kv_from)  # `fused_decode` has none of these.
        self.stores, modules = kv_from is None, [*_qkv_rows(heads, own_q, own_kv, names[:-1], gated).items()]
        self.qkv = ColumnParallelLinear(at, dict(modules[:1 if kv_from else 2 if k_eq_v else 3]), width, qkv_bias)
        self.o = RowParallelLinear(at / names[-1], width, heads.queries * heads.dim, heads.rows(own_q), o_bias)
        self.sinks = at.parameter({at.name("sinks"): Part((heads.queries,), Cut(0, (own_q,)))}) if sinks else None
        self.cache: int = kv_from.cache if kv_from else at.cache(CacheSpec(len(own_kv), heads.dim, window))

    def __call__(self, x: Tensor | Normed, batch: Batch) -> Projection:
        projected = self.qkv(x)
        gate, qkv = projected[:, :self.gate_width], projected[:, self.gate_width:].unflatten(1, (-1, self.heads.dim))
        out = self.attend(qkv, batch)
        return self.o(activation_mul(gate, out, "sigmoid") if self.gate_width and isinstance(out, Tensor) else out)

    def attend(self, qkv: Tensor, batch: Batch) -> Tensor | QuantizedActivation:
        """From `[tokens, heads of q, k and v, head_dim]` to the rows for the output projection, before any gate."""
        keys, values, k_scale, v_scale = batch.caches[self.cache]
        slots, page_table, cos_sin = batch.slots[self.cache], batch.page_tables[self.cache], batch.cos_sin[:, self.rope]
        scales: dict[str, Any] = {"k_scale": k_scale, "v_scale": v_scale}
        rotation: dict[str, Any] = {"interleaved": self.interleaved}
        if self.qk_norms:
            q_norm, k_norm = self.qk_norms[0], self.qk_norms[-1]
            rotation.update(
                q_norm=q_norm.weight.value, k_norm=k_norm.weight.value, norm_first=self.norm_first, eps=q_norm.eps
            )
        scoring: dict[str, Any] = {
            "scale": self.scale, "window": self.window, "softcap": self.softcap, "sinks": value_of(self.sinks)
        } | scales
        shares = (self.window is None and batch.prefixes) or False
        if batch.decodes and self.may_fuse and not shares and has_fused_decode(qkv, keys):
            rounds = self.heads.dim == BLOCK and not self.gate_width and takes_fp8(self.o.weight, len(qkv), qkv.dtype)
            out_scale = qkv.new_empty((len(qkv), self.heads.queries), dtype=torch.float32) if rounds else None
            out = fused_decode(
                qkv, cos_sin, keys, values, page_table, batch.kv_lens, **rotation, **scoring, out_scale=out_scale
            )
            return out.flatten(1) if out_scale is None else QuantizedActivation(out.flatten(1), out_scale, qkv.dtype)
        if modes.verifying.get() and self.may_fuse and has_fused_drafts(qkv, keys, page_table):
            return fused_decode(
                qkv, cos_sin, keys, values, page_table, batch.kv_lens, **rotation, **scoring, slots=slots
            ).flatten(1)
        q, kv = qkv[:, :self.heads.queries], qkv[:, self.heads.queries:]
        k, v = kv[:, :self.heads.kv], kv[:, -self.heads.kv:]  # They may be the same heads, or none.
        rotation.update(v_norm=self.v_norm, proportional=self.proportional, **scales if self.stores else {})
        written = (keys, values) if self.stores else (k.new_empty((*keys.shape[:2], *k.shape[1:])),) * 2
        q = rope_store_kv(q, k, v, cos_sin, batch.positions, *written, slots, **rotation)
        return paged_attention(
            q, keys, values, page_table, batch.kv_lens, cu_seqlens_q=batch.cu_seqlens_q,
            max_seqlen_q=batch.max_seqlen_q, share_prefixes=shares, **scoring
        ).flatten(1)


def _qkv_rows(heads: Heads, own_q: range, own_kv: range, names: Sequence[str],
              gated: bool) -> dict[str, tuple[int, list[range]]]:
    """For `ColumnParallelLinear`. All gates come first in memory, so that q, k and v lie together."""
    q_size, kv_size = heads.queries * (1 + gated), heads.kv
    q = [range(2 * head + at, 2 * head + at + 1) for at in (1, 0) for head in own_q] if gated else [own_q]
    modules = [(q_size, q), (kv_size, [own_kv]), (kv_size, [own_kv])]
    if len(names) == 1:
        k, v = (range(first + own_kv.start, first + own_kv.stop) for first in (q_size, q_size + kv_size))
        modules = [(q_size + 2 * kv_size, [*q, k, v])]
    return {name: (size * heads.dim, [*map(heads.rows, own)]) for name, (size, own) in zip(names, modules, strict=True)}
