"""`gather_columns`, against indexing."""

import pytest
import torch

import warploom
from tests.ops.harness import assert_close, assert_same, targets, traced
from warploom.ops.gather_columns import gather_columns
from warploom.primitives.reference import normalize
from warploom.runtime.graph import Graph


def indexed(x, order):
    return x[..., order.long()] * (order >= 0)


@targets()
@pytest.mark.parametrize(("tokens", "width", "columns"), [(0, 8, 8), (3, 70, 545)])
def test_one_order(target, tokens, width, columns):
    x, orders = target.randn(tokens, width + 3)[:, 3:], target.tensor(torch.randint(-1, width, (1, columns)))
    assert_same(target(gather_columns, x, orders), indexed(x, orders[0]))


@targets(torch.bfloat16)
def test_a_norm_counts_each_column_once(target):
    x, norm, orders = target.randn(2, 4100), target.randn(4100), target.tensor(torch.randint(-1, 4100, (1, 96)))
    expected = indexed(normalize(x.double(), norm.double(), 0.1), orders[0])
    assert_close(target(gather_columns, x, orders, norm=norm, eps=0.1), expected)


@targets(torch.float32)
def test_each_expert_has_its_order(target):
    x, orders = target.randn(2, 40), target.tensor(torch.randint(40, (3, 32)))
    ids = target.tensor([[4, 1, 2, 0], [5, 3, -1, 0]])[:, :3]
    expected = x.new_zeros(6, 32)
    expected[0], expected[2], expected[4] = indexed(x[0], orders[2]), indexed(x[0], orders[0]), indexed(x[1], orders[1])
    assert_same(target(gather_columns, x, orders, topk_ids=ids, first_expert=2), expected)


def test_it_replays_and_traces(device):
    x, orders = torch.randn(2, 40, device=device), torch.randperm(40, device=device)[None].int()
    graph = Graph(lambda: gather_columns(x, orders), x.device)
    x.normal_()
    assert_same(graph.replay(), indexed(x, orders[0]))
    assert_same(traced(gather_columns, device)(x, orders), indexed(x, orders[0]))


def test_a_column_that_x_lacks_is_refused():
    with pytest.raises(warploom.InputError, match="orders: expected values from -1 to 7, got 8"):
        gather_columns(torch.ones(1, 8), torch.tensor([[8]], dtype=torch.int32))
