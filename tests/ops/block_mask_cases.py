"""Attention with seeded random block masks. Each maker returns a call's keyword arguments."""

import inspect

import torch

import warploom
from tests.ops.attention_cases import CAUSAL, dense_with, packed_with, paged_with
from tests.ops.harness import cases_of
from warploom.ops.attention.call import MASK_BLOCK


def blocks(length):
    return -(-length // MASK_BLOCK)


def lengths_of(kwargs):
    """Each request's count of queries, and of keys."""
    q = kwargs["q"]
    if q.ndim == 4:
        return [q.shape[1]] * len(q), [kwargs["k"].shape[1]] * len(q)
    if "kv_lens" in kwargs:
        kv_lens = kwargs["kv_lens"].tolist()
    else:
        kv_lens = kwargs.get("cu_seqlens_k", kwargs["cu_seqlens_q"]).diff().tolist()
    if "cu_seqlens_q" in kwargs:
        return kwargs["cu_seqlens_q"].diff().tolist(), kv_lens
    return [len(q) // len(kv_lens)] * len(kv_lens), kv_lens


def picking(kwargs):
    """Those of an attention call's arguments that `pick_blocks` takes."""
    names = inspect.signature(warploom.pick_blocks).parameters
    kwargs = {name.removesuffix("_cache"): value for name, value in kwargs.items()}
    return {name: value for name, value in kwargs.items() if name in names}


def with_mask(make):
    """A maker with a random mask, whose axes are reversed in memory and none of them dense.

    It keeps a `share` of the tiles, has `spare` blocks more than it needs on both axes, and is
    expanded along the axes in `shared`.
    """
    def make_with_mask(t, *args, share=0.5, spare=0, shared=(), **options):
        kwargs = make(t, *args, **options)
        q_lens, kv_lens = lengths_of(kwargs)
        rows, columns = (blocks(max(lengths)) + spare for lengths in (q_lens, kv_lens))
        shape = (len(q_lens), kwargs["q"].shape[-2], rows, columns)
        stored = [1 if axis in shared else size for axis, size in enumerate(shape)]
        mask = t.tensor(torch.rand(*reversed(stored), 2) < share, torch.bool)
        return kwargs | {"block_mask": mask[..., 1].permute(3, 2, 1, 0).expand(shape)}

    return make_with_mask


dense_masked, packed_masked, paged_masked = map(with_mask, (dense_with, packed_with, paged_with))

# Each form is a Hopper kernel to compile, so the cases share few. Lengths, heads, `causal` and
# `window` compile nothing there.
PAGED = {"page_size": 64}
FP8 = PAGED | {"q": "token", "k": "one", "v": "head", "return_lse": False}
FP16_64 = {"head_dim": 64, "half": True}
SINKS_256 = {"head_dim": 256, "sinks": torch.float32}
ONE_GROUP, ONE_HEAD = {"heads": (2, 1)}, {"heads": (1, 1)}
LARGER = {"spare": 2, "max_seqlen_q": 130}

CASES = [
    *cases_of(
        warploom.attention, dense_masked, mask_dim_256=(1, 135, 270, CAUSAL | SINKS_256 | ONE_HEAD),
        mask_shared=(2, 3, 390, CAUSAL | SINKS_256 | ONE_HEAD | {"shared": (0, 1, 2)})
    ),
    *cases_of(
        warploom.attention, packed_masked, mask_ragged=([1, 0, 257, 17], CAUSAL | FP16_64 | ONE_GROUP),
        mask_not_causal=([5, 130, 3], [300, 129, 0], FP16_64 | ONE_GROUP | LARGER)
    ),
    *cases_of(
        warploom.paged_attention, paged_masked, mask_chunk=([140, 1], [330, 200], PAGED | ONE_GROUP),
        mask_window=([140], [460], PAGED | ONE_GROUP | {"window": 150}), mask_decode_split=([1, 2], [700, 3], PAGED),
        mask_decode_window=([2], [700], PAGED | {"window": 300}), mask_fp8=([130, 1], [290, 129], FP8 | ONE_GROUP)
    ),
]

BY_NAME = {case.name: case for case in CASES}
