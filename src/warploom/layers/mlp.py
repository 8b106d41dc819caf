"""The two kinds of feed-forward layer: a gated MLP, and a mixture of such experts (MoE)."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers.linear import ColumnParallelLinear, RowParallelLinear
from warploom.layers.norm import Mixture, Normed, Projection
from warploom.layers.parameter import Scope
from warploom.layers.shard import Cut, Part
from warploom.ops.gather_columns import gather_columns
from warploom.ops.moe import fused_moe, fused_moe_norm, has_fused_moe_norm
from warploom.ops.moe.route import route
from warploom.runtime.errors import CheckpointError
from warploom.runtime.graph import between_kernels


class MLP:
    """`down(silu(gate(x)) * up(x))`. Ranks split its inner width. With two `names`, the first is gate and up in one.

    The inner width may have any order, so it takes the one that down's columns are sorted into.
    """
    def __init__(
        self, at: Scope, width: int, inner: int, *, bias: bool = False,
        names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    ) -> None:
        own, (*gate_up, down) = at.shard.span(inner, "columns of the MLP"), names
        rows = (inner, [own]) if len(gate_up) == 2 else (2 * inner, [own, range(inner + own.start, inner + own.stop)])
        order = row_order = at.act_order((at / down).name(), (width, inner))
        if order is not None and len(gate_up) == 1:
            row_order = torch.cat([order, inner + order])
        self.gate_up = ColumnParallelLinear(at, dict.fromkeys(gate_up, rows), width, bias, row_order)
        self.down = RowParallelLinear(at / down, width, inner, own, bias, order)

    def __call__(self, x: Tensor | Normed) -> Projection:
        return self.down(self.gate_up.gated(x, self.down.weight))


class ExpertNames(NamedTuple):
    """What a checkpoint calls an MoE's tensors. With "{}" for its number, each expert has tensors of its own."""

    router: str
    gate_up: tuple[str, ...]
    down: str

    @classmethod
    def fused(cls, module: str, router: str = "gate") -> "ExpertNames":
        """As transformers' own modules hold them."""
        return cls(f"{module}.{router}.weight", (f"{module}.experts.gate_up_proj",), f"{module}.experts.down_proj")

    @classmethod
    def one_by_one(cls, module: str, *matrices: str) -> "ExpertNames":
        gate, up, down = (f"{module}.experts.{{}}.{matrix}.weight" for matrix in matrices)
        return cls(f"{module}.gate.weight", (gate, up), down)

    def count_in(self, at: Scope) -> int:
        return sum(at.name(name.format(0)) in at.tensors for name in (self.router, *self.gate_up, self.down))


class MoE:
    """Ranks are dealt whole experts, and each has the router.

    `spellings` holds the hub's names and then transformers'. `shared` is an expert that every token takes. With
    `renormalize`, a token's routing weights add up to 1.
    """
    def __init__(
        self, at: Scope, width: int, inner: int, *, experts: int, top_k: int, spellings: tuple[ExpertNames, ...],
        renormalize: bool = True, shared: MLP | None = None
    ) -> None:
        self.experts, self.top_k, self.renormalize, self.shared = experts, top_k, renormalize, shared
        self.own = own = at.shard.span(experts, "experts")
        names = max(spellings, key=lambda names: names.count_in(at)) if at.tensors else spellings[-1]
        # Only the files' own size bounds the work of naming every expert's tensors.
        if "{}" in names.down and sum(len(each.parts) for each in at.parameters) // 3 + experts > len(at.tensors):
            raise CheckpointError(
                f"{at.source} holds {len(at.tensors):,} tensors, too few for its config's {experts:,} experts a layer"
            )

        def parts(tensors: tuple[str, ...], shape: tuple[int, int], inner_axis: int) -> dict[str, Part]:
            if "{}" not in names.down:
                return {at.name(tensors[0]): Part((experts, *shape), Cut(0, (own,)))}
            each: dict[str, Part] = {}
            for expert in own:
                order = at.act_order(at.name(names.down.format(expert)), (width, inner))  # As in an `MLP`.
                cut = None if order is None else Cut(inner_axis, (range(inner),), order)
                part = Part((shape[0] // len(tensors), shape[1]), cut)
                each |= {at.name(name.format(expert)): part for name in tensors}
            return each

        self.router = at.matrix({at.name(names.router): Part((experts, width))}, None)
        if at.stored_dtypes(self.router.parts) & {torch.float32, torch.float64}:
            self.router.dtype = torch.float32  # Rounding it would change close choices.
        self.gate_up = at.parameter(parts(names.gate_up, (2 * inner, width), 0), (len(own), 2 * inner, width))
        self.down = at.parameter(parts((names.down,), (width, inner), 1), (len(own), width, inner))
        at.lay_out([self.gate_up, self.down], at.format_for(width, inner))  # `fused_moe` takes both in one format.
        self.gate_up.reach = self.down.reach = top_k / experts

    def __call__(self, normed: Normed) -> Tensor | Mixture:
        x, logits = normed.compute_with_logits(self.router)
        ids, weights = route(logits, self.top_k, renormalize=self.renormalize)
        shared = self.shared(x).compute() if self.shared else None
        if self.gate_up.orders is None:
            if not (has_fused_moe_norm(x) and len(self.own) == self.experts):
                return self._experts(x, ids, weights, shared)
            with_norm = functools.partial(
                fused_moe_norm, x, self.gate_up.value, self.down.value, ids, weights, gate_up_scale=self.gate_up.scale,
                down_scale=self.down.scale, shared_output=shared
            )
            return Mixture(functools.partial(self._experts, x, ids, weights, shared), with_norm)
        # Each expert reads x in an order of its own, so each of a token's slots runs as a token with one expert.
        slots = gather_columns(x, self.gate_up.orders, topk_ids=ids, first_expert=self.own.start)
        terms = self._experts(slots, ids.view(-1, 1), weights.view(-1, 1)).unflatten(0, ids.shape)
        total = torch.empty_like(x)

        def combine() -> None:
            torch.sum(terms, 1, out=total)
            if shared is not None:
                total.add_(shared)

        between_kernels(combine)
        return total

    def _experts(self, x: Tensor, ids: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        return fused_moe(
            x, self.gate_up.value, self.down.value, ids, weights, gate_up_scale=self.gate_up.scale,
            down_scale=self.down.scale, first_expert=self.own.start, num_experts=self.experts, shared_output=shared
        )
