"""`pick_blocks`, against a choice made one row at a time from every score of its tiles."""

import fractions
import math

import pytest
import torch

import warploom
from tests.ops import attention_cases as cases
from tests.ops.block_mask_cases import blocks, lengths_of, picking
from tests.ops.harness import Target, dequantized, in_float64, targets, traced
from warploom.runtime import operator
from warploom.runtime.graph import Graph

BACKENDS = targets(torch.bfloat16, backends=("reference", "portable"))
CPU = Target("reference", "cpu", torch.bfloat16)
GPU = Target("portable", "cuda", torch.bfloat16)
ONE_HEAD, ONE_GROUP = {"heads": (1, 1), "head_dim": 16}, {"heads": (2, 1), "head_dim": 16}
BARE = {"first_blocks": 0, "local_blocks": 0}


def requests_of(kwargs):
    """Each request's real queries and keys, in float64."""
    exact = dequantized(in_float64(kwargs))
    q_lens, kv_lens = lengths_of(exact)
    q, k = exact["q"].flatten(0, -3).split(q_lens), exact["k"]
    if "page_table" not in exact:
        return zip(q, k.flatten(0, -3).split(kv_lens), strict=True)
    rows = zip(exact["page_table"], kv_lens, strict=True)
    return zip(q, [k[row[:-(-n // k.shape[1])]].flatten(0, 1)[:n] for row, n in rows], strict=True)


def assert_well_picked(mask, kwargs):
    """Each row keeps what it must, as many blocks as its budget allows, and the best of them."""
    mask, budget = mask.cpu().clone(), fractions.Fraction(str(kwargs["budget"]))
    first, local = kwargs.get("first_blocks", 1), kwargs.get("local_blocks", 1)
    for request, (q, k) in enumerate(requests_of(kwargs)):
        k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        for row in range(blocks(len(q))):
            positions = range(len(k) - len(q), len(k))[row * 128:][:128]
            own = {position // 128 for position in positions if position >= 0}
            visible = max(own, default=-1) + 1 if kwargs.get("causal", True) else blocks(len(k))
            always = {*range(first), *(block - back for block in own for back in range(local + 1))}
            always &= {*range(visible)}
            by_key = torch.einsum("qhd,khd->hqk", q[row * 128:][:128], k).mean(1)
            for head, scores in enumerate(by_key):
                kept = {*mask[request, head, row].nonzero()[:, 0].tolist()}
                assert always <= kept <= {*range(visible)}
                assert len(kept) == max(len(always), math.ceil(budget * visible))
                means = [tile.mean().item() for tile in scores.split(128)]
                worst = min((means[block] for block in kept - always), default=math.inf)
                assert all(means[block] < worst + 1e-6 for block in {*range(visible)} - kept)
        mask[request, :, :blocks(len(q))] = False
    assert not mask.any()


CASES = {
    "dense": (cases.dense_with, (2, 130, 896), ONE_GROUP, {"budget": 0.6}),
    "not_causal": (cases.dense_with, (1, 700, 650), ONE_HEAD, {"budget": 0.5, "causal": False}),
    "more_queries": (cases.dense_with, (1, 600, 300), ONE_HEAD, {"budget": 0} | BARE),
    "a_tenth": (cases.dense_with, (1, 1, 30 * 128), ONE_HEAD, {"budget": 0.1} | BARE),
    "many_rows": (cases.dense_with, (1, 2200, 2200), ONE_HEAD, {"budget": 0.4, "local_blocks": 2}),
    "packed": (cases.packed_with, ([1, 0, 700],), ONE_HEAD, {"budget": 0.8, "max_seqlen_q": 700}),
    "packed_fp8": (
        cases.packed_with, ([130, 3], [900, 0]), {"heads": (2, 2), "head_dim": 37, "q": "number",
                                                  "k": "head"}, {"budget": 0.5} | BARE
    ),
    "paged_fp8": (
        cases.paged_with, ([140,
                            1], [800,
                                 129]), {"heads": (2, 1), "page_size": 48, "head_dim": 64, "q": "token",
                                         "k": "token"}, {"budget": 0.7}
    ),
    "paged_all": (cases.paged_with, (3, [257, 2]), ONE_HEAD, {"budget": 1, "max_seqlen_k": 260}),
}


def make(target, name):
    maker, lengths, form, options = CASES[name]
    return picking(maker(target, *lengths, **form)) | options


@BACKENDS
@pytest.mark.parametrize("name", CASES)
def test_keeps_the_best_blocks_within_the_budget(name, target):
    kwargs = make(target, name)
    assert_well_picked(target(warploom.pick_blocks, **kwargs), kwargs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_long_rows_and_wide_heads(dtype):
    target = GPU._replace(dtype=dtype)
    kwargs = cases.paged_with(target, [200, 1], [40_000, 300], heads=(2, 1), head_dim=256)
    kwargs = picking(kwargs) | {"budget": 0.25}
    assert_well_picked(warploom.pick_blocks(**kwargs), kwargs)


@BACKENDS
def test_finds_planted_blocks_and_attention_then_loses_nothing(target):
    kwargs = cases.dense(target, 1, 130, 2000, heads=(2, 1), causal=True, out=None)
    q, k, planted = kwargs["q"], kwargs["k"], [(3, 9), (5, 12)]
    for head, columns in enumerate(planted):
        q[..., :2][:, :, head] = 0
        q[:, :, head, head] = 16
        for column in columns:
            k[:, column * 128 + 20:column * 128 + 40, :, head] = 12
    mask = target(warploom.pick_blocks, q, k, 0.375)
    for head, columns in enumerate(planted):
        assert mask[0, head, :, columns].all()
    assert (mask.sum(-1) == 6).all()
    sparse, dense = (warploom.attention(**kwargs, block_mask=m)[0] for m in (mask, None))
    torch.testing.assert_close(sparse, dense, rtol=2**-7, atol=2**-9)


@BACKENDS
def test_ties_go_to_the_earlier_block_and_nan_comes_last(target):
    """The row is longer than the kernel takes at once, and its ties reach past that."""
    q, k = (target.nan(1, length, 1, 16).fill_(1) for length in (1, 140 * 128))
    k[0, 2 * 128], k[0, 138 * 128] = torch.nan, torch.inf
    mask = target(warploom.pick_blocks, q, k, 0.95, **BARE)
    assert (~mask).nonzero()[:, 3].tolist() == [2, *range(132, 138)]


@pytest.mark.parametrize(
    ("name", "bounds", "shape"), [
        ("dense", {"max_seqlen_q": 1, "max_seqlen_k": 1}, (2, 2, 2, 7)),
        ("packed", {"max_seqlen_q": None}, (3, 1, 6, 6)),
        ("packed_fp8", {"max_seqlen_q": 10**6}, (2, 2, 2, 8)),
        ("paged_all", {"max_seqlen_k": None}, (2, 1, 1, 3)),
    ]
)
def test_the_shape_of_the_mask(name, bounds, shape):
    mask = warploom.pick_blocks(**make(CPU, name) | bounds)
    assert (mask.shape, mask.dtype) == (shape, torch.bool)


def test_max_seqlen_q_also_bounds_requests_that_attend_to_themselves():
    kwargs = picking(cases.packed(CPU, [200] * 4, max_seqlen_q=200))
    assert warploom.pick_blocks(**kwargs, budget=0.5).shape == (4, 4, 2, 2)


@BACKENDS
@pytest.mark.parametrize("lengths", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_inputs(target, lengths):
    mask = target(warploom.pick_blocks, **picking(cases.dense(target, *lengths)), budget=0.5)
    assert mask.shape == (lengths[0], 4, *map(blocks, lengths[1:]))


@BACKENDS
def test_unchecked_a_bound_that_is_too_low_cuts_the_mask(target, monkeypatch):
    monkeypatch.setattr(operator, "_should_check_values", lambda _: False)
    kwargs = make(target, "packed") | {"budget": 1, "max_seqlen_q": 300, "max_seqlen_k": 200}
    mask = target(warploom.pick_blocks, **kwargs)
    assert mask[:, 0].sum(-1).tolist() == [[1, 0, 0], [0, 0, 0], [1, 2, 2]]


SHARE, COUNT = "a share from 0 to 1, got", "a whole number from 0, got"
WRONG = [
    *[("dense", "budget", budget, SHARE) for budget in (-0.1, 32, math.nan, None, True)],
    ("dense", "first_blocks", -1, COUNT),
    ("dense", "local_blocks", 1.5, COUNT),
    ("dense", "k", torch.zeros(2, 9, 1, 8), r"shape \[2, length, kv_heads, 16\], got"),
    ("dense", "k_scale", 2.0, "None, since its tensor is torch.bfloat16"),
    ("packed", "max_seqlen_q", -1, COUNT),
    ("packed", "max_seqlen_q", 600, "at least the longest request's 700, got at most 640"),
    ("packed", "cu_seqlens_q", torch.tensor([0, 9, 1, 701]), "offsets that rise from 0"),
    ("paged_all", "max_seqlen_k", 256, "at least the longest request's 257, got at most 256"),
    ("paged_all", "k", torch.zeros(9, 1, 16), r"shape \[pages, page_size, kv_heads, 16\], got"),
    ("paged_all", "page_table", None, "a tensor, since kv_lens is given, got None"),
    ("paged_all", "kv_lens", None, "a tensor, since page_table is given, got None"),
    ("paged_all", "cu_seqlens_k", torch.tensor([0, 1, 2]), "None, since page_table is given"),
]


@pytest.mark.parametrize(("name", "argument", "value", "expected"), WRONG)
def test_the_error_names_the_argument(name, argument, value, expected):
    with pytest.raises(warploom.InputError, match=f"^{argument}: expected {expected}"):
        warploom.pick_blocks(**make(CPU, name) | {argument: value})


def test_traces_as_one_graph(device):
    kwargs = make(Target("any", device, torch.bfloat16), "paged_fp8") | {"max_seqlen_q": 140}
    compiled = traced(warploom.pick_blocks, device)
    assert torch.equal(compiled(**kwargs), warploom.pick_blocks(**kwargs))


@pytest.mark.gpu
def test_a_graph_follows_lengths_that_change_in_place():
    kwargs = make(GPU, "paged_fp8")
    graph = Graph(lambda: warploom.pick_blocks(**kwargs), torch.device("cuda"))
    for q_lens, kv_lens in (([1, 140], [700, 129]), ([141, 0], [800, 0])):
        kwargs["cu_seqlens_q"].copy_(cases.offsets(GPU, q_lens))
        kwargs["kv_lens"].copy_(GPU.tensor(kv_lens))
        assert_well_picked(graph.replay(), kwargs)


@pytest.mark.gpu
def test_repeated_calls_agree_and_never_wait_for_the_device(no_waiting):
    kwargs = make(GPU, "paged_fp8")
    with no_waiting():
        masks = [warploom.pick_blocks(**kwargs) for _ in range(4)]  # The last run from a plan.
    assert all(torch.equal(mask, masks[0]) for mask in masks)
