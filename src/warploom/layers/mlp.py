"""The two kinds of feed-forward layer: a gated MLP, and a mixture of such experts (MoE)."""

from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers.linear import ColumnParallelLinear, RowParallelLinear
from warploom.layers.norm import Mixture, Normed, Projection
from warploom.layers.parameter import Scope, value_of
from warploom.layers.shard import Cut, Part
from warploom.ops.gather_columns import gather_columns
from warploom.ops.moe import has_fused_moe_norm
from warploom.ops.moe.route import route
from warploom.runtime.errors import CheckpointError
from warploom.runtime.graph import between_kernels


class MLP:
    """`down(act(gate(x), up(x)))`. Ranks split its inner width. With two `names`, the first is gate and up in one.

    The inner width may have any order, so it takes the one that down's columns are sorted into.
    """
    def __init__(
        self, at: Scope, width: int, inner: int, *, bias: bool = False, act: str = "silu",
        names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    ) -> None:
        own, (*gate_up, down) = at.shard.span(inner, "columns of the MLP"), names
        rows = (inner, [own]) if len(gate_up) == 2 else (2 * inner, [own, range(inner + own.start, inner + own.stop)])
        order = row_order = at.act_order((at / down).name(), (width, inner))
        if order is not None and len(gate_up) == 1:
            row_order = torch.cat([order, inner + order])
        self.gate_up = ColumnParallelLinear(at, dict.fromkeys(gate_up, rows), width, bias, row_order)
        self.down = RowParallelLinear(at / down, width, inner, own, bias, order)
        self.act = act

    def __call__(self, x: Tensor | Normed) -> Projection:
        return self.down(self.gate_up.gated(x, self.act, self.down.weight))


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


class SigmoidRouting(NamedTuple):
    """DeepSeek-V3's. The tensor `selection_bias` steers the choice of experts. The rest are `route`'s arguments."""

    selection_bias: str
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


class MoE:
    """Ranks are dealt whole experts, and each has the router.

    `spellings` holds the hub's names and then transformers'. `shared` is an expert that every token takes. It is
    multiplied by the sigmoid of the module `shared_gate`, whose one row is the router's last in memory. With
    `renormalize`, a token's routing weights add up to 1. With `bias`, the router and the fused experts have biases.
    """
    def __init__(
        self, at: Scope, width: int, inner: int, *, experts: int, top_k: int, spellings: tuple[ExpertNames, ...],
        renormalize: bool = True, shared: MLP | None = None, shared_gate: str | None = None,
        sigmoid: SigmoidRouting | None = None, bias: bool = False, act: str = "silu"
    ) -> None:
        self.experts, self.top_k, self.renormalize, self.shared = experts, top_k, renormalize, shared
        self.sigmoid, self.act = sigmoid, act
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

        gate = {(at / shared_gate).name(): Part((1, width))} if shared_gate else {}
        self.router = at.matrix({at.name(names.router): Part((experts, width))} | gate, None)
        if at.stored_dtypes(self.router.parts) & {torch.float32, torch.float64}:
            self.router.dtype = torch.float32  # Rounding it would change close choices.
        self.gate_up = at.parameter(parts(names.gate_up, (2 * inner, width), 0), (len(own), 2 * inner, width))
        self.down = at.parameter(parts((names.down,), (width, inner), 1), (len(own), width, inner))
        at.lay_out([self.gate_up, self.down], at.format_for(width, inner))  # `fused_moe` takes both in one format.
        self.gate_up.reach = self.down.reach = top_k / experts

        self.selection_bias = self.router_bias = self.gate_up_bias = self.down_bias = None
        if sigmoid:
            self.selection_bias = at.parameter({at.name(sigmoid.selection_bias): Part((experts,))})
            self.selection_bias.dtype = torch.float32
        if bias:
            self.router_bias = at.parameter({at.name(names.router.removesuffix("weight") + "bias"): Part((experts,))})
            self.gate_up_bias, self.down_bias = (
                at.parameter({at.name(f"{name}_bias"): Part((experts, rows), Cut(0, (own,)))})
                for name, rows in ((names.gate_up[0], 2 * inner), (names.down, width))
            )
            self.gate_up_bias.reach = self.down_bias.reach = top_k / experts

    def __call__(self, normed: Normed) -> Tensor | Mixture:
        return self.mix(*normed.compute_with_logits(self.router, value_of(self.router_bias)))

    def mix(self, x: Tensor, logits: Tensor) -> Tensor | Mixture:
        ids, weights = self._route(logits[:, :self.experts])
        shared = self.shared(x).compute() if self.shared else None
        gate = logits[:, self.experts:] if logits.shape[1] > self.experts else None
        shard = {"first_expert": self.own.start, "num_experts": self.experts}
        if self.gate_up.orders is None:
            mixture = self._mixture(x, ids, weights, shared, gate)
            return mixture if has_fused_moe_norm(x) and len(self.own) == self.experts else mixture.compute(**shard)
        # Each expert reads x in an order of its own, so each of a token's slots runs as a token with one expert.
        slots = gather_columns(x, self.gate_up.orders, topk_ids=ids, first_expert=self.own.start)
        terms = self._mixture(slots, ids.view(-1, 1), weights.view(-1, 1)).compute(**shard).unflatten(0, ids.shape)
        total = torch.empty_like(x)

        def combine() -> None:
            torch.sum(terms, 1, out=total)
            if shared is not None:
                total.add_(shared if gate is None else shared * gate.sigmoid())

        between_kernels(combine)
        return total

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        if self.sigmoid is None:
            return route(logits, self.top_k, renormalize=self.renormalize)
        _, scale, groups, top_groups = self.sigmoid
        return route(
            logits, self.top_k, scoring="sigmoid", renormalize=self.renormalize,
            selection_bias=value_of(self.selection_bias), groups=groups, top_groups=top_groups, scale=scale
        )

    def _mixture(
        self, x: Tensor, ids: Tensor, weights: Tensor, shared: Tensor | None = None, gate: Tensor | None = None
    ) -> Mixture:
        arguments = {
            "x": x, "topk_ids": ids, "topk_weights": weights, "gate_up": self.gate_up.value, "down": self.down.value,
            "gate_up_scale": self.gate_up.scale, "down_scale": self.down.scale, "activation": self.act,
            "gate_up_bias": value_of(self.gate_up_bias), "down_bias": value_of(self.down_bias), "shared_output": shared,
            "shared_gate": gate
        }
        return Mixture(arguments)
