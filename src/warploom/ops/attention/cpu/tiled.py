"""Any attention on the CPU: online softmax over register tiles. `call` defines the units.

Each step widens `STEP_KEYS` keys and values to their real values in float32 once, transposes the keys into panels, and
then serves every row of the block: scores, softmax and the weighted sum, a tile at a time. With a block mask, a step is
skipped if no row of the block keeps it. Over int4, queries and results are rotated.
"""

import math

import torch
from torch import Tensor

from warploom.ops.attention.call import MASK_BLOCK, Call, count_blocks
from warploom.ops.attention.cpu.common import STEP_KEYS, int4_of, round_up, scales_and_sinks, softmax_step
from warploom.primitives.cpu.hadamard import hadamard
from warploom.primitives.cpu.rows import Strides, clear, offset, read_row, write_row
from warploom.primitives.cpu.tiles import TILE_ROWS, multiply_tile, pack_panel
from warploom.primitives.cpu.vector import LANES, LOG2_E, Vector, fma, load, maximum, store
from warploom.quant.kv.cpu import read_int4
from warploom.runtime.checks import MAX_HEAD_DIM, MAX_KEY_DIM
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats

BLOCK_ROWS = 96  # Whole tiles.
_ROWS_SIZE, _KEYS_SIZE = BLOCK_ROWS * MAX_KEY_DIM, STEP_KEYS * MAX_KEY_DIM
_SCORES_SIZE = TILE_ROWS * STEP_KEYS

# It stands in for a missing mask, so that the option costs no compilation.
_NO_MASK = torch.ones((), dtype=torch.bool, device="cpu").expand(0, 0, 0, 0)


def launch(call: Call, results: Tensor, lses: Tensor | None) -> None:
    """`results` and `lses` have the splits as their first axis."""
    q, k, v, table, splits = call.q, call.k, call.v, call.page_table, results.shape[0]
    blocks = count_blocks(call, BLOCK_ROWS)
    mask = _NO_MASK if call.block_mask is None else call.block_mask
    _attend(
        blocks * k.shape[2] * splits, call.max_keys // splits * MAX_HEAD_DIM, q, q.shape, q.stride(), k, k.stride(), v,
        (*v.shape[:3], results.shape[4]), v.stride(),
        call.cu_seqlens_q, call.cu_seqlens_k, table, 0 if table is None else table.stride(0), call.kv_lens,
        *scales_and_sinks(call), mask is not _NO_MASK, mask, mask.shape, mask.stride(), call.causal, call.scale,
        call.window, call.softcap, results, results.stride(), lses, call.batch, blocks, splits, int4_of(call)
    )


@CpuKernel
def _attend(
    first: int, last: int, q: Pointer, q_shape: Strides, q_strides: Strides, k: Pointer, k_strides: Strides, v: Pointer,
    v_shape: Strides, v_strides: Strides, cu_seqlens_q: Pointer | None, cu_seqlens_k: Pointer | None,
    page_table: Pointer | None, table_stride: int, kv_lens: Pointer | None, q_scale: Pointer, q_scale_strides: Strides,
    k_scale: Pointer, k_scale_strides: Strides, v_scale: Pointer, v_scale_strides: Strides, sinks: Pointer,
    sink_stride: int, masked: bool, mask: Pointer, mask_shape: Strides, mask_strides: Strides, causal: bool,
    scale: float, window: int, softcap: float, out: Pointer, out_strides: Strides, lse: Pointer | None, batch: int,
    blocks: int, splits: int, int4: bool | None
) -> None:
    queries, acc = stack_floats(_ROWS_SIZE), stack_floats(_ROWS_SIZE)
    row_maxes, row_sums = stack_floats(BLOCK_ROWS), stack_floats(BLOCK_ROWS)
    kept = stack_floats(BLOCK_ROWS)
    keys, values = stack_floats(_KEYS_SIZE), stack_floats(_KEYS_SIZE)
    panels, scores = stack_floats(_KEYS_SIZE), stack_floats(_SCORES_SIZE)
    q_batch, q_length, q_heads, head_dim = q_shape
    _, page_size, kv_heads, value_dim = v_shape
    group = q_heads // kv_heads
    k_width, v_width = round_up(head_dim, LANES), round_up(value_dim, LANES)

    for unit in range(first, last):
        # The last blocks of a causal request are the longest, so they go first.
        split, piece = divmod(unit, blocks * kv_heads)
        block, kv_head = blocks - 1 - piece // kv_heads, piece % kv_heads
        request, top_row, q_item, q_start, q_len = _locate(block, cu_seqlens_q, batch, blocks, q_length, group)
        rows = min(BLOCK_ROWS, q_len * group - top_row)
        if rows <= 0:
            continue
        k_item, k_start, kv_len = request, 0, page_size
        if cu_seqlens_k is not None:
            k_item, k_start = 0, cu_seqlens_k[request]
            kv_len = cu_seqlens_k[request + 1] - k_start
        if kv_lens is not None:
            kv_len = kv_lens[request]

        # Row r stands at key position `past + r // group`, and sees nothing after it.
        past, begin, end = kv_len - q_len, 0, kv_len
        if causal:
            begin = max(0, past + top_row // group - window + 1)
            end = past + (top_row + rows - 1) // group + 1
        span = round_up((max(end - begin, 0) + splits - 1) // splits, STEP_KEYS)
        begin, end = begin + split * span, min(end, begin + (split + 1) * span)

        for row in range(round_up(rows, TILE_ROWS)):
            token, member = divmod(top_row + min(row, rows - 1), group)
            token, head = q_start + token, kv_head * group + member
            q_row = q + offset(q_strides, q_item, token, head)
            factor = q_scale[offset(q_scale_strides, q_item, token, head)] * scale * LOG2_E
            read_row(q_row, head_dim, factor, queries + row * k_width)
            if int4 is not None:
                hadamard(queries + row * k_width, head_dim)
            clear(acc + row * v_width, v_width)
            sink = sinks[head * sink_stride] if split == 0 else -math.inf
            row_maxes[row], row_sums[row] = sink * LOG2_E, 0.0 if sink == -math.inf else 1.0

        # A step must lie within one of the mask's blocks.
        for step in range(begin - begin % STEP_KEYS if masked else begin, end, STEP_KEYS):
            start = max(step, begin)
            count = min(step + STEP_KEYS, end) - start
            if count <= 0:
                continue
            if masked and not _find_kept(mask + request * mask_strides[0] + kv_head * group * mask_strides[1],
                                         mask_shape, mask_strides, top_row, rows, group, start, kept):
                continue
            for key in range(count):
                item, token = k_item, k_start + start + key
                if page_table is not None:
                    page, token = divmod(start + key, page_size)
                    item = page_table[request * table_stride + page]
                k_row = k + offset(k_strides, item, token, kv_head)
                v_row = v + offset(v_strides, item, token, kv_head)
                k_factor = k_scale + offset(k_scale_strides, item, token, kv_head)
                v_factor = v_scale + offset(v_scale_strides, item, token, kv_head)
                if int4 is None:
                    read_row(k_row, head_dim, k_factor[0], keys + key * k_width)
                    read_row(v_row, value_dim, v_factor[0], values + key * v_width)
                else:
                    read_int4(k_row, head_dim, k_factor, keys + key * k_width)
                    read_int4(v_row, value_dim, v_factor, values + key * v_width)
            for key in range(count, round_up(count, LANES)):
                clear(keys + key * k_width, k_width)
            for key in range(0, count, LANES):
                pack_panel(keys + key * k_width, k_width, LANES, k_width, panels + key * k_width)

            for tile in range(0, rows, TILE_ROWS):
                for key in range(0, count, LANES):
                    a, panel = queries + tile * k_width, panels + key * k_width
                    multiply_tile(a, k_width, panel, LANES, head_dim, scores + key, STEP_KEYS, False)
                for row in range(tile, min(tile + TILE_ROWS, rows)):
                    low, high = 0, count
                    if causal:
                        own = past + (top_row + row) // group - start
                        low, high = max(0, own - window + 1), min(count, own + 1)
                    if masked and not kept[row]:
                        high = 0
                    row_scores = scores + (row - tile) * STEP_KEYS
                    if softcap:
                        _cap(row_scores, count, softcap)
                    softmax_step(row_scores, low, high, row_maxes + row, row_sums + row, acc + row * v_width, v_width)
                for at in range(0, v_width, LANES):
                    c = acc + (tile * v_width + at)
                    multiply_tile(scores, STEP_KEYS, values + at, v_width, count, c, v_width, True)

        for row in range(rows):
            token, member = divmod(top_row + row, group)
            token, head = q_start + token, kv_head * group + member
            target = out + (split * out_strides[0] + offset(out_strides[1:], q_item, token, head))
            inverse = 0.0 if row_sums[row] == 0 else 1.0 / row_sums[row]
            if int4 is not None:
                hadamard(acc + row * v_width, value_dim)
            write_row(acc + row * v_width, value_dim, inverse, target)
            if lse is not None:
                at = ((split * q_batch + q_item) * q_length + token) * q_heads + head
                lse[at] = row_maxes[row] / LOG2_E + math.log(row_sums[row])


@cpu_function
def _locate(block: int, cu_seqlens_q: Pointer | None, batch: int, blocks: int, q_length: int,
            group: int) -> tuple[int, int, int, int, int]:
    """A block's request and first row; the request's batch index, first token and length in q."""
    if cu_seqlens_q is None:
        request, within = divmod(block, blocks // batch)
        return request, within * BLOCK_ROWS, request, 0, q_length
    request, beyond = 0, batch
    while beyond - request > 1:
        middle = (request + beyond) // 2
        if cu_seqlens_q[middle] * group // BLOCK_ROWS + middle <= block:
            request = middle
        else:
            beyond = middle
    start = cu_seqlens_q[request]
    within = block - (start * group // BLOCK_ROWS + request)
    return request, within * BLOCK_ROWS, 0, start, cu_seqlens_q[request + 1] - start


@cpu_function
def _find_kept(
    mask: Pointer, shape: Strides, strides: Strides, top_row: int, rows: int, group: int, key: int, kept: Pointer
) -> bool:
    """Notes which rows a block mask lets see this key, and returns whether any does.

    `mask` points at the group's first head.
    """
    column, found = key // MASK_BLOCK, False
    for row in range(rows):
        token, member = divmod(top_row + row, group)
        block, kept[row] = token // MASK_BLOCK, 0.0
        inside = block < shape[2] and column < shape[3]
        if inside and mask[offset(strides[1:], member, block, column)]:
            kept[row], found = 1.0, True
    return found


@cpu_function
def _cap(scores: Pointer, count: int, softcap: float) -> None:
    """Applies the soft cap to scores[:count], which are logs to base 2."""
    inverse = 1.0 / (softcap * LOG2_E)
    for at in range(0, count, LANES):
        store(scores, at, _tanh(load(scores, at) * inverse) * softcap * LOG2_E)


@cpu_function
def _tanh(x: Vector) -> Vector:
    """Within 5e-7, relatively: a Padé fraction for tanh(x / 8), whose angle is doubled thrice."""
    x = maximum(0.0 - maximum(0.0 - x, -10.0), -10.0) * 0.125
    above, below = x * fma(x, x, 15.0), fma(x * 6.0, x, 15.0)
    for _ in range(3):
        above, below = above * below * 2.0, fma(above, above, below * below)
    return above / below
