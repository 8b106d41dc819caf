"""How a layer declares its weights: the stored tensors that make up each, this rank's part, and its format.

Declaring copies and allocates no weight. The checkpoint may lack the tensors, or not fit them: loading checks that.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers.cache import CacheSpec, StateSpec
from warploom.layers.encoding import Encoding, Layout, exact_layouts
from warploom.layers.shard import Cut, Part, Shape, Shard
from warploom.quant.formats import BLOCK, INT4, INT4_GROUP_SIZES, INT8, Format, format_named


class StoredTensor(NamedTuple):
    """A tensor that is still in its file."""

    shape: Shape
    dtype: torch.dtype
    read: Callable[[], Tensor]
    mapped: Callable[[], Tensor] | None = None  # Reads only what is used, if `read` may not.
    encoding: Encoding | None = None  # Of a quantised matrix. `shape` then counts weights, which `read` gives packed.

    def read_for(self, cut: Cut | None) -> Tensor:
        """All of it, for a rank that will use only this."""
        return (self.read if cut is None else self.mapped or self.read)()


@dataclass(eq=False)
class Parameter:
    """One of a model's weights: these stored tensors, one after the other in its memory."""

    parts: dict[str, Part]
    shape: Shape
    dtype: torch.dtype | None = None  # Unless it has a format. None is the model's.
    offset: float = 0.0  # Added to what is stored.
    gain: float = 1.0  # Multiplies that sum.
    is_matrix: bool = False  # Only then may parts be stored quantised. Without a layout, they are dequantised.
    layout: Layout | None = None  # If it is quantised in memory.
    quantizes: bool = False  # Whether loading rounds it to that layout's format, or only repacks it.
    reach: float = 1.0  # The share of it that one token reads.
    # Loading sets these.
    value: Tensor = field(init=False, repr=False)
    scale: Tensor | None = field(default=None, init=False, repr=False)
    orders: Tensor | None = field(default=None, init=False, repr=False)  # The layout's, on the device.

    @property
    def format(self) -> Format | None:
        return None if self.layout is None else self.layout.format

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.value, self.scale, self.orders) if tensor is not None]

    @functools.cached_property
    def inverse_peak(self) -> float:
        """The power of two that brings its largest value just under 1. The first use waits for the device."""
        return 2.0**-math.frexp(self.value.abs().max().item())[1]


def value_of(parameter: Parameter | None) -> Tensor | None:
    return None if parameter is None else parameter.value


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
    states: list[StateSpec] = field(default_factory=list)
    optional: set[str] = field(default_factory=set)  # Tensors that may be stored, and go unused.

    def __truediv__(self, module: str | int) -> "Scope":
        return dataclasses.replace(self, prefix=f"{self.prefix}{module}.")

    def replicated(self) -> "Scope":
        """For layers that every rank has whole, so that their results need no sum."""
        return dataclasses.replace(self, shard=Shard())

    def name(self, tensor: str = "weight") -> str:
        return self.prefix + tensor

    def stored_dtypes(self, names: Iterable[str]) -> set[torch.dtype]:
        return {self.tensors[name].dtype for name in names if name in self.tensors}

    def encoding(self, name: str, shape: Shape) -> Encoding | None:
        """None also for a tensor that is missing or misshapen."""
        tensor = self.tensors.get(name)
        return tensor.encoding if tensor is not None and tensor.shape == shape else None

    def act_order(self, name: str, shape: Shape) -> Tensor | None:
        """The order into which loading sorts a matrix's columns. Inputs that come in it need no gather."""
        encoding = self.encoding(name, shape)
        return encoding.act_order() if encoding and self._keeps(encoding, self.format) else None

    def parameter(self, parts: dict[str, Part], shape: Shape | None = None) -> Parameter:
        """By default its parts are joined along their first axis."""
        if self.shard.ranks == 1:
            parts = {name: Part(part.whole) if part.is_whole else part for name, part in parts.items()}
        shapes = [part.shape for part in parts.values()]
        self.parameters.append(Parameter(parts, shape or (sum(each[0] for each in shapes), *shapes[0][1:])))
        return self.parameters[-1]

    def scales(self, tensor: str, count: int) -> Parameter:
        """A vector that stays in float32."""
        scales = self.parameter({self.name(tensor): Part((count,))})
        scales.dtype = torch.float32
        return scales

    def matrix(self, parts: dict[str, Part], format: Format | None) -> Parameter:
        """The weight of a GEMM."""
        matrix = self.parameter(parts)
        self.lay_out([matrix], format)
        return matrix

    def lay_out(self, matrices: list[Parameter], format: Format | None) -> None:
        """Gives weights one format. Those that are stored quantised keep their values, unless `format` is another."""
        stored = [self._kept_parts(matrix, format) for matrix in matrices]
        layouts = exact_layouts([(m.shape, s) for m, s in zip(matrices, stored, strict=True)]) if all(stored) else None
        for at, matrix in enumerate(matrices):
            matrix.is_matrix = True
            if layouts:
                matrix.layout = layouts[at]
            elif format:
                matrix.layout = Layout(format, matrix.shape, format.scale_shape(matrix.shape[:-1], matrix.shape[-1]))
                matrix.quantizes = True
            self._check_cuts(matrix)

    def _keeps(self, encoding: Encoding, format: Format | None) -> bool:
        return format is None or encoding.name in {each.name for each in (format, self.format) if each}

    def _kept_parts(self, matrix: Parameter, format: Format | None) -> list[tuple[Encoding, Part]]:
        """All of them, or none."""
        encoded = ((self.encoding(name, part.whole), part) for name, part in matrix.parts.items())
        kept = [(encoding, part) for encoding, part in encoded if encoding and self._keeps(encoding, format)]
        return kept if len(kept) == len(matrix.parts) else []

    def _check_cuts(self, matrix: Parameter) -> None:
        for name, (whole, cut) in matrix.parts.items():
            if cut is None or len(whole) > 2 or (format := matrix.format) is None:  # Experts stay whole.
                continue
            share = f"each would get {len(cut.spans[0])} {('rows', 'columns')[cut.axis]} of {name}"
            edges = {edge for span in cut.spans for edge in (span.start, span.stop)} - {whole[cut.axis]}
            if matrix.quantizes:
                if not format.fits(matrix.shape[-1]):
                    raise self.shard.refusal(f"{share}, which cuts its {format.name} groups of {format.group_size}")
            elif (encoding := self.encoding(name, whole)) and encoding.has_blocks and any(at % BLOCK for at in edges):
                raise self.shard.refusal(f"{share}, which cuts its FP8 blocks of {BLOCK}")

    def format_for(self, *sizes_k: int) -> Format | None:
        """The user's format. Matrices whose K does not fit that get int4 in smaller groups, or else int8."""
        if self.format is None:
            return None
        formats = [self.format]
        if self.format.name == INT4.name:  # A K that does not fit a group fits no larger one.
            formats += [format_named("format", INT4.name, size) for size in sorted(INT4_GROUP_SIZES, reverse=True)]
        return next((format for format in formats if all(map(format.fits, sizes_k))), INT8)

    def cache(self, spec: CacheSpec) -> int:
        """The place of the layer's cache among those of a step."""
        self.caches.append(spec)
        return len(self.caches) - 1

    def state(self, spec: StateSpec) -> int:
        """The same for a recurrent layer's state."""
        self.states.append(spec)
        return len(self.states) - 1
