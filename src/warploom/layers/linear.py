"""Linear layers, split as in Megatron-LM: a column-parallel one feeds a row-parallel one, so a block needs one sum."""

from torch import Tensor

from warploom.layers import products
from warploom.layers.activation import Activation
from warploom.layers.norm import Normed, Projection
from warploom.layers.parameter import Parameter, Scope, value_of
from warploom.layers.shard import Cut, Part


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
        return products.dense(self.weight, self._input(x), value_of(self.bias))

    def gated(self, x: Tensor | Normed, act: str, down: Parameter) -> Activation:
        """The activation `act` of the result, in a form that `down` takes."""
        return products.gated(self.weight, self._input(x), value_of(self.bias), act, down)

    def _input(self, x: Tensor | Normed) -> Activation:
        return x.compute_for(self.weight) if isinstance(x, Normed) else x


class RowParallelLinear:
    """A rank has its `own` span of the inputs in `order`, and gives its term of the result. Rank 0 adds the bias."""
    def __init__(
        self, at: Scope, outputs: int, inputs: int, own: range, bias: bool, order: Tensor | None = None
    ) -> None:
        self.weight = at.matrix({at.name(): Part((outputs, inputs), Cut(1, (own,), order))}, at.format_for(inputs))
        self.bias = at.parameter({at.name("bias"): Part((outputs,))}) if bias and at.shard.rank == 0 else None

    def __call__(self, x: Activation) -> Projection:
        return Projection(x, self.weight, value_of(self.bias))
