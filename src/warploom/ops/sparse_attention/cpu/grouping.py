"""Orders a graph's rows so that those of one group use the same columns, which a GPU then gathers once.

A group starts with the first free row. It then takes the row that shares the most columns with it, less a charge for
all of that row's edges, until it is full.
"""

import torch
from torch import Tensor

from warploom.ops.sparse_attention.cpu.lists import sort_edges
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer

_SHARED, _CHARGE = 10, 3  # What a shared column is worth, and what an edge costs.
_CANDIDATES = 4096  # The most rows that a group chooses from.
# A column offers a group only some of its free rows. They number about this in all, within these bounds for each.
_OFFERS, _LEAST_REACH, _MOST_REACH = 2**28, 4, 256


def group_nodes(edges: Tensor, shape: tuple[int, int], size: int) -> list[Tensor]:
    """The rows' order, and the columns' order for the transposed mask."""
    sides, orders = sort_edges(edges, shape, (0, 1)), []
    reach = min(max(_OFFERS // max(edges.shape[1], 1), _LEAST_REACH), _MOST_REACH)
    for own, other, (rows, columns) in zip(sides, sides[::-1], (shape, shape[::-1]), strict=True):
        order, shared, users, candidates = (
            edges.new_zeros(n, dtype=torch.int64) for n in (rows, rows, columns, _CANDIDATES)
        )
        _group_rows(
            1, 1, own.starts, own.others, other.starts.clone(), other.starts, other.others.clone(), rows, size, reach,
            order, shared, users, candidates
        )
        orders.append(order)
    return orders


@CpuKernel
def _group_rows(
    _first: int, _last: int, starts: Pointer, columns: Pointer, fronts: Pointer, bounds: Pointer, offers: Pointer,
    rows: int, size: int, reach: int, order: Pointer, shared: Pointer, users: Pointer, candidates: Pointer
) -> None:
    """A column's free rows are among `offers[fronts[column] : bounds[column + 1]]`.

    `shared` counts a candidate's columns that the group has, and is -1 for a row that is taken. `users` holds the last
    group to use each column, counted from 1.
    """
    free = count = 0
    for place in range(rows):
        row, best, group = -1, -2**62, place // size + 1
        for at in range(count):
            each = candidates[at]
            worth = _SHARED * shared[each] - _CHARGE * (starts[each + 1] - starts[each])
            if shared[each] > 0 and worth > best:
                row, best = each, worth
        if row < 0:
            while shared[free] < 0:
                free += 1
            row = free
        order[place], shared[row] = row, -1
        if (place + 1) % size == 0:
            for at in range(count):
                shared[candidates[at]] = min(shared[candidates[at]], 0)
            count = 0
            continue
        for edge in range(starts[row], starts[row + 1]):
            column = columns[edge]
            if users[column] != group:
                users[column] = group
                count = _offer(fronts + column, bounds[column + 1], offers, reach, shared, candidates, count)


@cpu_function
def _offer(
    front: Pointer, end: int, offers: Pointer, reach: int, shared: Pointer, candidates: Pointer, count: int
) -> int:
    """Credits a column's free rows, and drops those that are taken. It returns the new count of candidates."""
    at = front[0]
    while at < min(end, front[0] + reach):
        row = offers[at]
        if shared[row] < 0:
            offers[at] = offers[front[0]]
            front[0] = front[0] + 1
        elif shared[row] > 0:
            shared[row] = shared[row] + 1
        elif count < _CANDIDATES:
            candidates[count], shared[row] = row, 1
            count += 1
        at += 1
    return count
