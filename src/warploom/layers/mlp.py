"""The two kinds of feed-forward layer: a gated MLP, and a mixture of such experts (MoE)."""

from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers.linear import ColumnParallelLinear, RowParallelLinear
from warploom.layers.norm import Normed, Projection
from warploom.layers.parameter import Part, Scope
from warploom.layers.shard import Cut
from warploom.ops.gemm import linear
from warploom.ops.moe import fused_moe
from warploom.ops.moe.route import route
from warploom.runtime.checks import FP8
from warploom.runtime.errors import CheckpointError


class MLP:
    """`down(silu(gate(x)) * up(x))`. Ranks split its inner width. With two `names`, the first is gate and up in one."""
    def __init__(
        self, at: Scope, width: int, inner: int, *, bias: bool = False,
        names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    ) -> None:
        own, (*gate_up, down) = at.shard.span(inner, "columns of the MLP"), names
        rows = (inner, [own]) if len(gate_up) == 2 else (2 * inner, [own, range(inner + own.start, inner + own.stop)])
        self.gate_up = ColumnParallelLinear(at, dict.fromkeys(gate_up, rows), width, bias)
        self.down = RowParallelLinear(at / down, width, inner, own, bias)

    def __call__(self, x: Tensor | Normed) -> Projection:
        return self.down(self.gate_up(x, gated=True))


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

        def parts(tensors: tuple[str, ...], rows: int, columns: int) -> dict[str, Part]:
            if "{}" not in names.down:
                return {at.name(tensors[0]): Part((experts, rows, columns), Cut(0, (own,)))}
            return {
                at.name(name.format(expert)): Part((rows // len(tensors), columns))
                for expert in own
                for name in tensors
            }

        self.router = at.matrix({at.name(names.router): Part((experts, width))}, None)
        if at.stored_dtypes(self.router.parts) & {torch.float32, torch.float64}:
            self.router.dtype = torch.float32  # Rounding it would change close choices.
        gate_up, down = parts(names.gate_up, 2 * inner, width), parts((names.down,), width, inner)
        # `fused_moe` takes both in one format.
        format, keeps_fp8 = at.format_for(width, inner), at.stored_dtypes([*gate_up, *down]) == {FP8}
        self.gate_up = at.matrix(gate_up, format, (len(own), 2 * inner, width), keeps_fp8)
        self.down = at.matrix(down, format, (len(own), width, inner), keeps_fp8)
        self.gate_up.reach = self.down.reach = top_k / experts

    def __call__(self, normed: Normed) -> Tensor:
        x = normed.compute()
        logits = linear(
            x, self.router.value, w_scale=self.router.scale,
            out=x.new_empty((len(x), self.experts), dtype=torch.float32)
        )
        ids, weights = route(logits, self.top_k, renormalize=self.renormalize)
        return fused_moe(
            x, self.gate_up.value, self.down.value, ids, weights, gate_up_scale=self.gate_up.scale,
            down_scale=self.down.scale, first_expert=self.own.start, num_experts=self.experts,
            shared_output=self.shared(x).compute() if self.shared else None
        )
