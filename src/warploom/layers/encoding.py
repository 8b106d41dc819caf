"""A matrix that a checkpoint holds quantised, and the layout in memory that keeps its values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers.shard import Part, Shape
from warploom.primitives.integers import cdiv
from warploom.quant.formats import BLOCK, E4M3, INT4_GROUP_SIZES, Format, blocks, format_named

# From a stored matrix and some of its rows to their uint8 `[rows, K]`, a byte for each weight. The device is the one to
# compute on.
Unpack = Callable[[Tensor, slice | Tensor, torch.device], Tensor]


@dataclass(frozen=True, eq=False)
class Encoding:
    """What the reader of every scheme reduces a matrix `[..., N, K]` to."""

    name: str  # That of the formats with such elements.
    unpack: Unpack
    scale: Callable[[], Tensor]  # [..., N, groups]
    scale_dtype: torch.dtype
    group_size: int | None = None  # None is a whole row. FP8's groups are blocks: `BLOCK` rows share their scales.
    zero: Callable[[], Tensor] | None = None  # Of int4, like `scale`. Without it, all zero points are 8.
    g_idx: Tensor | None = None  # Each column's group, if they are not in order (act order).

    @property
    def has_blocks(self) -> bool:
        return self.name == E4M3.name and self.group_size is not None

    def groups_of(self, columns: Tensor) -> Tensor:
        if self.g_idx is not None:
            return self.g_idx[columns]
        return columns // self.group_size if self.group_size else torch.zeros_like(columns)

    def act_order(self) -> Tensor | None:
        """The columns, sorted by group."""
        return None if self.g_idx is None else self.g_idx.argsort(stable=True)


class Layout(NamedTuple):
    """How a matrix, or a stack of experts' matrices, lies in memory."""

    format: Format
    shape: Shape  # In weights, with any padding.
    scale_shape: Shape
    orders: Tensor | None = None  # int32 [matrices, K]: the column of x that each column meets, or -1 for padding.


# A weight's shape, and the stored matrices that make it up.
Joined = tuple[Shape, Sequence[tuple[Encoding, Part]]]


def exact_layouts(weights: Sequence[Joined]) -> list[Layout] | None:
    """A layout for each, all in one format. None if no format holds them without rounding."""
    encodings = [encoding for _, parts in weights for encoding, _ in parts]
    name = encodings[0].name
    if any(encoding.name != name for encoding in encodings):
        return None
    in_groups = name == "int8" and any(encoding.group_size for encoding in encodings)
    format = format_named("format", name, BLOCK if in_groups else None)
    if format.group_size is None:
        return [Layout(format, shape, _byte_scales(shape, parts)) for shape, parts in weights]

    arranged = [each for weight in weights if (each := _arrange(*weight, format.group_size))]
    if len(arranged) < len(weights):
        return None
    if name == "int4":
        group_size = math.gcd(max(INT4_GROUP_SIZES), *(run for _, run in arranged))
        # An offset of -8 scales is exact in bfloat16 only if the scale is.
        has_offsets = all(each.zero is None and each.scale_dtype == torch.bfloat16 for each in encodings)
        format = format_named("format", name, group_size, zero_points=not has_offsets)
    layouts = []
    for ((*rows, size_k), _), (orders, _) in zip(weights, arranged, strict=True):
        size_k = size_k if orders is None else orders.shape[1]
        layouts.append(Layout(format, (*rows, size_k), format.scale_shape(rows, size_k), orders))
    return layouts


def _byte_scales(shape: Shape, parts: Sequence[tuple[Encoding, Part]]) -> Shape:
    """Blocks stay so if they are those of the joined matrix too. Otherwise each row gets scales of its own."""
    *experts, rows, size_k = shape
    if not any(encoding.has_blocks for encoding, _ in parts):
        return (*experts, rows, 1)
    fit = all(
        encoding.has_blocks and not part.is_reordered and
        (part.shape[-2] % BLOCK == 0 or part.shape[-2] == rows or at == len(parts) - 1)
        for at, (encoding, part) in enumerate(parts)
    )
    return (*experts, blocks(rows) if fit else rows, blocks(size_k))


def _arrange(shape: Shape, parts: Sequence[tuple[Encoding, Part]], unit: int) -> tuple[Tensor | None, int] | None:
    """`Layout.orders`, and a multiple of `unit` that divides every run of columns with one scale.

    None if parts that read the same x differ in their order, or if experts would need padding.
    """
    in_order: dict[int | None, tuple[Tensor, int]] = {}  # There may be thousands of parts, and few kinds.
    orders: dict[int, Tensor] = {}
    row = run = 0
    for encoding, part in parts:
        if encoding.g_idx is not None:
            order, own_run = _sort(encoding.groups_of(part.columns()), unit)
        elif encoding.group_size in in_order:
            order, own_run = in_order[encoding.group_size]
        else:
            order, own_run = in_order[encoding.group_size] = _sort(encoding.groups_of(part.columns()), unit)
        if not torch.equal(orders.setdefault(row // shape[-2], order), order):
            return None
        if len(shape) > 2 and len(order) != shape[-1]:
            return None
        row, run = row + math.prod(part.shape[:-1]), math.gcd(run, own_run)
    unchanged = torch.arange(shape[-1])
    if all(torch.equal(order, unchanged) for order in orders.values()):
        return None, run
    return torch.stack([*orders.values()]).int(), run


def _sort(groups: Tensor, unit: int) -> tuple[Tensor, int]:
    """Sorts columns by their groups, and pads each group to a multiple of `unit`."""
    order, sizes = groups.argsort(stable=True), [size for size in groups.bincount().tolist() if size]
    if all(size % unit == 0 for size in sizes):
        return order, math.gcd(*sizes)
    runs = [
        torch.cat([run, run.new_full((cdiv(len(run), unit) * unit - len(run),), -1)]) for run in order.split(sizes)
    ]
    return torch.cat(runs), unit
