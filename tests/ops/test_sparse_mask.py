"""Making a `SparseMask`, its layout for tensor cores, and bad input."""

import copy
import random
import weakref

import numpy as np
import pytest
import torch

import warploom
from tests.ops.harness import Target, targets
from tests.ops.sparse_cases import Edges, assert_matches_float64, inputs, scattered, step, with_hubs
from warploom import InputError, SparseMask
from warploom.ops.sparse_attention.call import DOT, MASK, Call

CPU = Target("cpu", "cpu", torch.float32)
BUILDERS = targets(torch.float32, backends=("cpu", "portable"))


def assert_holds(mask, edges):
    assert mask.shape == edges.shape
    assert mask.num_edges == edges.index.shape[1]
    assert mask._edges.tolist() == edges.index.tolist()


@BUILDERS
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_csr_and_edge_lists_keep_the_caller_s_order(target, dtype):
    edges = Edges(torch.tensor([[4, 0, 4, 2, 1], [1, 1, 1, 3, 3]]), (5, 6))
    indptr, indices = target.tensor([0, 0, 3, 3, 5, 5], dtype), target.tensor(edges.index[0], dtype)
    assert_holds(target(SparseMask.from_csr, indptr, indices, (5, 6)), edges)
    pairs = target.tensor(edges.index.T.contiguous(), dtype)
    mask = target(SparseMask.from_edge_index, pairs.T, (6, 5))
    pairs.zero_()
    assert_holds(mask, edges)


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "lil"])
def test_scipy_s_stored_entries_are_the_edges(form):
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.coo_array(([1, 0, 2, 3], ([2, 0, 2, 1], [4, 3, 4, 0])), (3, 5)).asformat(form)
    entries = matrix.tocoo()
    expected = Edges(torch.from_numpy(np.stack([entries.col, entries.row])), (3, 5))
    assert_holds(SparseMask.from_scipy(matrix), expected)


def test_a_mask_moves_and_is_copied(device):
    edges = with_hubs(20, 30, 40, 600)
    mask = edges.mask(CPU)
    assert mask.to("cpu") is mask
    assert repr(mask) == "SparseMask(shape=(20, 30), num_edges=1240, device='cpu')"
    moved, kwargs = mask.to(device), inputs(CPU._replace(device=device), edges)
    assert moved.device.type == device
    assert_holds(moved.to("cpu"), edges)
    results = [warploom.sparse_attention(mask=m, **kwargs) for m in (moved, copy.deepcopy(moved))]
    assert torch.equal(*results)


def test_layouts_are_built_on_first_use_and_go_with_the_mask():
    from warploom.ops.sparse_attention.layouts import _known

    edges = scattered(9, 9, 30)
    mask, kwargs = edges.mask(CPU), inputs(CPU, edges)
    warploom.sparse_attention(mask=mask, **kwargs)
    layouts = _known[mask._edges.untyped_storage()]
    ((first, _),) = layouts.values()
    step(CPU, mask, kwargs)
    assert [layout is first for layout, _ in layouts.values()] == [True, False]
    watched = weakref.ref(first[0].others)
    del mask, layouts, first
    assert watched() is None


@targets(torch.float32, backends=("portable",))
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("most_runs", [0, 2**22], ids=["at_once", "in_chunks"])
def test_windows_hold_each_edge_once_in_bounded_pieces_longest_first(target, seed, most_runs, monkeypatch):
    from warploom.ops.sparse_attention.triton import tuning, windows

    monkeypatch.setattr(tuning, "PIECE_COLUMNS", 32)
    monkeypatch.setattr(tuning, "MAX_CUTS", 8)
    monkeypatch.setattr(tuning, "MOST_RUNS", most_runs)
    monkeypatch.setattr(tuning, "CHUNK_BITS", 9)
    draw, transposed = random.Random(seed), seed % 2 == 1
    torch.manual_seed(seed)
    shape = draw.choice([1, 16, 17, 70]), [3, 64, 2 * 10**9][seed // 2]
    edges = with_hubs(*shape, draw.randrange(900), draw.randrange(600))
    given = Edges(edges.index.flip(0), shape[::-1]) if transposed else edges
    monkeypatch.setattr(tuning, "ALL_AT_ONCE", [2**21, 0, 2**21][seed // 2])
    is_late = transposed and seed > 1  # Then it is built on first use, and its tables are not cut.
    mask = given.mask(target._replace(backend="cpu") if is_late else target)
    nodes = [torch.empty(size, 0) for size in mask.shape]
    fields = dict(zip("qk", nodes, strict=True), edges=mask._edges, seed=nodes[0], score=DOT, lifetime=MASK)
    laid = windows.windows_of(Call(**dict.fromkeys(Call._fields) | fields), transposed)
    columns, bits, firsts, numbers = (x.tolist() for x in (*laid.slots, *laid.numbering))

    entries = laid.pieces.view(-1, 4)[:laid.num_pieces].tolist()
    pieces = [(window, first, ~end - first, part) for window, first, end, part in entries if end]
    found, longest = [], {}
    for window, first, length, _ in pieces:
        longest.setdefault(window, length)
        assert length <= longest[window]
        for slot in range(first, first + length):
            rows = [16 * window + lane for lane in range(16) if bits[slot] >> lane & 1]
            found += [(numbers[firsts[slot] + n], columns[slot], row) for n, row in enumerate(rows)]
    assert sorted(found) == [(n, *edge) for n, edge in enumerate(edges.index.T.tolist())]
    assert {piece[0] for piece in pieces} == set(range(-(-shape[0] // 16)))
    steps = [max(-(-longest[piece[0]] // 32), 1) for piece in pieces]
    assert steps == sorted(steps, reverse=True)
    assert steps[0] <= -(-len(found) // (8 * 32))
    cuts = [cut for cut in laid.cuts.view(-1, 3)[:laid.num_cuts].tolist() if cut[2]]
    parts = [(window, first + n) for window, first, count in cuts for n in range(count)]
    assert sorted(parts) == sorted((piece[0], piece[3]) for piece in pieces if piece[3] >= 0)
    assert sorted(part for _, part in parts) == list(range(len(parts)))
    assert len(parts) <= laid.partials <= 16
    assert is_late or (laid.num_pieces, laid.num_cuts) == (len(pieces), len(cuts))


@targets(torch.float16, backends=("portable",))
def test_a_mask_for_reuse_groups_like_rows_and_gives_the_same_results(target, monkeypatch):
    """Nodes fall into three communities by their remainders. Some windows are cut, and the last ones are not full."""
    from warploom.ops.sparse_attention.layouts import _known

    monkeypatch.setattr("warploom.ops.sparse_attention.triton.tuning.PIECE_COLUMNS", 16)
    is_edge = (torch.arange(45)[:, None] % 3 == torch.arange(50) % 3) & (torch.rand(45, 50) < 0.5)
    index = torch.cat([is_edge.nonzero().T, torch.tensor([[3, 3], [0, 0]])], 1)
    edges = Edges(index[:, torch.randperm(index.shape[1])], (50, 45))
    mask = target(edges.mask(target).for_reuse)
    assert_holds(mask, edges)
    assert [len(windows.slots) for windows, _ in _known[mask._edges.untyped_storage()].values()] == [3, 3]
    monkeypatch.setattr(Edges, "mask", lambda *_: mask)
    assert_matches_float64(target, edges, inputs(target, edges, 1, 16, bias=target.dtype, dropout=0.2))


@pytest.mark.gpu
def test_a_large_mask_for_reuse_with_hubs(monkeypatch):
    t, edges = Target("portable", "cuda", torch.float16), with_hubs(3001, 2500, 12_000, 1500)
    mask = edges.mask(t).for_reuse()
    monkeypatch.setattr(Edges, "mask", lambda *_: mask)
    assert_matches_float64(t, edges, inputs(t, edges, 1, 128))


@BUILDERS
@pytest.mark.parametrize("shape", [(0, 3), (3, 3)])
def test_a_mask_for_reuse_may_have_no_edges(target, shape):
    edges = scattered(*shape, 0)
    assert not step(target, target(edges.mask(target).for_reuse), inputs(target, edges))["out"].any()


@BUILDERS
@pytest.mark.parametrize(
    ("indptr", "indices", "message"), [
        ([0, 1, 2], [0, 3], "indices: expected columns from 0 to below 3, got 3"),
        ([0, 1, 2], [-1, 0], "indices: .*got -1"),
        ([0, 1, 2], [2**32, 0], "indices: .*got 4294967296"),
        ([1, 1, 2], [0, 0], "indptr: expected it to run from 0 to 2.*got 1 to 2"),
        ([0, 1, 9], [0, 0], "indptr: .*got 0 to 9"),
        ([0, 0, 0], [0, 0], "indptr: .*got 0 to 0"),
        ([0, 7, 2], [0, 0], "indptr: .*never fall, got 7 and then 2 at position 2"),
        ([0, 2], [0, 0], r"indptr: expected shape \[3\], got \[2\]"),
        ([0, 1, 2], [[0, 0]], r"indices: expected shape \[length\], got \[1, 2\]"),
    ]
)
def test_a_broken_csr_is_refused(target, indptr, indices, message):
    tensors = [target.tensor(values, torch.int64) for values in (indptr, indices)]
    with pytest.raises(InputError, match=f"^{message}"):
        target(SparseMask.from_csr, *tensors, (2, 3))


@BUILDERS
@pytest.mark.parametrize(
    ("edge_index", "size", "message"), [
        ([[0, 3], [0, 4]], (3, 5), "edge_index: expected sources from 0 to below 3, got 3"),
        ([[0, 2], [0, 5]], (3, 5), "edge_index: expected targets from 0 to below 5, got 5"),
        ([[0, 2], [-70, 1]], 3, "edge_index: expected targets .*got -70"),
        ([[2**31 - 1, 2], [2**40, 1]], 3, "edge_index: expected sources .*got 2147483647"),
        ([[0], [0]], 0, "edge_index: expected sources from 0 to below 0, got 0"),
        ([[0], [0], [0]], 3, r"edge_index: expected shape \[2, length\], got \[3, 1\]"),
        ([[0], [0]], -1, "size: .*got -1"),
        ([[0], [0]], 2.0, "size: .*got 2.0"),
        ([[0], [0]], (1, 2, 3), r"size: .*got \(1, 2, 3\)"),
        ([[0], [0]], 2**31, "size: .*got 2147483648"),
    ]
)
def test_a_broken_edge_list_is_refused(target, edge_index, size, message):
    with pytest.raises(InputError, match=f"^{message}"):
        target(SparseMask.from_edge_index, target.tensor(edge_index, torch.int64), size)


def test_other_types_are_refused():
    with pytest.raises(InputError, match=r"^edge_index: .*int64, got torch.float32"):
        SparseMask.from_edge_index(torch.zeros(2, 1), 1)
    with pytest.raises(InputError, match=r"^indices: .*got list"):
        SparseMask.from_csr(torch.tensor([0, 1]), [0], (1, 1))
    with pytest.raises(InputError, match=r"^shape: expected \(rows, columns\).*got 1"):
        SparseMask.from_csr(torch.tensor([0, 1]), torch.tensor([0]), 1)
    with pytest.raises(InputError, match=r"^matrix: .*got ndarray"):
        SparseMask.from_scipy(np.eye(2))


@pytest.mark.parametrize(
    ("name", "value", "message"), [
        ("mask", torch.ones(4, 5), "a SparseMask, got Tensor"),
        ("q", torch.ones(5, 2, 8), r"shape \[4, heads, head_dim\], got \[5, 2, 8\]"),
        ("q", torch.ones(4, 2, 8).int(), "got torch.int32"),
        ("k", torch.ones(5, 1, 8), r"shape \[5, 2, 8\], got \[5, 1, 8\]"),
        ("k", torch.ones(5, 8, 2).mT, "stride 1"),
        ("v", torch.ones(5, 8), r"shape \[5, 2, value_dim\]"),
        ("v", torch.ones(5, 2, 8).half(), "float32, got torch.float16"),
        ("v", torch.ones(5, 2, 257), "1 to 256, got 257"),
        ("edge_bias", torch.ones(6), r"shape \[6, 2\], got \[6\]"),
        ("edge_bias", torch.ones(6, 2, device="meta"), "on cpu, got one on meta"),
        ("scale", float("nan"), "got nan"),
        ("dropout", 1.5, "from 0 to 1, got 1.5"),
    ]
)
def test_bad_arguments_of_the_operator_are_named(name, value, message):
    edges = scattered(4, 5, 6)
    kwargs = inputs(CPU, edges, head_dim=8) | {"mask": edges.mask(CPU), name: value}
    with pytest.raises(InputError, match=f"^{name}: expected .*{message}"):
        warploom.sparse_attention(**kwargs)


def test_a_mask_on_another_device_is_refused():
    x = torch.ones(4, 8, device="meta")
    with pytest.raises(InputError, match=r"^mask: expected one on meta, got one on cpu"):
        warploom.sparse_attention(x, x, x, scattered(4, 4, 6).mask(CPU))
