"""Attention under a block mask, on every backend."""

import random

import pytest
import torch

import warploom
from tests.ops import block_mask_cases as cases
from tests.ops.attention_cases import dense_with
from tests.ops.harness import Target, assert_close, assert_matches_reference, assert_same, targets, traced
from warploom.ops.attention.cpu import tiled
from warploom.runtime import operator
from warploom.runtime.graph import Graph

KERNELS = ("cpu", "portable", "hopper")
CPU = Target("cpu", "cpu", torch.bfloat16)
EDGES = (0, 1, 127, 128, 129, 256)


def paged(target, q_lens, kv_lens, **options):
    return cases.paged_masked(target, q_lens, kv_lens, **cases.PAGED | cases.ONE_GROUP | options)


def skip_if_interpreted(target):
    if target.backend == "portable" and target.device == "cpu":
        pytest.skip("too long for Triton's interpreter")


def test_the_reference_agrees_with_torch():
    exact = Target("reference", "cpu", torch.float64)
    kwargs = cases.dense_masked(exact, 2, 200, 330, head_dim=16, causal=True)
    kwargs["block_mask"][..., 0] = True
    seen = kwargs["block_mask"].repeat_interleave(128, 2).repeat_interleave(128, 3)
    q, k, v = (kwargs[name].transpose(1, 2) for name in "qkv")
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, seen[..., :200, :330].tril(130), enable_gqa=True
    )
    torch.testing.assert_close(exact(warploom.attention, **kwargs)[0], expected.transpose(1, 2))


@targets(torch.bfloat16, backends=KERNELS)
@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_matches_the_float64_reference(case, target):
    assert_matches_reference(target, case.operator, case.make(target))


@targets(torch.bfloat16, backends=KERNELS)
@pytest.mark.parametrize(
    ("call", "make", "form"), [
        (warploom.paged_attention, cases.paged_masked, cases.PAGED),
        (warploom.paged_attention, cases.paged_masked, cases.FP8),
        (warploom.attention, cases.packed_masked, cases.FP16_64),
    ], ids=["paged", "fp8", "packed"]
)
def test_random_masks_over_random_batches(target, call, make, form):
    skip_if_interpreted(target)
    for seed in range(2 if target.device == "cpu" else 8):
        draw = random.Random(seed)
        count, causal = draw.randint(1, 3), draw.random() < 0.8
        q_lens, kv_lens = (
            [draw.choice((draw.choice(EDGES), draw.randint(1, most))) for _ in range(count)] for most in (400, 1000)
        )
        options = {"share": draw.choice([0.1, 0.5, 0.9]), "spare": draw.randint(0, 1)}
        if target.backend == "portable":  # It compiles for each head count, and for `causal`.
            causal = True
        else:
            options["heads"] = draw.choice([(4, 1), (3, 3), (6, 2)])
        options |= {"causal": causal, "window": draw.choice([None, 1, 300]) if causal else None}
        kwargs = make(target, [*q_lens, 140], [*kv_lens, 500], **cases.ONE_GROUP | form | options)
        assert_matches_reference(target, call, kwargs)


@targets(torch.bfloat16, backends=KERNELS)
def test_rows_with_nothing_kept_and_a_hidden_diagonal(target):
    kwargs = paged(target, [140], [200])
    # The first 68 queries lie in key block 0, so block 1 alone leaves them nothing.
    kwargs["block_mask"][0] = target.tensor([[[0, 1], [1, 0]], [[0, 0], [0, 0]]], torch.bool)
    assert_matches_reference(target, warploom.paged_attention, kwargs)
    out, lse = target(warploom.paged_attention, **kwargs)
    for empty in ((slice(68), 0), (slice(None), 1)):
        assert (out[empty] == 0).all()
        assert (lse[empty] == -torch.inf).all()
    assert lse[68:, 0].isfinite().all()


@targets(torch.bfloat16, backends=KERNELS)
def test_a_row_with_nothing_kept_still_has_its_sink(target):
    options = cases.SINKS_256 | cases.ONE_HEAD | {"causal": True, "share": 0}
    kwargs = cases.dense_masked(target, 1, 3, 200, **options)
    kwargs["sinks"].fill_(1.5)
    out, lse = target(warploom.attention, **kwargs)
    assert (out == 0).all()
    assert_close(lse, torch.full(lse.shape, 1.5))


@targets(torch.bfloat16, backends=KERNELS)
def test_blocks_that_no_row_keeps_are_not_read(target):
    kwargs = paged(target, [40], [520], share=1)
    kwargs["block_mask"][..., 1::2] = False
    clean = target(warploom.paged_attention, **kwargs)
    for name in ("k_cache", "v_cache"):
        kwargs[name][kwargs["page_table"][0, [2, 3, 6, 7]]] = torch.nan
    assert_same(target(warploom.paged_attention, **kwargs), clean)


@targets(torch.bfloat16, backends=KERNELS)
@pytest.mark.parametrize("kept", [12, pytest.param(270, marks=pytest.mark.gpu)])
def test_many_kept_blocks_in_a_row(target, kept):
    skip_if_interpreted(target)
    columns = kept + kept // 4
    kwargs = paged(target, [130], [columns * 128 - 5])
    kwargs["block_mask"].copy_(torch.rand(1, 2, 2, columns).argsort() < kept)
    assert_matches_reference(target, warploom.paged_attention, kwargs)


@targets(torch.bfloat16, backends=("reference", "portable", "hopper"))
@pytest.mark.parametrize("shape", [(1, 3), (2, 2)])
def test_unchecked_a_request_beyond_the_mask_gives_nan(target, shape, monkeypatch):
    kwargs = paged(target, [5, 130, 2], [256, 260, 9], share=1) | {"return_lse": True}
    expected = target(warploom.paged_attention, **kwargs)
    expected = [result.clone() for result in expected]
    for result in expected:
        result[5:135] = torch.nan
    monkeypatch.setattr(operator, "_should_check_values", lambda _: False)
    kwargs["block_mask"] = kwargs["block_mask"][..., :shape[0], :shape[1]]
    actual = target(warploom.paged_attention, **kwargs)
    for result, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(result[:137], wanted[:137], rtol=0, atol=0, equal_nan=True)


def test_a_graph_follows_a_mask_that_changes_in_place(device):
    kwargs = paged(Target("any", device, torch.bfloat16), [300, 1], [700, 200])
    graph = Graph(lambda: warploom.paged_attention(**kwargs), torch.device(device))
    for share in (0.2, 0, 1, 0.6):
        kwargs["block_mask"].copy_(torch.rand(kwargs["block_mask"].shape) < share)
        assert_same(graph.replay(), warploom.paged_attention(**kwargs))


@pytest.mark.gpu
def test_a_plan_runs_on_a_new_mask():
    case = cases.BY_NAME["paged_attention-mask_chunk"]
    for kwargs in [case.make(Target("any", "cuda", torch.bfloat16)) for _ in range(4)]:
        kwargs["block_mask"] = kwargs["block_mask"].contiguous()
        assert_same(case.operator(**kwargs), case.operator.__wrapped__(**kwargs))


def test_a_mask_traces_as_one_graph(device):
    case = cases.BY_NAME["attention-mask_dim_256"]
    kwargs = case.make(Target("any", device, torch.bfloat16)) | {"out": None}
    compiled = traced(case.operator, device)
    assert_same(compiled(**kwargs), case.operator(**kwargs))


def test_a_mask_compiles_no_cpu_kernel():
    warploom.attention(**dense_with(CPU, 1, 9, 9))
    compiled = len(tiled._attend._variants)
    warploom.attention(**cases.dense_masked(CPU, 1, 9, 9))
    assert len(tiled._attend._variants) == compiled


def ones(*shape, dtype=torch.bool, device="cpu"):
    return torch.ones(shape, dtype=dtype, device=device)


DENSE, PACKED = "attention-mask_dim_256", "attention-mask_not_causal"
PAGED = "paged_attention-mask_chunk"
FEW_ROWS = "2 or more blocks on axis 2, since a request has {} queries, got shape".format
FEW_COLUMNS = "3 or more blocks on axis 3, since a request has {} keys, got shape".format

WRONG = [
    (DENSE, [[True]], "a tensor, got list"),
    (DENSE, ones(2, 3), r"shape \[1, 1, query blocks, key blocks\], got \[2, 3\]"),
    (PACKED, ones(1, 2, 2, 3), r"shape \[3, 2, query blocks, key blocks\], got \[1, 2, 2, 3\]"),
    (PAGED, ones(2, 1, 2, 3), r"shape \[2, 2, query blocks, key blocks\], got \[2, 1, 2, 3\]"),
    (DENSE, ones(1, 1, 2, 3, dtype=torch.uint8), "torch.bool, got torch.uint8"),
    (DENSE, ones(1, 1, 2, 3, device="meta"), "a tensor on cpu, got one on meta"),
    (PACKED, ones(3, 2, 1, 3), FEW_ROWS(130)),
    (PACKED, ones(3, 2, 2, 2), FEW_COLUMNS(300)),
    (PAGED, ones(2, 2, 1, 3), FEW_ROWS(140)),
    (PAGED, ones(2, 2, 2, 2), FEW_COLUMNS(330)),
]


@pytest.mark.parametrize(("name", "mask", "expected"), WRONG)
def test_a_wrong_mask_is_refused_by_name(name, mask, expected):
    case = cases.BY_NAME[name]
    with pytest.raises(warploom.InputError, match=f"^block_mask: expected {expected}"):
        case.operator(**case.make(CPU) | {"block_mask": mask})


@pytest.mark.parametrize(("shape", "expected"), [((1, 3), FEW_ROWS(135)), ((2, 2), FEW_COLUMNS(270))])
def test_lengths_that_are_shapes_are_always_checked(shape, expected, monkeypatch):
    monkeypatch.setattr(operator, "_should_check_values", lambda _: False)
    kwargs = cases.BY_NAME[DENSE].make(CPU) | {"block_mask": ones(1, 1, *shape)}
    with pytest.raises(warploom.InputError, match=f"^block_mask: expected {expected}"):
        warploom.attention(**kwargs)
