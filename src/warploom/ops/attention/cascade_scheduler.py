"""The tile scheduler of `cascade` and `sm90_cascade`: a program's blocks, and their keys and rows, from the plan.

The tiles of all blocks, laid end to end, are cut into equal splits, as in `split_kv`. A program takes one split, for
one KV head. A block's members all start at one key, and each stops at its own. A member gets a partial result from each
split that it reaches.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warploom.ops.attention.cascade_plan import (
    BLOCKS,
    MEMBERS,
    POSITIONS,
    QUOTA,
    group_of,
    leader_of,
    number_of,
    pages_of,
    tiles_of,
    token_of,
)
from warploom.primitives.gpu.arithmetic import INTERPRETED


class Piece(NamedTuple):
    """The keys of one block that lie in this program's split."""

    top: Any  # The place of the block's first member,
    key: Any  # and its key.
    split: Any  # Among the block's.
    begin: Any
    end: Any  # Not above `begin` if the split starts past the block's keys.
    pages: Any  # The leader's row of the page table.
    following: Any  # The position of the next block.


class Rows(NamedTuple):
    item: Any  # In q.
    token: Any
    head: Any
    end: Any  # Of its keys. 0 for padding.
    partial: Any  # Its place among the LSEs.


@triton.jit
def own_split(plan: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """This program's first position, and the one after its last."""
    quota, total = tl.load(plan.totals + QUOTA).to(tl.int32), tl.load(plan.totals + POSITIONS).to(tl.int32)
    return tl.program_id(1) * quota, tl.minimum((tl.program_id(1) + 1) * quota, total)


@triton.jit
def find_piece(
    plan: tl.tuple, requests: tl.tuple, position: tl.tensor, lane: tl.tensor, PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr
) -> Piece:
    """`lane` counts from 0, in the layout in which to search."""
    blocks, quota = tl.load(plan.totals + BLOCKS).to(tl.int32), tl.load(plan.totals + QUOTA).to(tl.int32)
    passed, before = lane * 0, lane * 0
    for first in range(0, blocks, lane.numel):
        ends = tl.load(plan.block_ends + first + lane, first + lane < blocks, other=position + 1).to(tl.int32)
        passed, before = passed + (ends <= position).to(tl.int32), tl.where(ends <= position, ends, before)
    block, start = tl.sum(passed, 0), tl.max(before, 0)
    run = tl.load(plan.block_keys + block)
    first_page, end_page = pages_of(run)
    tiles, first_key = tiles_of(run, PAGE_SIZE, KEYS), first_page * PAGE_SIZE
    last = tl.minimum((tl.program_id(1) + 1) * quota - start, tiles)
    return Piece(
        tl.load(plan.block_tops + block).to(tl.int32), run,
        tl.program_id(1) - start // quota, first_key + (position - start) * KEYS,
        tl.minimum(first_key + last * KEYS, end_page * PAGE_SIZE),
        requests.page_table + leader_of(run) * requests.table_stride,
        tl.load(plan.block_ends + block).to(tl.int32)
    )


@triton.jit
def find_rows(
    plan: tl.tuple, requests: tl.tuple, piece: Piece, row: tl.tensor, GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr,
    ROWS: tl.constexpr
) -> Rows:
    """Some rows of a block that has `ROWS`."""
    place, head = piece.top + row // GROUP, tl.program_id(0) * GROUP + row % GROUP
    is_member = (place < tl.load(plan.totals + MEMBERS)) & (row // GROUP < ROWS // GROUP)
    key = tl.load(plan.ordered + place, is_member, other=0)
    first_slot, token = tl.load(plan.first_slots + number_of(key), is_member, other=0), token_of(key).to(tl.int32)
    item = token // requests.q_length if requests.cu_seqlens_q is None else token * 0
    token -= item * requests.q_length
    end = tl.where(is_member & (group_of(key) == group_of(piece.key)), pages_of(key)[1] * PAGE_SIZE, 0)
    partial = _opaque(first_slot + piece.split) * (tl.num_programs(0) * GROUP) + head
    return Rows(_opaque(item), _opaque(token), head, _opaque(end), partial)


@triton.jit
def _opaque(x: tl.tensor) -> tl.tensor:
    """As int32. Triton would otherwise repeat the loads behind it in each layout that it is needed in."""
    x = x.to(tl.int32)
    return x if INTERPRETED else tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, False, 1)
