"""Linear layers, split as in Megatron-LM: a column-parallel one feeds a row-parallel one, so a block needs one sum."""

from torch import Tensor

from warploom.layers.activation import Activation, QuantizedActivation
from warploom.layers.norm import Normed, Projection
from warploom.layers.parameter import Parameter, Scope
from warploom.layers.shard import Cut, Part
from warploom.ops.rowwise import silu_mul, silu_mul_fp8


class ColumnParallelLinear:
    """Modules that read the same x, as one matrix. Each has its count of outputs, and this rank's spans of them.

    The spans are of the outputs in `order`, if there is one.
    """
    def __init__(
        self, at: Scope, modules: dict[str, tuple[int, list[range]]], inputs: int, bias: bool,
        order: Tensor | None = None
    ) -> None:
        def parts(tensor: str, *columns: int) -> dict[str, Part]:
            return {
                (at / module).name(tensor): Part((rows, *columns), Cut(0, tuple(own), order))
                for module, (rows, own) in modules.items()
            }

        self.weight = at.matrix(parts("weight", inputs), at.format_for(inputs))
        self.bias = at.parameter(parts("bias")) if bias else None

    def __call__(self, x: Tensor | Normed) -> Tensor:
        if isinstance(x, Normed) and x.fuses:
            return self._fused_gemv(x, gated=False)
        return self.weight.dense(x.compute_for(self.weight) if isinstance(x, Normed) else x, self._bias)

    def gated(self, x: Tensor | Normed, down: Parameter) -> Activation:
        """`silu_mul` of the result, in the form that `down` takes."""
        if isinstance(x, Normed) and x.fuses:
            return self._fused_gemv(x, gated=True)
        gate_up = self(x)
        if down.takes_fp8(len(gate_up), gate_up.dtype):
            return QuantizedActivation(*silu_mul_fp8(gate_up), gate_up.dtype)
        return silu_mul(gate_up)

    @property
    def _bias(self) -> Tensor | None:
        return self.bias.value if self.bias else None

    def _fused_gemv(self, x: Normed, gated: bool) -> Tensor:
        return self.weight.fused_gemv(x.residual.stream, self._bias, norm=x.weight, eps=x.eps, gated=gated)


class RowParallelLinear:
    """A rank has its `own` span of the inputs in `order`, and gives its term of the result. Rank 0 adds the bias."""
    def __init__(
        self, at: Scope, outputs: int, inputs: int, own: range, bias: bool, order: Tensor | None = None
    ) -> None:
        self.weight = at.matrix({at.name(): Part((outputs, inputs), Cut(1, (own,), order))}, at.format_for(inputs))
        self.bias = at.parameter({at.name("bias"): Part((outputs,))}) if bias and at.shard.rank == 0 else None

    def __call__(self, x: Activation) -> Projection:
        return Projection(x, self.weight, self.bias.value if self.bias else None)
