"""Causal prefill with 32/8 heads and a quarter of the tiles kept, against our dense call.

`random` and `picked` are attention under such a mask, and `picker` is `pick_blocks` alone. Both
masks keep as many tiles in each row. It needs a GPU.
"""

import functools

import torch

import warploom
from benchmarks import attention_inputs, prefill, timer
from benchmarks.attention_inputs import FP8
from benchmarks.prefill import BF16
from benchmarks.report import Report

BUDGET = 0.25


def pick_paged(q, k_cache, v_cache, k, v, v_scale=None, **batch):
    return warploom.pick_blocks(q, k_cache, BUDGET, **batch)


def pick_packed(q, k_cache, v_cache, k, v, page_table, kv_lens, v_scale=None, **batch):
    return warploom.pick_blocks(q, k, BUDGET, **batch)


LAYOUTS = {"paged": (prefill.paged, pick_paged), "packed": (prefill.packed, pick_packed)}


def shuffled(mask):
    """Keeps the diagonal, and random tiles before it up to each row's count in `mask`."""
    draws = torch.rand(mask.shape, device=mask.device).add_(1).tril_()
    draws.diagonal(dim1=2, dim2=3).fill_(3)
    return draws.argsort(descending=True).argsort() < mask.sum(-1, keepdim=True)


def check_picked(mask, batch):
    """Sums in another order may swap tiles whose scores all but tie."""
    with warploom.backend("reference"):
        wrong = (mask != pick_packed(**batch)).sum()
    if wrong > 1e-3 * mask.sum():
        raise SystemExit(f"picker is wrong: {wrong} tiles differ from the reference's")


def race(report, layout, dtype, length):
    attend, pick = LAYOUTS[layout]
    batch = prefill.make([length], dtype, 128)  # Larger than the caches, so one is enough.
    picked = pick(**batch)
    check_picked(picked, batch)
    contenders = {}
    for name, mask in {"dense": None, "random": shuffled(picked), "picked": picked}.items():
        contenders[name] = functools.partial(attend, block_mask=mask)
        out, masked = contenders[name](**batch), batch | {"block_mask": mask}
        attention_inputs.check_rows(name, out, masked, [length], [length])
    kept = picked.sum() / torch.ones_like(picked).tril().sum()
    case = f"{'fp8' if dtype == FP8 else 'bf16'}, {layout}, {length}, {kept:.1%} kept"
    report.add(case, timer.microseconds(contenders | {"picker": pick}, [batch], report.device))


def main():
    report = Report("block_sparse", __doc__)
    for dtype in (BF16, FP8):
        for length in (32768, 30011):
            race(report, "paged", dtype, length)
    race(report, "packed", BF16, 32768)


if __name__ == "__main__":
    main()
