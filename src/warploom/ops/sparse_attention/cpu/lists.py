"""A graph's layout on the CPU: each node's list of edges, and their division among threads.

Nodes and edges lie along one line, each node with its edges. A *unit* of work is `length` places of that line, so all
units cost about the same. It takes the nodes that start in it. A hub is cut at the units' bounds, from the first that
lies `length` places on. Its *parts* go to scratch, one for each unit, and are combined afterwards.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from warploom.ops.sparse_attention.call import CALL, Call
from warploom.ops.sparse_attention.layouts import layout
from warploom.primitives.cpu.rows import Strides
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer

AHEAD = 8  # A gather prefetches the row of the edge this far on, so lists have that much room after them.


class Lists(NamedTuple):
    """The edges, sorted by row or by column, and else in the caller's order."""

    starts: Tensor  # [nodes + 1]
    others: Tensor  # [edges]: the node at each edge's other end.
    numbers: Tensor  # [edges]: each edge's place in the caller's order.


def lists_of(call: Call, transposed: bool) -> Lists:
    """A call that will need both sides has them sorted side by side."""
    sides = (0, 1) if call.lifetime == CALL else (int(transposed),)
    built = layout(call, (Lists, sides, call.loops), lambda: sort_edges(call.edges, call.shape, sides, call.loops))
    return built[sides.index(transposed)]


def sort_edges(edges: Tensor, shape: tuple[int, int], sides: tuple[int, ...], loops: int = 0) -> list[Lists]:
    edges, count, room = edges.long(), edges.shape[1] + loops, max(shape[side] for side in sides) + 2
    starts = edges.new_empty((len(sides), room))
    others, numbers = edges.new_empty((2, len(sides), count + AHEAD), dtype=torch.int32)
    _sort_edges(
        len(sides), count, sides[0], edges, edges.stride(), edges.shape[1], loops, shape, starts, room, others, numbers
    )
    return [Lists(*each) for each in zip(starts, others, numbers, strict=True)]


@CpuKernel
def _sort_edges(
    first: int, last: int, first_side: int, edges: Pointer, strides: Strides, given: int, loops: int, shape: Strides,
    all_starts: Pointer, room: int, all_others: Pointer, all_numbers: Pointer
) -> None:
    """A counting sort. A unit is a side."""
    count = given + loops
    for unit in range(first, last):
        side, starts = first_side + unit, all_starts + unit * room
        others, numbers = all_others + unit * (count + AHEAD), all_numbers + unit * (count + AHEAD)
        owners, ends = edges + (1 - side) * strides[0], edges + side * strides[0]
        nodes, other_nodes = shape[side], shape[1 - side]
        for node in range(nodes + 2):
            starts[node] = 0
        for is_placing in range(2):
            for number in range(count):
                node = other = number - given
                if number < given:
                    node, other = owners[number * strides[1]], ends[number * strides[1]]
                    if (loops and node == other) or not (0 <= node < nodes and 0 <= other < other_nodes):
                        continue
                at = starts[node + 2 - is_placing]
                starts[node + 2 - is_placing] = at + 1
                if is_placing:
                    others[at], numbers[at] = other, number
            if not is_placing:
                for node in range(nodes):
                    starts[node + 2] = starts[node + 2] + starts[node + 1]


@cpu_function
def node_at(starts: Pointer, nodes: int, place: int) -> int:
    """The last node that starts at or before this place."""
    low, high = 0, nodes
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if starts[middle] + middle <= place else (low, middle)
    return low


@cpu_function
def piece_of(starts: Pointer, node: int, unit: int, length: int) -> tuple[int, int, int]:
    """A unit's first edge of a node, their end, and their part or -1. The end is -1 if it has no share in the node."""
    first, end, place = starts[node], starts[node + 1], unit * length - node
    cut = (unit + 1 + (first > place)) * length - node
    if first >= place:
        return first, min(end, cut), unit + (first > place) if end > cut else -1
    if first + length <= place < end:
        return place, min(end, place + length), unit
    return 0, -1, -1


@cpu_function
def count_parts(starts: Pointer, node: int, unit: int, length: int) -> int:
    """How many parts the node has, if its first is this unit's. Else 0."""
    place = unit * length - node
    is_first = place < starts[node] + length and place + length < starts[node + 1]
    return (starts[node + 1] - place + length - 1) // length if is_first else 0
