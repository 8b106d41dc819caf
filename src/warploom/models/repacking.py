"""Copies a matrix that a checkpoint holds quantised. It is unpacked on its device, some rows at a time."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.layers.encoding import Encoding, Layout, exact_layouts
from warploom.layers.parameter import Parameter, StoredTensor
from warploom.layers.shard import Part, Shape
from warploom.primitives.integers import cdiv
from warploom.quant import QuantizedWeight
from warploom.quant.formats import BLOCK, MXFP4, Format, format_named, pack_nibbles, with_zero_points

# Weights unpacked at once. They fit a CPU's cache, and hide a GPU's launches.
_CPU_PIECE, _GPU_PIECE = 2**20, 2**23
_MIDDLE = 8  # Symmetric int4's zero point.


class _Rows(NamedTuple):
    """Of one stored matrix, with all its columns."""

    codes: Tensor
    scale: Tensor
    zero: Tensor


def repack(matrix: Parameter, tensors: list[StoredTensor]) -> None:
    """Fills a matrix in its exact layout, from the tensor of each of its parts."""
    layout, device = matrix.layout, matrix.value.device
    assert layout is not None
    assert matrix.scale is not None
    if layout.orders is not None and matrix.orders is not None:
        matrix.orders.copy_(layout.orders)
    values, scales = (tensor.flatten(0, len(layout.shape) - 2) for tensor in (matrix.value, matrix.scale))
    rows_a_scale = 1 if len(scales) == len(values) else BLOCK
    scales.zero_()  # MXFP4's rows of scales are padded.
    row = scale_row = 0
    for tensor, part in zip(tensors, matrix.parts.values(), strict=True):
        order = None if layout.orders is None else layout.orders[row // layout.shape[-2]].long()
        for stored, scale in _repacked_rows(tensor, part, layout, order, device):
            scale = scale[::rows_a_scale]
            values[row:row + len(stored)] = stored
            scales[scale_row:scale_row + len(scale), :scale.shape[1]] = scale
            row, scale_row = row + len(stored), scale_row + len(scale)


def repacked(words: Tensor, shape: Shape, encoding: Encoding) -> QuantizedWeight:
    """One whole matrix that is already on its device. Its groups are in order, and need no padding."""
    part = Part(shape)
    [layout] = exact_layouts([(shape, [(encoding, part)])]) or []
    assert layout.orders is None
    matrix = Parameter({"": part}, shape, layout=layout)
    matrix.value = words.new_empty((shape[0], shape[1] // layout.format.packing), dtype=layout.format.dtype)
    matrix.scale = words.new_empty(layout.scale_shape, dtype=layout.format.scale_dtype)
    repack(matrix, [StoredTensor(shape, words.dtype, lambda: words, encoding=encoding)])
    return QuantizedWeight(matrix.value, matrix.scale)


def _repacked_rows(tensor: StoredTensor, part: Part, layout: Layout, order: Tensor | None,
                   device: torch.device) -> Iterator[QuantizedWeight]:
    """Each row has scales of its own."""
    assert tensor.encoding is not None
    format, groups = layout.format, _stored_groups(tensor.encoding, part, layout, order).to(device)
    order = None if order is None else order.to(device)
    for codes, scale, zero in _pieces(tensor, part, device):
        codes, scale, zero = part.take_columns(codes).to(device), scale[:, groups], zero[:, groups]
        if order is not None:
            codes = codes.gather(1, order.clamp(min=0).expand(len(codes), -1))
            if len(order) > part.shape[-1]:  # Padding gets the code whose real value is 0.
                codes = codes.where(order >= 0, zero.repeat_interleave(len(order) // len(groups), 1))
        stored = pack_nibbles(codes) if format.bits == 4 else codes.view(format.dtype)
        yield QuantizedWeight(stored, _as_scales(format, scale, zero))


def real_rows(tensor: StoredTensor, part: Part, device: torch.device) -> Iterator[Tensor]:
    """The part's real values, as float32 pieces."""
    encoding = tensor.encoding
    assert encoding is not None
    format = format_named("format", encoding.name)
    groups = encoding.groups_of(part.columns()).to(device)
    for codes, scale, zero in _pieces(tensor, part, device):
        if format is MXFP4:
            yield part.take_columns(format.dequantize(pack_nibbles(codes), scale))
        else:
            steps = part.take_columns(codes).to(device).view(format.dtype).float()
            yield (steps - zero[:, groups] if format.bits == 4 else steps) * scale[:, groups].float()


def _pieces(tensor: StoredTensor, part: Part, device: torch.device) -> Iterator[_Rows]:
    """This rank's rows, in its order. A piece is whole blocks of one expert."""
    encoding = tensor.encoding
    assert encoding is not None
    stored, scale = tensor.read_for(part.cut), encoding.scale()
    middle = torch.tensor(_MIDDLE if encoding.name == "int4" else 0, dtype=torch.uint8)
    zero = encoding.zero() if encoding.zero else middle.expand(scale.shape)
    step = cdiv(_CPU_PIECE if device.type == "cpu" else _GPU_PIECE, part.whole[-1] * BLOCK) * BLOCK
    experts: list[Any] = [at for span in part.spans(0) for at in span] if len(part.whole) > 2 else [...]
    for at, rows in itertools.product(experts, _row_pieces(part, step)):
        yield _Rows(encoding.unpack(stored[at], rows, device), scale[at][rows].to(device), zero[at][rows].to(device))


def _row_pieces(part: Part, step: int) -> Iterator[slice | Tensor]:
    order = part.cut.order if part.cut is not None and part.cut.axis == 0 else None
    for span in part.spans(len(part.whole) - 2):
        for first in range(span.start, span.stop, step):
            rows = slice(first, min(first + step, span.stop))
            yield rows if order is None else order[rows]


def _stored_groups(encoding: Encoding, part: Part, layout: Layout, order: Tensor | None) -> Tensor:
    """For each scale of a row in memory, the stored one that it repeats."""
    columns = part.columns() if order is None else part.columns()[order]
    has_blocks = layout.scale_shape[-1] > 1
    return encoding.groups_of(columns[::layout.format.group_size or (BLOCK if has_blocks else len(columns))])


def _as_scales(format: Format, scale: Tensor, zero: Tensor) -> Tensor:
    if format.has_zero_point:
        return with_zero_points(scale, zero)
    if format.has_offset:
        return torch.stack([scale, -_MIDDLE * scale], 2)
    return scale
