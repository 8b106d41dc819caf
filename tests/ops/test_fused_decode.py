"""The attention of a decode step, against the two operators that it stands for."""

import pytest
import torch

import warploom
from tests.ops.harness import assert_close, targets
from warploom.ops.attention.fused_decode import fused_decode
from warploom.runtime.checks import FP8

PAGE_SIZE, PAGES = 16, 11


@targets(backends=("reference", "portable"))
@pytest.mark.parametrize(
    ("length", "group", "head_dim", "window", "is_normed"), [
        (0, 1, 64, None, False), (1, 1, 64, None, False), (65, 1, 64, None, False), (170, 3, 10, None, True),
        (170, 20, 128, 70, True)
    ]
)
def test_it_equals_storing_and_attending(target, length, group, head_dim, window, is_normed, monkeypatch):
    if target.backend == "portable":  # So that a split has several tiles.
        monkeypatch.setattr("warploom.ops.attention.fused_decode.triton._SPLITS", 2)
    heads, table = target.randn(1, 2 * group + 4, head_dim), target.tensor(torch.randperm(PAGES))
    cos_sin = target.randn(PAGES * PAGE_SIZE, head_dim, dtype=torch.float32).cos()
    norms = {f"{x}_norm": target.randn(head_dim) for x in "qk"} if is_normed else {}
    key = torch.arange(max(length, 1), device=target.device)
    slots = table[key // PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE
    caches = target.nan(2, PAGES * PAGE_SIZE, 2, head_dim)
    caches[:, slots[:-1]] = target.randn(2, len(slots) - 1, 2, head_dim)
    caches = caches.unflatten(1, (PAGES, PAGE_SIZE))
    wanted, request = caches.clone(), (table[None], target.tensor([length]))

    actual = target(fused_decode, heads, cos_sin, *caches, *request, window=window, **norms)
    with warploom.backend("reference"):
        slot = slots[-1:] if length else target.tensor([-1])
        parts = heads.split([2 * group, 2, 2], dim=1)
        q = warploom.rope_store_kv(*parts, cos_sin, key[-1:], *wanted, slot, **norms)
        expected = warploom.paged_attention(q.double(), *wanted.double(), *request, window=window)
    assert_close(actual, expected)
    assert_close(caches, wanted)


@targets(torch.bfloat16, torch.float16, backends=("reference", "portable"))
@pytest.mark.parametrize(
    ("length", "width", "count", "group", "head_dim", "options"), [
        (0, 4, 0, 1, 64, {}), (2, 4, 2, 3, 64, {}), (67, 8, 5, 4, 128, {"window": 3, "softcap": 1.5}),
        (170, 16, 16, 3, 64, {"window": 70, "sinks": True, "q_norm": True, "k_norm": True}), (130, 2, 1, 20, 10, {})
    ]
)
def test_a_draft_behind_padding(target, length, width, count, group, head_dim, options, monkeypatch):
    if target.backend == "portable":
        monkeypatch.setattr("warploom.ops.attention.fused_decode.triton._SPLITS", 2)
    heads, table = target.randn(width, 2 * group + 4, head_dim), target.tensor(torch.randperm(PAGES))
    cos_sin = target.randn(PAGES * PAGE_SIZE, head_dim, dtype=torch.float32).cos()
    norms = {name: target.randn(head_dim) for name in options if name.endswith("norm")}
    scoring = {name: target.randn(2 * group) if name == "sinks" else options[name] for name in options.keys() - norms}
    key = torch.arange(length, device=target.device)
    slots, real = table[key // PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE, slice(width - count, width)
    (earlier, new), caches = slots.split([length - count, count]), target.nan(2, PAGES * PAGE_SIZE, 2, head_dim)
    caches[:, earlier] = target.randn(2, len(earlier), 2, head_dim)
    caches, padded = caches.unflatten(1, (PAGES, PAGE_SIZE)), torch.nn.functional.pad(new, (width - count, 0), value=-1)
    wanted, request = caches.clone(), (table[None], target.tensor([length]))

    actual = target(fused_decode, heads, cos_sin, *caches, *request, **scoring, **norms, slots=padded)
    with warploom.backend("reference"):
        parts = heads[real].split([2 * group, 2, 2], dim=1)
        q = warploom.rope_store_kv(*parts, cos_sin, key[length - count:], *wanted, new, **norms)
        assert_close(actual[real], warploom.paged_attention(q.double(), *wanted.double(), *request, **scoring))
    assert actual.isfinite().all()
    assert_close(caches, wanted)


def check_batch(
    target, lengths, group=4, head_dim=128, window=None, is_normed=False, fp8=False, page_size=64, rotary_dim=None,
    softcap=None, sinks=False, rounds=False, **rotation
):
    """What no request holds is NaN, and must stay so."""
    width = -(-max(lengths) // page_size) or 1
    pages, kv_lens = len(lengths) * width, target.tensor(lengths)
    table = target.tensor(torch.randperm(pages)).view(len(lengths), width)
    heads = target.randn(len(lengths), 2 * group + 4, head_dim)
    cos_sin = target.randn(width * page_size, head_dim, dtype=torch.float32).cos()[:, :rotary_dim]
    norms = {f"{x}_norm": target.randn(head_dim) for x in "qk"} if is_normed else {}
    scoring = {"window": window, "softcap": softcap, "sinks": 2 * target.randn(2 * group) if sinks else None}
    key = torch.arange(width * page_size, device=target.device)
    slots = table[:, key // page_size] * page_size + key % page_size
    earlier = slots[key < kv_lens[:, None] - 1]
    caches, scales = target.nan(2, pages * page_size, 2, head_dim), target.nan(2, pages * page_size, 2).float()
    caches[:, earlier] = target.randn(2, len(earlier), 2, head_dim)
    scales[:, earlier] = 0.5 + target.randn(2, len(earlier), 2).float().abs()
    caches, scales = (x.unflatten(1, (pages, page_size)) for x in (caches.to(FP8) if fp8 else caches, scales))

    def real():
        return caches.double() * (scales[..., None] if fp8 else 1)

    wanted, positions = real(), (kv_lens - 1).clamp(min=0)
    options = {"k_scale": scales[0], "v_scale": scales[1]} if fp8 else {}
    if rounds:
        options["out_scale"] = out_scale = target.nan(len(lengths), 2 * group).float()
    actual = target(fused_decode, heads, cos_sin, *caches, table, kv_lens, **scoring, **rotation, **norms, **options)
    with warploom.backend("reference"):
        new = slots.gather(1, positions[:, None].long())[:, 0].where(kv_lens > 0, -1)
        parts = heads.double().split([2 * group, 2, 2], dim=1)
        wide = {name: norm.double() for name, norm in norms.items()}
        q = warploom.rope_store_kv(*parts, cos_sin, positions, *wanted, new, **rotation, **wide)
        expected = warploom.paged_attention(q.to(target.dtype).double(), *real(), table, kv_lens, **scoring)
    if rounds:  # A scale may be a bound, but must leave most of FP8's range in use.
        expected /= out_scale[..., None]
        peaks = expected[kv_lens > 0].abs().amax(2)
        assert 448 / 16 < peaks.min() <= peaks.max() < 448 * 1.02
    assert_close(actual, expected)
    stored, wanted = caches.flatten(1, 2), (wanted / (scales[..., None] if fp8 else 1)).flatten(1, 2)
    assert_close(stored[:, new[new >= 0]], wanted[:, new[new >= 0]])
    wanted[:, new[new >= 0]] = stored[:, new[new >= 0]].double()
    torch.testing.assert_close(stored.double(), wanted, equal_nan=True)


@targets(torch.bfloat16, torch.float16, backends=("reference", "hopper"))
@pytest.mark.parametrize(
    "options", [
        {}, {"group": 1, "head_dim": 64, "page_size": 16}, {"group": 12, "is_normed": True, "window": 70}, {
            "group": 70, "head_dim": 64, "window": 1
        }, {"group": 2, "head_dim": 256}, {"fp8": True, "is_normed": True}, {"rounds": True}
    ], ids=str
)
def test_a_batch(target, options):
    check_batch(target, [0, 1, 2, 64, 65, 66, 0, 129, 700], **options)


@targets(torch.bfloat16, backends=("hopper",))
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("lengths", [[9000], [9000, 3], [5, 0, 200, 65] * 66], ids=["one", "long", "many"])
def test_splits_within_a_request_and_over_many(target, lengths, fp8):
    check_batch(target, lengths, fp8=fp8, is_normed=fp8, rounds=fp8 and len(lengths) > 1)


FEATURES = {
    "partial": {"head_dim": 256, "rotary_dim": 64, "is_normed": True},
    "no_rope": {"head_dim": 64, "rotary_dim": 0, "sinks": True, "window": 20},
    "everything": {
        "rotary_dim": 96, "interleaved": True, "is_normed": True, "norm_first": False, "softcap": 1.5, "sinks": True
    },
}


@targets(torch.bfloat16, backends=("reference", "portable", "hopper"))
@pytest.mark.parametrize("name", FEATURES)
def test_other_ropes_caps_and_sinks(target, name):
    for lengths in ([0], [1], [40]) if target.backend == "portable" else ([0, 1, 2, 65, 700], [3000]):
        check_batch(target, lengths, **FEATURES[name])
    if target.backend == "hopper":
        check_batch(target, [1, 0, 130], fp8=True, **FEATURES[name])
