"""The GEMV on Hopper: one 16-bit row times weights that stream through shared memory.

Each SM has one program, which takes an equal range of blocks of 16 weight rows. A step is 1 KiB of each row of a block.
Blocks go along K together, in batches, so that x is prepared once for all of them.

| Partition | Warps | Work |
|---|---|---|
| `_consumer` | 8 | RMSNorm, `mma.sync`, and the epilogue |
| `_producer` | 1 | Keeps the pipeline full by TMA, from before the kernel ahead has finished if the weights are ready |

Two such kernels share an SM, so memory stays busy for the next one while this one waits for x. Prefetching more weights
into L2, at once or paced, or x into L1, gains nothing on an H200.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warploom.ops.gemm.call import Gemm
from warploom.ops.gemm.select import Sm90Gemv
from warploom.primitives.gpu.activation import activate
from warploom.primitives.gpu.layouts import along, fragment_layout
from warploom.primitives.gpu.pdl import pdl_launch_dependents, pdl_wait
from warploom.primitives.gpu.pipeline import (
    advance,
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_acquire,
    state_of,
)
from warploom.quant.gpu import nibbles_of, power_of_two, scale_and_offset
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import barrier, tma_load

ROWS = gl.constexpr(16)
_WARPS, _STEP_WORDS = 8, 256
# Under way at once while the pipeline first fills. With more, the kernels ahead queue behind them for their inputs:
# with all, a layer of Llama-3.1-8B in int4 takes 1.3 us longer on an H200.
_EARLY_STEPS = gl.constexpr(3)

BATCH = gl.constexpr(16)  # Blocks.


class SharedStorage(NamedTuple):
    pipeline: Any  # Its buffer holds a step's weights. Its barriers also stand for
    group_scales: Any  # the words of scales that go with 4 bits.


class Range(NamedTuple):
    first: Any  # Result.
    blocks: Any
    width: Any  # Of all results.


class Input(NamedTuple):
    x: Any
    norm: Any
    size_k: Any


class Epilogue(NamedTuple):
    row_scale: Any  # int8's, and its stride.
    bias: Any
    out: Any
    eps: Any


class Weights(NamedTuple):
    upper: Any  # For each pair, the words of a quad's first row,
    lower: Any  # and of its second.
    group_scales: Any  # For each of the two rows, with 4 bits. Thread t has pair t's.


def launch(call: Gemm, config: Sm90Gemv) -> None:
    x, scale, format, width = call.x, call.scale_words, call.format, call.out.shape[1]
    group_scales, row_scale, nibbles = None, None, nibbles_of(format)
    if scale is not None and nibbles is not None:
        group_scales = _boxes(scale[0], _STEP_WORDS // 4 // nibbles.chunks_a_word)
    elif scale is not None:
        row_scale = (scale, scale.stride(1))
    _sm90_gemv(
        (min(gpu(x.device).multiprocessors, triton.cdiv(width, ROWS.value)),), Input(x, call.norm, x.shape[1]),
        _boxes(call.weight[0].view(torch.int32), _STEP_WORDS), group_scales,
        Epilogue(row_scale, call.bias, call.out, call.eps), width, call.weights_ready, STAGES=config.stages,
        BITS=16 if format is None else format.bits, FORMAT=nibbles, PARTS=2 if call.gated else 1,
        ACTIVATION=call.activation, ACCUMULATE=call.accumulate, num_warps=_WARPS, maxnreg=config.registers
    )


def _boxes(words: Tensor, width: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(words, [ROWS.value, width], gl.NVMMASharedLayout(min(4 * width, 128), 32))


@gpu_kernel("epilogue", "width", "weights_ready", language=gluon)
def _sm90_gemv(
    input: Input, weight: tma.tensor_descriptor, group_scales: tma.tensor_descriptor | None, epilogue: Epilogue,
    width: gl.tensor, weights_ready: gl.tensor, STAGES: gl.constexpr, BITS: gl.constexpr, FORMAT: gl.constexpr,
    PARTS: gl.constexpr, ACTIVATION: gl.constexpr, ACCUMULATE: gl.constexpr
) -> None:
    """A band of 16 results takes `PARTS` blocks: one, or one of gate rows and one of up rows."""
    pdl_launch_dependents()
    pipeline = make_pipeline(_allocate(weight, STAGES), STAGES, 1)
    smem = SharedStorage(pipeline, () if group_scales is None else _allocate(group_scales, STAGES))
    fence_async_shared()  # TMA must see the barriers initialised.
    if not weights_ready:
        pdl_wait()
    bands, program = gl.cdiv(width, ROWS), gl.program_id(0)
    each, rest = bands // gl.num_programs(0), bands % gl.num_programs(0)
    first = program * each + gl.minimum(program, rest)
    own = Range(first * ROWS, (each + (program < rest)) * PARTS, width)
    gl.warp_specialize(
        [
            (_consumer, (smem, own, input, epilogue, BITS, FORMAT, PARTS, ACTIVATION, ACCUMULATE)),
            (_producer, (smem, own, weight, group_scales, PARTS)),
        ], [1], [24]
    )


@gluon.jit
def _allocate(boxes: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    WIDTH: gl.constexpr = boxes.block_shape[1]
    return gl.allocate_shared_memory(boxes.dtype, [STAGES, ROWS, WIDTH], boxes.layout)


@gluon.jit
def _producer(
    smem: SharedStorage, own: Range, weight: tma.tensor_descriptor, group_scales: tma.tensor_descriptor | None,
    PARTS: gl.constexpr
) -> None:
    step = 0
    for first in range(0, own.blocks, BATCH):
        for k in range(0, weight.shape[1], weight.block_shape[1]):
            for block in range(first, gl.minimum(first + BATCH, own.blocks)):
                row = own.first + block // PARTS * ROWS + block % PARTS * own.width
                _load_step(smem, step, weight, group_scales, row, k)
                step += 1


@gluon.jit
def _load_step(
    smem: SharedStorage, step: gl.tensor, weight: tma.tensor_descriptor, group_scales: tma.tensor_descriptor | None,
    row: gl.tensor, k: gl.tensor
) -> None:
    """Past the weights' ends, TMA gives zeros."""
    SCALE_BYTES: gl.constexpr = 0 if group_scales is None else group_scales.block_type.nbytes
    if (step >= _EARLY_STEPS) & (step < smem.pipeline.full.shape[0]):
        consumer_wait(smem.pipeline, step - _EARLY_STEPS)
    stage = producer_acquire(smem.pipeline, step)
    fence_async_shared()  # TMA must not overtake the consumer's reads. There, the fence would wait for its next x too.
    full = smem.pipeline.full.index(stage)
    mbarrier.expect(full, weight.block_type.nbytes + SCALE_BYTES)
    tma_load(weight, [row, k], full, smem.pipeline.buffer.index(stage))
    if group_scales is not None:
        GROUP_WORDS: gl.constexpr = weight.block_shape[1] // group_scales.block_shape[1]
        tma_load(group_scales, [row, k // GROUP_WORDS], full, smem.group_scales.index(stage))


# The consumer. Its warps split each step's K, and pool their sums once a batch.


@gluon.jit
def _consumer(
    smem: SharedStorage, own: Range, input: Input, epilogue: Epilogue, BITS: gl.constexpr, FORMAT: gl.constexpr,
    PARTS: gl.constexpr, ACTIVATION: gl.constexpr, ACCUMULATE: gl.constexpr
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    # Of [warps, rows, blocks]. A thread has every warp's sums for one result.
    met: gl.constexpr = gl.BlockedLayout([WARPS, 1, PARTS], [1, 16, 2], [1, 1, WARPS], [0, 1, 2])
    layout: gl.constexpr = gl.SliceLayout(0, met)
    by_warp: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(2, met))
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, BATCH, gl.SliceLayout(0, layout))[None, :]
    norm_weights: gl.tuple = ()
    if input.norm is not None:
        norm_weights = _load_x(input.norm, 0, input.size_k, BITS)
    pdl_wait()
    xs = _load_x(input.x, 0, input.size_k, BITS)

    for first in range(0, own.blocks, BATCH):
        output = own.first + (first + column) // PARTS * ROWS + row
        inside = (first + column < own.blocks) & (output < own.width)
        weight_row, factor, shift = output.to(gl.int64) + column % PARTS * own.width, 1.0, 0.0
        if epilogue.row_scale is not None:
            factor = gl.load(epilogue.row_scale[0] + weight_row * epilogue.row_scale[1], inside)
        if epilogue.bias is not None:
            shift = gl.load(epilogue.bias + weight_row, inside)
        if ACCUMULATE:
            before = gl.load(epilogue.out + output, inside)
        acc, squares = _mainloop(smem, own, first, input, xs, norm_weights, BITS, FORMAT)
        if input.norm is not None:
            squares = gl.convert_layout(gl.sum(gl.sum(gl.sum(squares, 3), 2), 1), by_warp)
            factor *= gl.rsqrt(gl.sum(squares, 0) / input.size_k + epilogue.eps)
        results = gl.sum(gl.convert_layout(acc, met), 0) * factor + shift
        if PARTS == 2:
            gate, up = results.reshape([ROWS, BATCH // 2, 2]).split()
            gated = activate(gate, up, ACTIVATION)
            twice = gl.join(gated, gated).reshape([ROWS, BATCH])
            results = gl.convert_layout(twice, layout, assert_trivial=True)
        if ACCUMULATE:
            results += before
        results = results.to(epilogue.out.dtype.element_ty)
        gl.store(epilogue.out + output, results, inside & (column % PARTS == 0))


@gluon.jit
def _mainloop(
    smem: SharedStorage, own: Range, first: gl.tensor, input: Input, xs: gl.tuple, norm_weights: gl.tuple,
    BITS: gl.constexpr, FORMAT: gl.constexpr
) -> gl.tuple:
    """Each warp's sums for the blocks from `first` on, and each thread's of x's squares.

    `xs` and `norm_weights` are those of the first step. Later ones are loaded a step ahead.
    """
    WARPS: gl.constexpr = gl.num_warps()
    STEP: gl.constexpr = smem.pipeline.buffer.shape[2] * 32 // BITS
    MASKS_BOTH: gl.constexpr = xs[0].dtype == gl.float16
    tile: gl.constexpr = xs[0].type.layout
    acc = gl.zeros([WARPS, 8, BATCH, 2], gl.float32, tile)
    squares = gl.zeros([WARPS, 8, 4, 1], gl.float32, tile)
    state = state_of(smem.pipeline, first * gl.cdiv(input.size_k, STEP))
    for following in range(STEP, input.size_k + STEP, STEP):
        wide: gl.tuple = ()
        for at in gl.static_range(len(xs)):
            x = xs[at].to(gl.float32)
            if input.norm is not None:
                squares += gl.sum(x * x, 3, keep_dims=True)
                x *= norm_weights[at]
            wide += (x,)
        xs = _load_x(input.x, following, input.size_k, BITS)
        if input.norm is not None:
            norm_weights = _load_x(input.norm, following, input.size_k, BITS)
        columns = _pack_x(wide) if BITS == 16 else _quantize_x(wide, FORMAT, MASKS_BOTH)
        for block in range(gl.minimum(own.blocks - first, BATCH)):
            mbarrier.wait(smem.pipeline.full.index(state.stage), state.phase)
            group_scales = smem.group_scales.index(state.stage) if BITS == 4 else None
            weights = _read_stage(smem.pipeline.buffer.index(state.stage), group_scales)
            if BITS == 16:
                added = acc + _float_mma(weights, columns)
            else:
                added = acc + _integer_mma(weights, columns, FORMAT, MASKS_BOTH)
            acc = gl.where(_along(2, BATCH) == block, added, acc)
            barrier()  # Every warp has used what it read.
            consumer_release(smem.pipeline, state.stage)
            state = advance(smem.pipeline, state)
    return acc.permute(0, 3, 1, 2).reshape([WARPS, ROWS, BATCH]), squares


# Fragments. A chunk is 16 bytes of a weight row, and a warp takes 8 chunks of each of a block's rows. Quad q has rows q
# and q + 8, and each of its four threads a word of every chunk. Tensor cores multiply by 8 columns, and there is one
# row of x. So quad q loads only the x for chunk q, and a column holds zeros wherever another chunk's weights pass.
#
# Tiles are [warps, 8 quads, 4 threads, n]. Chunks come in four pairs, and there the last axis is the two of a pair.

_CHUNK_BYTES = gl.constexpr(16)


@gluon.jit
def _along(AXIS: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    return along(AXIS, COUNT, 4)


@gluon.jit
def _as_tile(values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, fragment_layout(gl.num_warps(), 4), assert_trivial=True)


@gluon.jit
def _quarters(values: gl.tensor) -> gl.tuple:
    """Four tiles, which take turns with a thread's values."""
    EACH: gl.constexpr = values.numel // (4 * 32 * gl.num_warps())
    evens, odds = values.reshape([gl.num_warps(), 8, 4, EACH, 2, 2]).split()
    first, third = evens.split()
    second, fourth = odds.split()
    return _as_tile(first), _as_tile(second), _as_tile(third), _as_tile(fourth)


@gluon.jit
def _load_x(x: gl.tensor, first: gl.tensor, size_k: gl.tensor, BITS: gl.constexpr) -> gl.tuple:
    """What each thread's word of weights meets, from x[first] on: with 4 bits, a tile a nibble."""
    EACH: gl.constexpr = 2 if BITS == 16 else 4
    start = first + (_along(0, gl.num_warps()) * 8 + _along(1, 8)) * (8 * _CHUNK_BYTES // BITS)
    tiles: gl.tuple = ()
    for nibble in gl.static_range(2 if BITS == 4 else 1):
        k = start + (nibble * 4 + _along(2, 4)) * EACH + _along(3, EACH)
        tiles += (gl.load(x + k, start < size_k, 0.0),)
    return tiles


@gluon.constexpr_function
def _as_ldmatrix_gives(warps: int) -> gl.DistributedLinearLayout:
    return gl.DistributedLinearLayout(
        reg_bases=[[8, 0], [0, 8], [0, 4], [0, 16]], lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[0, 32 << bit] for bit in range(warps.bit_length() - 1)], block_bases=[], shape=[16, 32 * warps]
    )


@gluon.jit
def _read_stage(stored: gl.shared_memory_descriptor, group_scales: gl.shared_memory_descriptor | None) -> Weights:
    """Both are int32, with 16 rows."""
    WARPS: gl.constexpr = gl.num_warps()
    loaded = stored.load(_as_ldmatrix_gives(WARPS)).reshape([2, 8, WARPS, 4, 2, 4])
    upper, lower = loaded.permute(2, 1, 5, 4, 3, 0).split()
    return Weights(_quarters(upper), _quarters(lower), () if group_scales is None else _read_scales(group_scales))


@gluon.constexpr_function
def _by_pair(warps: int, groups: int) -> gl.DistributedLinearLayout:
    """Thread t has the groups of pair t's chunks. Where chunks share a group, so do threads."""
    chunks = 8 * warps // groups
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [8, 0]] if chunks == 1 else [[8, 0]],
        lane_bases=[[0, 2 // chunks], [0, 4 // chunks], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[0, 8 // chunks << bit] for bit in range(warps.bit_length() - 1)], block_bases=[],
        shape=[16, groups]
    )


@gluon.jit
def _read_scales(group_scales: gl.shared_memory_descriptor) -> gl.tuple:
    """Each chunk's word, in a quad's two rows. Three axes of 2 count a warp's chunks, and a group spans up to two."""
    WARPS: gl.constexpr = gl.num_warps()
    GROUPS: gl.constexpr = group_scales.shape[1] // WARPS
    spread: gl.constexpr = gl.BlockedLayout([1, 1, 1, 1, 2], [1, 8, 2, 2, 1], [WARPS, 1, 1, 1, 1], [4, 3, 2, 1, 0])
    loaded = group_scales.load(_by_pair(WARPS, WARPS * GROUPS))
    loaded = loaded.reshape([2, 8, WARPS, 2, 2 if GROUPS > 2 else 1, 2 if GROUPS > 4 else 1])
    both = loaded.permute(2, 1, 3, 4, 5, 0).split()
    of_rows: gl.tuple = ()
    for row in gl.static_range(2):
        words = gl.convert_layout(both[row], spread, assert_trivial=True)
        words = gl.broadcast(words, gl.zeros([WARPS, 8, 2, 2, 2], gl.int32, spread))[0]
        of_rows += (_as_tile(words.reshape([WARPS, 8, 4, 2])),)
    return of_rows


@gluon.jit
def _mma(INSTRUCTION: gl.constexpr, weights: Weights, MASK: gl.constexpr, columns: gl.tuple, acc: gl.tuple) -> gl.tuple:
    """Adds the weights' masked words times each pair's `columns`, of which quad q has column q.

    Thread t has four sums: columns 2t and 2t + 1 of the upper row, and then of the lower one.
    """
    for at in gl.static_range(0, 4, 2):
        words = (weights.upper[at], weights.lower[at], weights.upper[at + 1], weights.lower[at + 1])
        acc = gl.inline_asm_elementwise(
            INSTRUCTION + " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            "=r,=r,=r,=r" + ",r" * 10, [word & MASK for word in words] + columns[at:at + 2] + acc,
            (gl.int32, gl.int32, gl.int32, gl.int32), False, 1
        )
    return acc


@gluon.jit
def _by_quad(upper: gl.tensor, lower: gl.tensor) -> gl.tensor:
    """[warps, 8, 1, 2]: each quad's totals for its two rows."""
    return gl.where(_along(3, 2) == 0, _quad_sum(upper), _quad_sum(lower))


@gluon.jit
def _quad_sum(values: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(values, 3, keep_dims=True), 2, keep_dims=True)


# bfloat16 weights. Column q holds the x of chunk q, and all columns are added up.

_MMA_BF16 = gl.constexpr("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")


@gluon.jit
def _pack_x(xs: gl.tuple) -> gl.tuple:
    """Each pair's columns, from what `_load_x` gives."""
    bits = xs[0].to(gl.bfloat16).to(gl.uint16, bitcast=True).to(gl.int32)
    word = gl.sum(bits << 16 * _along(3, 2), 3, keep_dims=True)
    return [gl.where(_along(1, 8) == 2 * pair + _along(3, 2), word, 0) for pair in (0, 1, 2, 3)]


@gluon.jit
def _float_mma(weights: Weights, columns: gl.tuple) -> gl.tensor:
    bits = _mma(_MMA_BF16, weights, -1, columns, (gl.zeros_like(columns[0]),) * 4)
    acc = [one.to(gl.float32, bitcast=True) for one in bits]
    return _by_quad(acc[0] + acc[1], acc[2] + acc[3])


# int8 and 4-bit weights, on the integer tensor cores, which take bytes as they are.
#
# An SM needs about as long to make floats of such weights as to read them, so x is quantised instead. A chunk's x
# becomes 16-bit integers with a scale of their own, and each integer two signed bytes. Columns 2t and 2t + 1 hold pair
# t's low and high bytes, so that thread t can apply that pair's scales.
#
# An int4 byte is low + 16 high. So low a + high b = byte b/16 + low (a - b/16): one mask in all.
#
# Twice an E2M1 value is an integer. `prmt` looks up those of four nibbles at once, and gives 0 where the sign is set.
# So the positive weights are multiplied first, and then, with all signs flipped, the negative ones.
#
# A value of x is off by at most 1/60,000 of the largest in its chunk, or 16 times that if it meets a high nibble of
# int4. That would show in float16, so there each nibble is masked. An infinity counts as NaN.

_LARGEST = gl.constexpr(30000.0)  # Leaves room for b/16.
_LEAST_BITS = gl.constexpr(16 << 23)  # Of the least float that can be scaled up to it.
# Adding it rounds a float, and leaves 128 plus that integer in the last 16 bits.
_ROUNDER = gl.constexpr(1.5 * 2**23 + 128)
_MMA_S8 = gl.constexpr("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32")
_MMA_U8 = gl.constexpr("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32")


class QuantizedX(NamedTuple):
    columns: Any  # Of each pair: for bytes, and then int4's low nibbles; or for each half of a word of E2M1.
    scale: Any  # Thread t has pair t's,
    total: Any  # and for int4 the sums of its integers.


@gluon.jit
def _quantize_x(xs: gl.tuple, FORMAT: gl.constexpr, MASKS_BOTH: gl.constexpr) -> QuantizedX:
    """From what `_load_x` gives, in float32."""
    sizes = [gl.abs(x).to(gl.int32, bitcast=True) for x in xs]  # As an integer, NaN is the largest.
    largest = gl.max(gl.max(gl.maximum(sizes[0], sizes[-1]), 3, keep_dims=True), 2, keep_dims=True)
    scale = gl.maximum(largest, _LEAST_BITS).to(gl.float32, bitcast=True) * (1 / _LARGEST)
    factor = 1 / scale
    rounded = xs[0] * factor + _ROUNDER
    if FORMAT is None:
        return QuantizedX((_columns(_quarters(rounded)),), _of_pair(scale), ())
    elif FORMAT.is_e2m1:
        low, high = _quarters(rounded), _quarters(xs[1] * factor + _ROUNDER)
        halves = [_columns((low[at], high[at], low[at + 1], high[at + 1])) for at in (0, 2)]
        return QuantizedX(halves, _of_pair(scale) / 2, ())
    elif MASKS_BOTH:
        high = xs[1] * factor + _ROUNDER
        total = _of_pair(_quad_sum((rounded - _ROUNDER) + (high - _ROUNDER)))
        return QuantizedX((_columns(_quarters(high)), _columns(_quarters(rounded))), _of_pair(scale) / 16, 16 * total)
    else:
        sixteenths = xs[1] * (factor / 16) + _ROUNDER
        high = sixteenths - _ROUNDER
        total = _of_pair(_quad_sum(rounded - _ROUNDER + 16 * high))
        columns = _columns(_quarters(sixteenths)), _columns(_quarters(rounded - high))
        return QuantizedX(columns, _of_pair(scale), total)


@gluon.jit
def _columns(rounded: gl.tuple) -> gl.tuple:
    """From what a word's four bytes meet. Quad 2t gets the low bytes of pair t, and quad 2t + 1 the high ones."""
    a, b, c, d = [each.to(gl.int32, bitcast=True) for each in rounded]
    pair, is_high = _along(1, 8) // 2, _along(1, 8) % 2 == 1
    lane = (2 * pair + _along(3, 2)) * 4 + _along(2, 4)
    front, back = _shuffle(_pick(a, b, 0x5140), lane), _shuffle(_pick(c, d, 0x5140), lane)
    # Flipping a low byte's top bit takes the 128 off again.
    word = _pick(front, back, gl.where(is_high, 0x7632, 0x5410)) ^ gl.where(is_high, 0, ~0x7F7F7F7F)
    return [gl.where(pair == at, word, 0) for at in (0, 1, 2, 3)]


@gluon.jit
def _of_pair(of_quad: gl.tensor) -> gl.tensor:
    return _shuffle(of_quad, (2 * _along(2, 4) + _along(3, 2)) * 4)


@gluon.jit
def _pick(a: gl.tensor, b: gl.tensor, places: gl.tensor) -> gl.tensor:
    """Four of their eight bytes. Each nibble of `places` names one."""
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, places], gl.int32, True, 1)


@gluon.jit
def _shuffle(values: gl.tensor, lane: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [values, lane], values.dtype, False, 1
    )


@gluon.jit
def _integer_mma(weights: Weights, x: QuantizedX, FORMAT: gl.constexpr, MASKS_BOTH: gl.constexpr) -> gl.tensor:
    zeros = (gl.zeros_like(x.columns[0][0]),) * 4
    if FORMAT is None:
        acc = _mma(_MMA_S8, weights, -1, x.columns[0], zeros)
    elif FORMAT.is_e2m1:
        positive, negative = _e2m1_mma(weights, 0, x, zeros), _e2m1_mma(weights, ~0x77777777, x, zeros)
        acc = [positive[at] - negative[at] for at in (0, 1, 2, 3)]
    else:
        high = _mma(_MMA_U8, weights, ~0x0F0F0F0F if MASKS_BOTH else -1, x.columns[0], zeros)
        low = _mma(_MMA_U8, weights, 0x0F0F0F0F, x.columns[1], zeros)  # Apart, so that neither waits for the other.
        acc = [high[at] + low[at] * (16 if MASKS_BOTH else 1) for at in (0, 1, 2, 3)]
    rows: gl.tuple = ()
    for row in gl.static_range(2):
        real = (acc[2 * row] + 256 * acc[2 * row + 1]).to(gl.float32)
        if FORMAT is not None and FORMAT.is_e2m1:
            real *= power_of_two(weights.group_scales[row] >> 8 * (_along(2, 4) % 2 * 2 + _along(3, 2)))
        elif FORMAT is not None:
            scale, offset = scale_and_offset(weights.group_scales[row], FORMAT)
            real = real * scale + x.total * offset
        rows += (real * x.scale,)
    return _by_quad(rows[0], rows[1])


@gluon.jit
def _e2m1_mma(weights: Weights, FLIP: gl.constexpr, x: QuantizedX, acc: gl.tuple) -> gl.tuple:
    """Adds twice the product of the weights that are positive after `FLIP`."""
    small = gl.where(x.scale < 0, 0, 0x03020100)  # Never 0. A plain constant would be loaded again for each `prmt`.
    for half in gl.static_range(2):
        upper = [_pick(small, 0x0C080604, (word ^ FLIP) >> 16 * half) for word in weights.upper]
        lower = [_pick(small, 0x0C080604, (word ^ FLIP) >> 16 * half) for word in weights.lower]
        acc = _mma(_MMA_U8, Weights(upper, lower, ()), -1, x.columns[half], acc)
    return acc
