"""How a layer declares its weights: the stored tensors that make up each, this rank's part, and its format.

Declaring reads and allocates nothing. The checkpoint may lack the tensors, or not fit them: loading checks that.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers.shard import Cut, Shape, Shard
from warploom.quant.formats import BLOCK, E4M3, INT8, Format


class StoredTensor(NamedTuple):
    """A tensor that is still in its file."""

    shape: Shape
    dtype: torch.dtype
    read: Callable[[], Tensor]
    mapped: Callable[[], Tensor] | None = None  # Reads only what is used, if `read` may not.


class Part(NamedTuple):
    """A stored tensor's shape, and what this rank takes of it."""

    whole: Shape
    cut: Cut | None = None

    @property
    def shape(self) -> Shape:
        return self.whole if self.cut is None else self.cut.shape(self.whole)


@dataclass(eq=False)
class Parameter:
    """One of a model's weights: these stored tensors, one after the other in its memory."""

    parts: dict[str, Part]
    shape: Shape
    dtype: torch.dtype | None = None  # Unless it has a format. None is the model's.
    gain: float = 1.0  # Multiplies what is stored.
    is_matrix: bool = False  # Parts may be stored as FP8. Unless it is FP8 too, they are widened.
    format: Format | None = None
    quantizes: bool = False  # Whether loading rounds it to that format, or finds it so.
    reach: float = 1.0  # The share of it that one token reads.
    # Loading sets these.
    value: Tensor = field(init=False, repr=False)
    scale: Tensor | None = field(default=None, init=False, repr=False)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.value] if self.scale is None else [self.value, self.scale]


class CacheSpec(NamedTuple):
    """What a layer keeps between steps: each token's keys and values, in pages."""

    kv_heads: int
    head_dim: int
    window: int | None  # The most tokens that a step reads.


@dataclass(frozen=True)
class Scope:
    """A module's place in a checkpoint: `at / "mlp"` is the one within. All scopes of a model share its lists."""

    source: str  # The checkpoint's name, for messages.
    tensors: Mapping[str, StoredTensor]
    shard: Shard = field(default_factory=Shard)
    format: Format | None = None  # What the user asked matrices to be quantised to.
    prefix: str = ""
    parameters: list[Parameter] = field(default_factory=list)
    caches: list[CacheSpec] = field(default_factory=list)
    optional: set[str] = field(default_factory=set)  # Tensors that may be stored, and go unused.

    def __truediv__(self, module: str | int) -> "Scope":
        return dataclasses.replace(self, prefix=f"{self.prefix}{module}.")

    def name(self, tensor: str = "weight") -> str:
        return self.prefix + tensor

    def stored_dtypes(self, names: Iterable[str]) -> set[torch.dtype]:
        return {self.tensors[name].dtype for name in names if name in self.tensors}

    def parameter(self, parts: dict[str, Part], shape: Shape | None = None) -> Parameter:
        """By default its parts are joined along their first axis."""
        if self.shard.ranks == 1:
            parts = {name: Part(part.whole) for name, part in parts.items()}
        shapes = [part.shape for part in parts.values()]
        self.parameters.append(Parameter(parts, shape or (sum(each[0] for each in shapes), *shapes[0][1:])))
        return self.parameters[-1]

    def matrix(
        self, parts: dict[str, Part], format: Format | None, shape: Shape | None = None, keeps_fp8: bool = True
    ) -> Parameter:
        """The weight of a GEMM. One that is stored as FP8 stays so, unless `format` is another."""
        matrix = self.parameter(parts, shape)
        is_kept = keeps_fp8 and format in (None, E4M3) and self.stored_dtypes(parts) == {E4M3.dtype}
        matrix.is_matrix = True
        matrix.format = E4M3 if is_kept else format
        matrix.quantizes = bool(format) and not is_kept
        for name, (whole, cut) in matrix.parts.items():
            if cut is None or len(whole) > 2:  # A cut between experts leaves each whole.
                continue
            share = f"each would get {len(cut.spans[0])} {('rows', 'columns')[cut.axis]} of {name}"
            edges = {edge for span in cut.spans for edge in (span.start, span.stop)} - {whole[cut.axis]}
            if scale_name(name) in self.tensors and any(edge % BLOCK for edge in edges):
                raise self.shard.refusal(f"{share}, which cuts its FP8 blocks of {BLOCK}")
            if format and not format.fits(matrix.shape[-1]):
                raise self.shard.refusal(f"{share}, which cuts its {format.name} groups of {format.group_size}")
        return matrix

    def format_for(self, *sizes_k: int) -> Format | None:
        """The user's format, or int8 for matrices whose K does not fit that."""
        return self.format if self.format is None or all(map(self.format.fits, sizes_k)) else INT8

    def cache(self, spec: CacheSpec) -> int:
        """The place of the layer's cache among those of a step."""
        self.caches.append(spec)
        return len(self.caches) - 1


def scale_name(weight_name: str) -> str:
    """Of a matrix stored in blockwise FP8. Despite the "inv", real value = stored value x this scale."""
    return f"{weight_name}_scale_inv"
