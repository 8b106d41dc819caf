"""`gather_drafts` and `accept_drafts` in Triton. A program takes a row.

The history is searched only when a match ends, so a request that copies pays nothing for its length.
"""

import triton
import triton.language as tl

from warploom.ops.drafts import call as calls
from warploom.ops.drafts.call import Accept, Gather
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_MAX_WIDTH, _LONGEST_NGRAM = tl.constexpr(calls.MAX_WIDTH), tl.constexpr(calls.LONGEST_NGRAM)
_LENGTH, _SOURCE, _MATCHED = tl.constexpr(calls.LENGTH), tl.constexpr(calls.SOURCE), tl.constexpr(calls.MATCHED)
_CURSOR_FIELDS = tl.constexpr(calls.CURSOR_FIELDS)
_BLOCK, _WARPS = tl.constexpr(4096), 16  # Of the search.


def gather_drafts(call: Gather) -> None:
    strides = call.tokens.stride(0), *call.page_table.stride()[:2], call.slots.stride(0)
    _gather_drafts((len(call.lines),), *call, *strides, len(call.slots), num_warps=1)


def accept_drafts(call: Accept) -> None:
    tokens, cursors, lines, counts, kv_lens, draw_offsets, looks_up, drawn, report = call
    _accept_drafts(
        (len(lines),), tokens, tokens.stride(0), cursors, lines, counts, kv_lens, draw_offsets, drawn, report,
        LOOKS_UP=looks_up, num_warps=_WARPS
    )


@gpu_kernel(
    "lines", "counts", "offsets", "draw_offsets", "shift", "ids", "positions", "noise_offsets", "slots", "kv_lens",
    "line_stride", "group_stride", "row_stride", "slots_stride", "groups"
)
def _gather_drafts(
    tokens: tl.tensor, cursors: tl.tensor, lines: tl.tensor, counts: tl.tensor, offsets: tl.tensor,
    draw_offsets: tl.tensor, page_table: tl.tensor, page_size: tl.tensor, shift: tl.tensor, ids: tl.tensor,
    positions: tl.tensor, noise_offsets: tl.tensor, slots: tl.tensor, kv_lens: tl.tensor, line_stride: tl.tensor,
    group_stride: tl.tensor, row_stride: tl.tensor, slots_stride: tl.tensor, groups: tl.tensor
) -> None:
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, _MAX_WIDTH)
    pdl_sync(LAUNCH_EARLY=False)
    line, count = tl.load(lines + row), tl.load(counts + row)
    start = tl.load(cursors + line * _CURSOR_FIELDS + _LENGTH).to(tl.int64) - 1 + shift
    at, position, is_real = tl.load(offsets + row + 1) - count + index, start + index, index < count
    tl.store(ids + at, tl.load(tokens + line * line_stride + position, is_real).to(tl.int64), is_real)
    tl.store(positions + at, position, is_real)
    tl.store(noise_offsets + tl.load(draw_offsets + row + 1) - count + index, position + 1, is_real)
    tl.store(kv_lens + row, start + count)
    for group in range(groups):
        page = tl.load(page_table + group * group_stride + row * row_stride + position // page_size, is_real)
        tl.store(slots + group * slots_stride + at, page * page_size + position % page_size, is_real)


@gpu_kernel("line_stride", "lines", "counts", "kv_lens", "draw_offsets", "drawn", "report")
def _accept_drafts(
    tokens: tl.tensor, line_stride: tl.tensor, cursors: tl.tensor, lines: tl.tensor, counts: tl.tensor,
    kv_lens: tl.tensor, draw_offsets: tl.tensor, drawn: tl.tensor, report: tl.tensor, LOOKS_UP: tl.constexpr
) -> None:
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, _MAX_WIDTH)
    pdl_sync()
    first_draw = tl.load(draw_offsets + row)
    width = (tl.load(draw_offsets + row + 1) - first_draw).to(tl.int32)
    line, count = tl.load(lines + row), tl.minimum(tl.load(counts + row).to(tl.int32), width)
    known, padding = tl.load(kv_lens + row).to(tl.int32) - count + 1, width - count
    tokens += line * line_stride
    cursors += line * _CURSOR_FIELDS
    drawn += first_draw
    length_before, source, matched = tl.load(cursors + _LENGTH), tl.load(cursors + _SOURCE), tl.load(cursors + _MATCHED)
    own = tl.load(drawn + padding + index, index < count, other=-1).to(tl.int32)
    following = tl.load(drawn + padding + index + 1, index + 1 < count, other=-1)
    draft = tl.load(tokens + known + index, index < count, other=-1)
    accepted = tl.min(tl.where((own == draft) & (following >= 0), _MAX_WIDTH, index))
    token = tl.max(tl.where(index == accepted, tl.maximum(own, 0), 0))
    foreseen = tl.max(tl.where(index == accepted, draft, -1))
    length = known + accepted + 1

    tl.debug_barrier()  # Every warp has read what is now overwritten.
    tl.store(drawn + index, -1, (index < width) & ((index < padding) | (index > padding + accepted)))
    tl.store(tokens + length - 1, token)
    tl.store(cursors + _LENGTH, length)
    if LOOKS_UP:
        tl.debug_barrier()  # Every warp sees the new token.
        if (length_before == known) & (matched > 0) & (foreseen == token):
            source, matched = source + accepted + 1, matched + accepted + 1
        else:
            source, matched = _match(tokens, length)
        tl.store(tokens + length + index, tl.load(tokens + source + index % (length - source)))
        tl.store(cursors + _SOURCE, source)
        tl.store(cursors + _MATCHED, matched)
    tl.store(report + 2 * row, accepted.to(tl.int64))
    tl.store(report + 2 * row + 1, matched.to(tl.int64))


@triton.jit
def _match(tokens: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Only where the last token matches are the others loaded, and those loads do not wait for each other."""
    best = tl.zeros([_BLOCK], tl.int64)  # A match's length, and below it its end.
    for start in range(0, length, _BLOCK):
        end = start + tl.arange(0, _BLOCK)
        is_earlier = (end > 0) & (end < length)
        is_hit = tl.load(tokens + end - 1, is_earlier, other=-1) == tl.load(tokens + length - 1)
        goes_on, matched = is_hit, is_hit.to(tl.int32)
        for back in tl.static_range(2, _LONGEST_NGRAM + 1):
            wanted = tl.load(tokens + tl.maximum(length - back, 0))
            goes_on = goes_on & (tl.load(tokens + end - back, is_hit & (end >= back), other=-1) == wanted)
            matched += goes_on.to(tl.int32)
        best = tl.maximum(best, tl.where(is_earlier, (matched.to(tl.int64) << 32) + end, 0))
    winner = tl.max(best)
    return winner.to(tl.int32), (winner >> 32).to(tl.int32)
