"""The attention of a decoder's step at batch 1, against the two operators that it stands for."""

import pytest
import torch

import warploom
from tests.ops.harness import assert_close, targets
from warploom.ops.attention.fused_decode import fused_decode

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
        monkeypatch.setattr("warploom.ops.attention.fused_decode.triton.MAX_SPLITS", 2)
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
