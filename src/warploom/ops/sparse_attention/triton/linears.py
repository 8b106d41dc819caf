"""A layer's float32 projections of its nodes: one launch forward, and two backward.

On a small graph each of torch's products, transposes and sums costs the host more than these launches do. All weights
are contiguous and `[width, features]`, and so are the results and their gradients in their last axes.
"""

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.sparse_attention.triton import tuning
from warploom.ops.sparse_attention.triton.sums import pick, sum_parts
from warploom.primitives.gpu.arithmetic import INTERPRETED
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

Tensors = tuple[Tensor, ...]


def is_worthwhile(x: Tensor, width: int, count: int) -> bool:
    """For `count` projections. The GPU's time counts for large ones, and cuBLAS may be allowed fewer bits."""
    rows, features = x.shape
    return 0 < max(rows, 1024) * features * width * count <= tuning.MOST_PROJECTED and rows > 0


def project(x: Tensor, weights: Tensors, biases: Tensors, heads: int) -> Tensors:
    """Each is `[nodes, heads, dim]`. There are no biases, or one for each weight."""
    rows, (width, features), tile = x.shape[0], weights[0].shape, tuning.PROJECTION
    outs = tuple([x.new_empty((rows, heads, width // heads)) for _ in weights])
    blocks, stride = -(-rows // tile.rows) * -(-width // tile.columns) * len(weights), x.stride(0)
    signature = _are_aligned(x, *weights, *biases) and (stride, heads, width, features, len(weights), len(biases))
    _project(
        (blocks,), (x, stride), weights, biases or None, outs, rows, width, features, BLOCK_M=tile.rows,
        BLOCK_N=tile.columns, BLOCK_K=tile.depth, PRECISION=tile.precision, num_warps=tile.warps,
        num_stages=tile.stages, signature=signature or None
    )
    return outs


def differentiate(x: Tensor, weights: Tensors, grads: Tensors, twin: Tensor | None, summed: Tensors,
                  wants_x: bool) -> tuple[Tensor | None, Tensors]:
    """The gradient of x. Then those of the weights, followed by the sum over the nodes of each of `summed`.

    `grads` are those of the projections. If a lone one was used twice, `twin` is its other gradient.
    """
    rows, (width, features), tile = x.shape[0], weights[0].shape, tuning.PROJECTION_GRADIENTS
    x_grad, stride = x.new_empty((rows, features)) if wants_x else None, x.stride(0)
    across, down = -(-features // tile.columns), -(-width // tile.rows)
    wanted = max(tuning.WEIGHT_PROGRAMS // (across * down * len(weights)), 1)
    run = max(-(-rows // (wanted * tile.depth)), 4) * tile.depth
    runs, sizes = -(-rows // run), (width * features,) * len(weights) + (width,) * len(summed)
    parts = x.new_empty(runs * sum(sizes))
    blocks = runs * down * (across * len(weights) + len(summed)) + wants_x * -(-rows // tile.rows) * across
    signature = _are_aligned(
        x, *weights, grads[-1], *summed[-1:]
    ) and (stride, grads[0].shape[1], width, features, len(weights), len(summed), twin is None, wants_x)
    _differentiate(
        (blocks,), (x, stride), weights, grads, twin, summed or None, x_grad, parts, rows, run, width, features,
        SUMS_TWIN=bool(summed) and summed[0] is grads[0], BLOCK_M=tile.rows, BLOCK_N=tile.columns, BLOCK_K=tile.depth,
        PRECISION=tile.precision, num_warps=tile.warps, num_stages=tile.stages, signature=signature or None
    )
    outs = (*[x.new_empty((width, features)) for _ in weights], *[x.new_empty(width) for _ in summed])
    sum_parts(parts, runs, outs, sizes)
    return x_grad, outs


def _are_aligned(*tensors: Tensor) -> bool:
    addresses = 0
    for tensor in tensors:
        addresses |= tensor.data_ptr()
    return addresses % 16 == 0


@gpu_kernel("rows")
def _project(
    x: tl.tuple, weights: tl.tuple, biases: tl.tuple | None, outs: tl.tuple, rows: tl.tensor, width: tl.tensor,
    features: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr
) -> None:
    """A program takes a tile of one result. Neighbours take the same rows."""
    across = tl.cdiv(width, BLOCK_N)
    which, rest = tl.program_id(0) % len(weights), tl.program_id(0) // len(weights)
    row, column = _block(rest // across, BLOCK_M), _block(rest % across, BLOCK_N)
    weight = pick(weights, which)
    pdl_sync(LAUNCH_EARLY=False)

    acc = tl.full([BLOCK_M, BLOCK_N], 0.0, tl.float32)
    for step in range(tl.cdiv(features, BLOCK_K)):
        depth = _block(step, BLOCK_K)
        factors = _load(weight, features, column, width, depth, features)
        acc = _add_product(acc, _load(x[0], x[1], row, rows, depth, features), tl.trans(factors), PRECISION)
    if biases is not None:
        acc += tl.load(pick(biases, which) + column, column < width, other=0.0)[None, :]
    _store(pick(outs, which), acc, row, rows, column, width)


@gpu_kernel("rows", "run")
def _differentiate(
    x: tl.tuple, weights: tl.tuple, grads: tl.tuple, twin: tl.tensor | None, summed: tl.tuple | None,
    x_grad: tl.tensor | None, parts: tl.tensor, rows: tl.tensor, run: tl.tensor, width: tl.tensor, features: tl.tensor,
    SUMS_TWIN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr
) -> None:
    """The first programs each take a run's part of a tile of a weight's gradient, and the next its part of some sums.

    The rest take a tile of `x_grad`.
    """
    SUMMED: tl.constexpr = 0 if summed is None else len(summed)
    program, runs = tl.program_id(0), tl.cdiv(rows, run)
    across, down = tl.cdiv(features, BLOCK_N), tl.cdiv(width, BLOCK_M)
    of_weights, of_sums = runs * len(weights) * down * across, runs * SUMMED * down
    pdl_sync(LAUNCH_EARLY=False)

    if program < of_weights:
        feature, column = _block(program % across, BLOCK_N), _block(program // across % down, BLOCK_M)
        which, part = program // (across * down) % len(weights), program // (across * down * len(weights))
        grad, acc = pick(grads, which), tl.full([BLOCK_M, BLOCK_N], 0.0, tl.float32)
        for step in range(run // BLOCK_K):
            node = _block(part * (run // BLOCK_K) + step, BLOCK_K)
            upstream = _load_gradient(grad, twin, rows, node, rows, column, width)
            acc = _add_product(acc, tl.trans(upstream), _load(x[0], x[1], node, rows, feature, features), PRECISION)
        _store(parts + (which * runs + part) * width * features, acc, column, width, feature, features)
    elif program < of_weights + of_sums:
        if summed is not None:
            sums = parts + len(weights) * runs * width * features
            _sum_run(
                summed, twin if SUMS_TWIN else None, sums, program - of_weights, rows, run, width, BLOCK_M, BLOCK_K
            )
    elif x_grad is not None:
        tile = program - of_weights - of_sums
        _pass_back(weights, grads, twin, x_grad, tile, rows, width, features, BLOCK_M, BLOCK_N, BLOCK_K, PRECISION)


@triton.jit
def _sum_run(
    summed: tl.tuple, twin: tl.tensor | None, sums: tl.tensor, program: tl.tensor, rows: tl.tensor, run: tl.tensor,
    width: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    down = tl.cdiv(width, BLOCK_M)
    column = _block(program % down, BLOCK_M)
    which, part = program // down % len(summed), program // (down * len(summed))
    grad, acc = pick(summed, which), tl.full([BLOCK_K, BLOCK_M], 0.0, tl.float32)
    for step in tl.range(run // BLOCK_K, loop_unroll_factor=4):  # Keeps several loads in flight.
        node = _block(part * (run // BLOCK_K) + step, BLOCK_K)
        acc += _load_gradient(grad, twin, tl.where(which == 0, rows, 0), node, rows, column, width)
    tl.store(sums + (which * tl.cdiv(rows, run) + part) * width + column, tl.sum(acc, 0), column < width)


@triton.jit
def _pass_back(
    weights: tl.tuple, grads: tl.tuple, twin: tl.tensor | None, x_grad: tl.tensor, tile: tl.tensor, rows: tl.tensor,
    width: tl.tensor, features: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr
) -> None:
    across = tl.cdiv(features, BLOCK_N)
    row, feature = _block(tile // across, BLOCK_M), _block(tile % across, BLOCK_N)
    acc = tl.full([BLOCK_M, BLOCK_N], 0.0, tl.float32)
    for which in tl.static_range(len(weights)):
        for step in range(tl.cdiv(width, BLOCK_K)):
            depth = _block(step, BLOCK_K)
            upstream = _load_gradient(grads[which], twin, rows, row, rows, depth, width)
            acc = _add_product(
                acc, upstream, _load(weights[which], features, depth, width, feature, features), PRECISION
            )
    _store(x_grad, acc, row, rows, feature, features)


@triton.jit
def _load_gradient(
    grad: tl.tensor, twin: tl.tensor | None, twin_rows: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor,
    width: tl.tensor
) -> tl.tensor:
    tile = _load(grad, width, row, rows, column, width)
    if twin is not None:
        tile += _load(twin, width, row, twin_rows, column, width)
    return tile


@triton.jit
def _add_product(acc: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Tensor cores truncate as they add, which over many steps would show. An fma keeps the sum out of them."""
    return tl.fma(acc, 1.0, tl.dot(a, b, input_precision="ieee" if INTERPRETED else PRECISION))


@triton.jit
def _block(index: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return index * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load(
    x: tl.tensor, stride: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    mask = (row < rows)[:, None] & (column < columns)[None, :]
    return tl.load(x + row.to(tl.int64)[:, None] * stride + column[None, :], mask, other=0.0)


@triton.jit
def _store(
    out: tl.tensor, tile: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> None:
    mask = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * columns + column[None, :], tile, mask)
