"""The row-wise operators in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.activation import activate
from warploom.primitives.gpu.arithmetic import (
    FP8_MAX,
    divide,
    load_wide,
    magnitude,
    narrow,
    scale_for,
    store_narrow,
    widen,
)
from warploom.primitives.gpu.pdl import pdl_sync, prefetch
from warploom.quant import formats
from warploom.runtime.gpu_kernel import gpu_kernel

_PIECE = 1024
_SCALE_BLOCK = tl.constexpr(formats.BLOCK)


def embed(table: Tensor, ids: Tensor, out: Tensor) -> None:
    """A program copies a piece of one row."""
    tokens, width = out.shape
    _embed((tokens, triton.cdiv(width, _PIECE)), table, table.stride(0), ids, out, width, _PIECE)


@gpu_kernel("ids")
def _embed(
    table: tl.tensor, stride: tl.tensor, ids: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    # A decoder's step starts here, and its kernels count on all earlier work being done.
    pdl_sync(LAUNCH_EARLY=False)
    row = table + tl.load(ids + token).to(tl.int64) * stride
    tl.store(out + token * width + column, tl.load(row + column, column < width), column < width)


@triton.jit
def _store_piece(
    out: tl.tensor, scales: tl.tensor | None, start: tl.tensor, values: tl.tensor, width: tl.tensor
) -> None:
    """Stores a row's values from column `start` on. With the row's `scales`, each 128 get one, and are divided by it.

    Values past `width` must be 0 or NaN.
    """
    SIZE: tl.constexpr = values.shape[0]
    if scales is not None:
        blocks = tl.reshape(values, (SIZE // _SCALE_BLOCK, _SCALE_BLOCK))
        divisor = scale_for(tl.max(magnitude(blocks), 1)[:, None], FP8_MAX)
        block = start // _SCALE_BLOCK + tl.arange(0, SIZE // _SCALE_BLOCK)[:, None]
        tl.store(scales + block, divisor, block * _SCALE_BLOCK < width)
        values = tl.reshape(divide(blocks, divisor), (SIZE,))
    column = start + tl.arange(0, SIZE)
    store_narrow(out + column, values, column < width)


_MAX_BLOCK = 8192


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out_scale: Tensor | None, out: Tensor,
    scales: Tensor | None = None
) -> None:
    """A program takes a row, and holds it in registers where it fits."""
    rows, width = x.shape
    if width == 0:
        return
    least, per_warp = (1, 256) if scales is None else (formats.BLOCK, 512)  # A thread stores 16 bytes.
    block = min(max(triton.next_power_of_2(width), least), _MAX_BLOCK)
    _rms_norm(
        (rows,), x, x.stride(0), weight, eps, residual, 0 if residual is None else residual.stride(0), out_scale, out,
        out.stride(0), scales, WIDTH=width, BLOCK=block, num_warps=min(max(block // per_warp, 1), 8)
    )


def rms_norm_fp8(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, scale: Tensor, out: Tensor) -> None:
    rms_norm(x, weight, eps, residual, None, out, scale)


@gpu_kernel("out_scale", "scales")
def _rms_norm(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, eps: float, residual: tl.tensor | None,
    residual_stride: tl.tensor, out_scale: tl.tensor | None, out: tl.tensor, out_stride: tl.tensor,
    scales: tl.tensor | None, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x += row * x_stride
    out += row * out_stride
    if residual is not None:
        residual += row * residual_stride
    if scales is not None:
        scales += row * tl.cdiv(WIDTH, _SCALE_BLOCK)
    line = tl.arange(0, (BLOCK + 31) // 32) * 32
    prefetch(weight + line, (line < WIDTH) & (row == 0))  # Many rows would queue at these lines.
    pdl_sync()

    if out_scale is not None:
        divisor = tl.load(out_scale)
    gain = load_wide(weight + column, column < WIDTH)
    head = _add_residual(x, residual, column, WIDTH)
    squares = head * head
    for start in range(BLOCK, WIDTH, BLOCK):
        rest = _add_residual(x, residual, start + column, WIDTH)
        squares += rest * rest
    scale = tl.rsqrt(tl.sum(squares, 0) / WIDTH + eps)
    if out_scale is not None:
        scale /= divisor

    _store_piece(out, scales, 0, head * scale * gain, WIDTH)
    if WIDTH > BLOCK:
        tl.debug_barrier()  # Another thread may have stored the sums that this one reads back.
        if residual is not None:
            x = residual
        for start in range(BLOCK, WIDTH, BLOCK):
            at = start + column
            scaled = load_wide(x + at, at < WIDTH) * scale
            _store_piece(out, scales, start, scaled * load_wide(weight + at, at < WIDTH), WIDTH)


@triton.jit
def _add_residual(x: tl.tensor, residual: tl.tensor | None, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The values to normalise: x, or the residual once x has been added into it."""
    values = load_wide(x + column, column < WIDTH)
    if residual is not None:
        stored = narrow(values + load_wide(residual + column, column < WIDTH), x.dtype.element_ty)
        tl.store(residual + column, stored, column < WIDTH)
        values = stored.to(tl.float32)
    return values


def post_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor, next_norm: Tensor | None, next_eps: float,
    scale: Tensor | None, out: Tensor | None
) -> None:
    """A program takes a row, in its registers."""
    rows, width = x.shape
    block = triton.next_power_of_2(max(width, 1))
    _post_norm(
        (rows,), x, x.stride(0), weight, eps, residual, residual.stride(0), next_norm, next_eps, scale, out,
        WIDTH=width, BLOCK=block, num_warps=min(max(block // 256, 1), 8)
    )


@gpu_kernel()
def _post_norm(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, eps: float, residual: tl.tensor, residual_stride: tl.tensor,
    next_norm: tl.tensor | None, next_eps: float, scale: tl.tensor | None, out: tl.tensor | None, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, line = column < WIDTH, tl.arange(0, (BLOCK + 31) // 32) * 32
    residual += row * residual_stride + column
    prefetch(weight + line, (line < WIDTH) & (row == 0))
    if next_norm is not None:
        prefetch(next_norm + line, (line < WIDTH) & (row == 0))
    pdl_sync()

    values, before = load_wide(x + row * x_stride + column, inside), load_wide(residual, inside)
    gain = load_wide(weight + column, inside)
    if next_norm is not None:
        next_gain = load_wide(next_norm + column, inside)
    if scale is not None:
        factor = tl.load(scale)
        before, gain = before * factor, gain * factor
    stored = narrow(before + _normalize(values, gain, eps, WIDTH), x.dtype.element_ty)
    tl.store(residual, stored, inside)
    if next_norm is not None:
        store_narrow(out + row * WIDTH + column, _normalize(widen(stored), next_gain, next_eps, WIDTH), inside)


@triton.jit
def _normalize(values: tl.tensor, gain: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps) * gain


def silu_mul(
    gate_up: Tensor, up: Tensor | None, activation: str, out_scale: Tensor | None, round_steps: bool, out: Tensor,
    scales: Tensor | None = None
) -> None:
    """A program takes a piece of one row."""
    rows, width = out.shape
    warps = 4 if scales is None else 2  # A thread stores 16 bytes.
    _silu_mul(
        (rows, triton.cdiv(width, _PIECE)), gate_up, gate_up.stride(0), None if up is None else (up, up.stride(0)),
        out_scale, out, out.stride(0), scales, width, ACTIVATION=activation, ROUND_STEPS=round_steps, BLOCK=_PIECE,
        num_warps=warps
    )


def silu_mul_fp8(gate_up: Tensor, activation: str, scale: Tensor, out: Tensor) -> None:
    silu_mul(gate_up, None, activation, None, False, out, scale)


@gpu_kernel("out_scale", "scales")
def _silu_mul(
    gate_up: tl.tensor, stride: tl.tensor, own_up: tl.tuple | None, out_scale: tl.tensor | None, out: tl.tensor,
    out_stride: tl.tensor, scales: tl.tensor | None, width: tl.tensor, ACTIVATION: tl.constexpr,
    ROUND_STEPS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    column = start + tl.arange(0, BLOCK)
    if scales is not None:
        scales += row * tl.cdiv(width, _SCALE_BLOCK)
    pdl_sync()
    gate = load_wide(gate_up + row * stride + column, column < width)
    ups = gate_up + row * stride + width if own_up is None else own_up[0] + row * own_up[1]
    up = load_wide(ups + column, column < width)
    if ROUND_STEPS:
        gate = widen(narrow(activate(gate, 1.0, ACTIVATION), gate_up.dtype.element_ty))
        product = widen(narrow(gate * up, gate_up.dtype.element_ty))
    else:
        product = activate(gate, up, ACTIVATION)
    if out_scale is not None:
        product /= tl.load(out_scale)
    _store_piece(out + row * out_stride, scales, start, product, width)


def scale_by_expert(weights: Tensor, ids: Tensor, scales: Tensor) -> None:
    _scale_by_expert((triton.cdiv(len(weights), _PIECE),), weights, ids, scales, len(weights), BLOCK=_PIECE)


@gpu_kernel("count")
def _scale_by_expert(
    weights: tl.tensor, ids: tl.tensor, scales: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    pdl_sync()
    scale = tl.load(scales + tl.load(ids + at, inside, other=0), inside)
    tl.store(weights + at, tl.load(weights + at, inside) * scale, inside)


_TILE = 2048  # Elements of a program, unless one group has more.


def quantize_fp8(
    x: Tensor, granularity: str, limit: float, given: Tensor | None, computed: Tensor | None, out: Tensor
) -> None:
    """A program takes one group of columns, in a few rows.

    A group that fits in registers is read once. One scale for the whole tensor takes two more launches first: the
    largest magnitude of each tile, then the largest of those.
    """
    scale = given if computed is None else computed
    assert scale is not None
    (rows, width), shared = x.shape, granularity == "tensor"
    columns = max(formats.BLOCK if granularity == "block" else width, 1)
    if shared:  # Any columns can then be a group.
        columns = min(columns, _TILE)
    groups = max(triton.cdiv(width, columns), 1) if shared else scale.shape[1]
    block = min(triton.next_power_of_2(columns), _MAX_BLOCK)
    block_rows = max(_TILE // block, 1)
    tiles = triton.cdiv(rows, block_rows) * groups
    source = (x, x.stride(0), rows, width, groups)

    if shared and computed is not None:
        maxima = x.new_empty(tiles, dtype=torch.float32)
        _measure((tiles,), *source, maxima, BLOCK_ROWS=block_rows, BLOCK=block)
        _choose_scale((1,), maxima, tiles, limit, computed, BLOCK=_MAX_BLOCK, num_warps=8)
    _quantize(
        (tiles,), *source, limit, scale, *((0, 0) if shared else scale.stride()), out, out.stride(0),
        COMPUTES=computed is not None and not shared, BLOCK_ROWS=block_rows, BLOCK=block,
        PIECES=triton.cdiv(columns, block), num_warps=4 if block <= _TILE else 8
    )


@triton.jit
def _tile(groups: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows [BLOCK_ROWS, 1], its group, and that group's columns [1, BLOCK]."""
    band, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    band, group = band.to(tl.int64), group.to(tl.int64)
    row = band * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = group * BLOCK + tl.arange(0, BLOCK)
    return row[:, None], group, column[None, :]


@gpu_kernel("rows", "groups")
def _measure(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, groups: tl.tensor, maxima: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, _, column = _tile(groups, BLOCK_ROWS, BLOCK)
    pdl_sync()
    values = load_wide(x + row * x_stride + column, (row < rows) & (column < width))
    tl.store(maxima + tl.program_id(0), tl.max(tl.max(magnitude(values), 1), 0))


@gpu_kernel("count")
def _choose_scale(maxima: tl.tensor, count: tl.tensor, limit: float, scale: tl.tensor, BLOCK: tl.constexpr) -> None:
    sizes = tl.zeros((BLOCK,), tl.float32)
    pdl_sync()
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sizes = tl.maximum(sizes, load_wide(maxima + at, at < count))
    tl.store(scale + tl.arange(0, 1), scale_for(tl.max(sizes, 0)[None], limit))


@gpu_kernel("rows", "groups", "scale", "scale_row_stride", "scale_group_stride")
def _quantize(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, groups: tl.tensor, limit: float,
    scale: tl.tensor, scale_row_stride: tl.tensor, scale_group_stride: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    COMPUTES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr
) -> None:
    """A group of several `PIECES` is a whole row. All but its first piece are read twice."""
    row, group, column = _tile(groups, BLOCK_ROWS, BLOCK)
    x += row * x_stride
    out += row * out_stride
    scale += row * scale_row_stride + group * scale_group_stride
    is_row = row < rows
    pdl_sync()

    head = load_wide(x + column, is_row & (column < width))
    if COMPUTES:
        sizes = magnitude(head)
        for piece in range(1, PIECES):
            at = piece * BLOCK + column
            sizes = tl.maximum(sizes, magnitude(load_wide(x + at, is_row & (at < width))))
        divisor = scale_for(tl.max(sizes, 1)[:, None], limit)
        tl.store(scale, divisor, is_row)
    else:
        divisor = tl.load(scale, is_row, other=1.0)

    store_narrow(out + column, divide(head, divisor), is_row & (column < width))
    for piece in range(1, PIECES):
        at = piece * BLOCK + column
        inside = is_row & (at < width)
        store_narrow(out + at, divide(load_wide(x + at, inside), divisor), inside)


_BLOCK_ROWS = 8


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor) -> None:
    """A program takes a few rows, each one head of one token."""
    tokens, heads, head_dim = out.shape
    _merge_halves(
        (triton.cdiv(tokens * heads, _BLOCK_ROWS),), out_a, out_a.stride(), lse_a, lse_a.stride(0), out_b,
        out_b.stride(), lse_b, lse_b.stride(0), out, lse, tokens, HEADS=heads, HEAD_DIM=head_dim,
        BLOCK_ROWS=_BLOCK_ROWS, BLOCK_DIM=triton.next_power_of_2(head_dim)
    )


@gpu_kernel("lse_a", "lse_a_stride", "lse_b", "lse_b_stride", "tokens")
def _merge_halves(
    out_a: tl.tensor, a_strides: tl.tuple, lse_a: tl.tensor, lse_a_stride: tl.tensor, out_b: tl.tensor,
    b_strides: tl.tuple, lse_b: tl.tensor, lse_b_stride: tl.tensor, out: tl.tensor, lse: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> None:
    row = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    token, head, feature = row // HEADS, row % HEADS, tl.arange(0, BLOCK_DIM)[None, :]
    is_row = token < tokens
    inside = is_row & (feature < HEAD_DIM)
    pdl_sync()

    log_a = load_wide(lse_a + token * lse_a_stride + head, is_row)
    log_b = load_wide(lse_b + token * lse_b_stride + head, is_row)
    a = load_wide(out_a + token * a_strides[0] + head * a_strides[1] + feature, inside)
    b = load_wide(out_b + token * b_strides[0] + head * b_strides[1] + feature, inside)

    top = tl.maximum(log_a, log_b)
    weight_a, weight_b = tl.exp(log_a - top), tl.exp(log_b - top)
    total = weight_a + weight_b  # NaN if both halves are empty, and then never used.
    has_a, has_b = log_a != float("-inf"), log_b != float("-inf")
    a = tl.where(has_a, a * (weight_a / total), 0.0)
    b = tl.where(has_b, b * (weight_b / total), 0.0)
    store_narrow(out + row * HEAD_DIM + feature, a + b, inside)
    tl.store(lse + row, tl.where(has_a | has_b, top + tl.log(total), top), is_row)
