"""Copies a matrix that a checkpoint holds quantised. It is unpacked on its device, some rows at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers.encoding import Encoding, Layout
from warploom.layers.parameter import Parameter, StoredTensor
from warploom.layers.shard import Part
from warploom.primitives.integers import cdiv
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
        assert tensor.encoding is not None
        order = None if layout.orders is None else layout.orders[row // layout.shape[-2]]
        groups = _stored_groups(tensor.encoding, part, layout, order).to(device)
        order = None if order is None else order.to(device)
        for codes, scale, zero in _pieces(tensor, part, device):
            codes, scale, zero = part.take_columns(codes).to(device), scale[:, groups], zero[:, groups]
            if order is not None:
                codes = codes.index_select(1, order.clamp(min=0))
                if layout.shape != matrix.shape:
                    codes = codes.where(order >= 0, zero.repeat_interleave(len(order) // len(groups), 1))
            values[row:row + len(codes)].view(torch.uint8
                                              ).copy_(pack_nibbles(codes) if layout.format.bits == 4 else codes)
            scale = _as_scales(layout.format, scale, zero)[::rows_a_scale]
            scales[scale_row:scale_row + len(scale), :scale.shape[1]] = scale
            row, scale_row = row + len(codes), scale_row + len(scale)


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
    encoding, cut = tensor.encoding, part.cut
    assert encoding is not None
    stored, scale = tensor.read_for(cut), encoding.scale()
    middle = torch.tensor(_MIDDLE if encoding.name == "int4" else 0, dtype=torch.uint8)
    zero = encoding.zero() if encoding.zero else middle.expand(scale.shape)
    step = cdiv(_CPU_PIECE if device.type == "cpu" else _GPU_PIECE, part.whole[-1] * BLOCK) * BLOCK
    experts = part.spans(0) if len(part.whole) > 2 else None
    for at in [...] if experts is None else [expert for span in experts for expert in span]:
        for span in part.spans(len(part.whole) - 2):
            for first in range(span.start, span.stop, step):
                rows: slice | Tensor = slice(first, min(first + step, span.stop))
                if cut is not None and cut.axis == 0 and cut.order is not None:
                    rows = cut.order[rows]
                yield _Rows(
                    encoding.unpack(stored[at], rows, device), scale[at][rows].to(device), zero[at][rows].to(device)
                )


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
