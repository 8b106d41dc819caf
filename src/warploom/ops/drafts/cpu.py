"""`gather_drafts` and `accept_drafts` on the CPU. A unit is a row."""

from warploom.ops.drafts.call import CURSOR_FIELDS, LENGTH, LONGEST_NGRAM, MATCHED, MAX_WIDTH, SOURCE, Accept, Gather
from warploom.primitives.cpu.rows import Strides
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer


def gather_drafts(call: Gather) -> None:
    strides = call.tokens.stride(0), *call.page_table.stride()[:2], call.slots.stride(0)
    _gather_drafts(len(call.lines), MAX_WIDTH, *call, strides, len(call.slots))


def accept_drafts(call: Accept) -> None:
    _accept_drafts(len(call.lines), MAX_WIDTH, *call, call.tokens.stride(0))


@CpuKernel
def _gather_drafts(
    first: int, last: int, tokens: Pointer, cursors: Pointer, lines: Pointer, counts: Pointer, offsets: Pointer,
    draw_offsets: Pointer, page_table: Pointer, page_size: int, shift: int, ids: Pointer, positions: Pointer,
    noise_offsets: Pointer, slots: Pointer, kv_lens: Pointer, strides: Strides, groups: int
) -> None:
    line_stride, group_stride, row_stride, slots_stride = strides
    for row in range(first, last):
        line, count = lines[row], counts[row]
        start = cursors[line * CURSOR_FIELDS + LENGTH] - 1 + shift
        kv_lens[row] = start + count
        for index in range(count):
            at, position = offsets[row + 1] - count + index, start + index
            ids[at], positions[at] = tokens[line * line_stride + position], position
            noise_offsets[draw_offsets[row + 1] - count + index] = position + 1
            for group in range(groups):
                page = page_table[group * group_stride + row * row_stride + position // page_size]
                slots[group * slots_stride + at] = page * page_size + position % page_size


@CpuKernel
def _accept_drafts(
    first: int, last: int, all_tokens: Pointer, cursors: Pointer, lines: Pointer, counts: Pointer, kv_lens: Pointer,
    draw_offsets: Pointer, looks_up: bool, all_drawn: Pointer, report: Pointer, line_stride: int
) -> None:
    for row in range(first, last):
        tokens, cursor = all_tokens + lines[row] * line_stride, cursors + lines[row] * CURSOR_FIELDS
        width = draw_offsets[row + 1] - draw_offsets[row]
        count = min(counts[row], width)
        known, drawn, accepted = kv_lens[row] - count + 1, all_drawn + (draw_offsets[row + 1] - count), 0
        while accepted + 1 < count and drawn[accepted] == tokens[known + accepted] and drawn[accepted + 1] >= 0:
            accepted += 1
        for index in range(width):
            if not 0 <= index - (width - count) <= accepted:
                all_drawn[draw_offsets[row] + index] = -1

        length, token = known + accepted + 1, max(drawn[accepted], 0)
        source, matched = cursor[SOURCE] + accepted + 1, cursor[MATCHED] + accepted + 1
        goes_on = cursor[LENGTH] == known and cursor[MATCHED] > 0 and tokens[length - 1] == token
        tokens[length - 1], cursor[LENGTH] = token, length
        if looks_up:
            if not goes_on:
                source, matched = _match(tokens, length)
            for index in range(MAX_WIDTH):
                tokens[length + index] = tokens[source + index]
            cursor[SOURCE], cursor[MATCHED] = source, matched
        report[2 * row], report[2 * row + 1] = accepted, cursor[MATCHED]


@cpu_function
def _match(tokens: Pointer, length: int) -> tuple[int, int]:
    source, longest = length - 1, 0
    for end in range(length - 1, 0, -1):
        matched = 0
        while matched < min(end, LONGEST_NGRAM) and tokens[end - 1 - matched] == tokens[length - 1 - matched]:
            matched += 1
        if matched > longest:
            source, longest = end, matched
    return source, longest
