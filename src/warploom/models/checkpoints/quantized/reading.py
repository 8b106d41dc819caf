"""What the readers share: taking settings and tensors, and refusing by name those that do not fit."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warploom.layers.encoding import Encoding
from warploom.layers.parameter import StoredTensor
from warploom.layers.shard import Shape
from warploom.models.checkpoints.tensor_files import dtype_name
from warploom.models.config import unsupported
from warploom.primitives.integers import cdiv
from warploom.quant.formats import BLOCK, CHUNK, blocks
from warploom.runtime.errors import CheckpointError

WORDS = (torch.int32,)
INTEGERS = (torch.int32, torch.int64)


class Settings:
    """An object in config.json."""
    def __init__(self, path: str, values: object) -> None:
        if not isinstance(values, dict):
            raise unsupported(path, values, "an object")
        self.path, self.values = path, values

    def __truediv__(self, name: str) -> "Settings":
        """One that is left out is empty."""
        return Settings(f"{self.path}.{name}", self.values.get(name) or {})

    def refusal(self, name: str, supported: object = None) -> CheckpointError:
        return unsupported(f"{self.path}.{name}", self.values.get(name), supported)

    def one_of(self, name: str, *allowed: object) -> Any:
        """None allows it to be left out. Names come in either case."""
        value = self.values.get(name)
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(each) and value == each for each in allowed):
            raise self.refusal(name, ", ".join(str(each) for each in allowed if each is not None))
        return value

    def forbid(self, *names: str) -> None:
        for name in names:
            if self.values.get(name):
                raise self.refusal(name)

    def is_symmetric(self, name: str, element: str) -> bool:
        symmetric = self.one_of(name, True, False, None) is not False
        if not symmetric and element != "int4":
            raise self.refusal(name, f"zero points with int4, not with {element}")
        return symmetric

    def group_size(self, bits: int) -> int | None:
        """None for a whole row."""
        size, unit = self.values.get("group_size"), CHUNK if bits == 4 else BLOCK
        if type(size) is not int or not (size == -1 or (size > 0 and size % unit == 0)):
            raise self.refusal("group_size", f"with {bits} bits, a multiple of {unit}, or -1 for a scale a channel")
        return None if size == -1 else size


@dataclass
class Tensors:
    """A checkpoint's. A reader takes out those of a matrix, and puts the matrix in."""

    source: str
    by_name: dict[str, StoredTensor]

    def modules(self, *ends: str) -> list[str]:
        """Those with any of these tensors, each with its dot."""
        split = (name.rpartition(".") for name in self.by_name)
        return list(dict.fromkeys(module + dot for module, dot, end in split if end in ends))

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: {name}: {problem}")

    def take(self, name: str, dtypes: Collection[torch.dtype], *shapes: Shape, axes: int | None = None) -> StoredTensor:
        if name not in self.by_name:
            raise CheckpointError(f"{self.source} lacks the tensor {name}")
        tensor = self.by_name.pop(name)
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(dtype_name, dtypes))
            raise CheckpointError(f"{self.source}: {name} is stored as {dtype_name(tensor.dtype)}, not as {expected}")
        if shapes:
            self.which_shape(name, tensor, shapes)
        if axes is not None and (len(tensor.shape) != axes or 0 in tensor.shape):
            raise self.error(name, f"expected {axes} axes that are not empty, got shape {list(tensor.shape)}")
        return tensor

    def which_shape(self, name: str, tensor: StoredTensor, shapes: Sequence[Shape]) -> int:
        if tensor.shape not in shapes:
            expected = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise self.error(name, f"expected shape {expected}, got {list(tensor.shape)}")
        return shapes.index(tensor.shape)

    def take_g_idx(self, name: str, size_k: int, group_size: int | None, required: bool) -> Tensor | None:
        """None if the columns are in order."""
        if not required and name not in self.by_name:
            return None
        g_idx, group_size = self.take(name, INTEGERS, (size_k,)).read().long(), group_size or size_k
        if torch.equal(g_idx, torch.arange(size_k) // group_size):
            return None
        low, high, groups = *map(int, g_idx.aminmax()), cdiv(size_k, group_size)
        if not required and low == high == -1:  # compressed-tensors' mark for one that was never set.
            return None
        if low < 0 or high >= groups:
            raise self.error(name, f"expected groups from 0 to {groups - 1}, got {low if low < 0 else high}")
        return g_idx

    def put(self, name: str, shape: Shape, stored: StoredTensor, encoding: Encoding) -> None:
        if name in self.by_name:
            raise self.error(name, "it is stored both packed and unpacked")
        self.by_name[name] = stored._replace(shape=shape, encoding=encoding)


Reader = Callable[[Tensors], None]


def scale_shapes(shape: Shape, strategy: str, group_size: int | None = None) -> list[Shape]:
    """How a matrix's scales may be stored, with one for each "tensor", "channel", "group" or "block"."""
    *experts, rows, size_k = shape
    if strategy == "tensor":
        return [(*experts, *ones) for ones in ((1,), (), (1, 1))]
    if strategy == "block":
        return [(*experts, blocks(rows), blocks(size_k))]
    return [(*experts, rows, cdiv(size_k, group_size or size_k))]


def by_row(scale: Tensor, shape: Shape, strategy: str) -> Tensor:
    """Stored scales or zero points as `[..., N, groups]`."""
    *experts, rows, _ = shape
    if strategy == "tensor":
        return scale.reshape(*experts, 1, 1).expand(*experts, rows, 1)
    return scale.repeat_interleave(BLOCK, -2)[..., :rows, :] if strategy == "block" else scale
