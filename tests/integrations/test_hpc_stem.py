"""HPC-Ops' Stem, against loops over its contract."""

import math

import pytest
import torch

import warploom
from tests.integrations.products import fp8, uniform
from tests.ops.harness import assert_close
from warploom.integrations import hpc

Q_LENS, KV_LENS, PAGE, DIM = [200, 0, 130], [500, 0, 130], 64, 16


def strided_sums(x, block):
    """`[heads, 16, dim]` of one block of `[tokens, heads, dim]`."""
    return torch.stack([x[128 * block + g:128 * (block + 1):16].sum(0) for g in range(16)], 1)


def bias_of(v):
    norms = torch.nn.functional.pad(v.norm(dim=2).T, (0, -len(v) % 128))
    z = (norms.unflatten(1, (-1, 16)).amax(2) + 1e-6).log()
    z = (z - z.mean(1, keepdim=True)) / (z.std(1, keepdim=True) + 1e-6)
    return 0.3 * z.relu().unflatten(1, (-1, 8)).mean(2)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_the_stages_score_each_visible_tile(t, quant_type):
    q, qscale, (kcache, vcache) = (
        fp8(t, 330, 4, DIM),
        uniform(t, 3, 4, 256),
        fp8(t, 2, 24, PAGE, 2, DIM),
    )
    kscale, vscale = uniform(t, 1), uniform(t, 2 - quant_type)
    by_slot = kscale
    if quant_type == 0:
        kscale = uniform(t, 24, 2, 2, 32)
        by_slot = torch.stack([kscale[:, r // 32, :, r % 32] for r in range(PAGE)], 1)
    table, offsets = t.tensor(torch.randperm(24).view(3, 8)), t.tensor([0, 200, 200, 330])
    lengths, cache = (t.tensor(Q_LENS), t.tensor(KV_LENS)), (kcache, vcache, kscale, vscale, table)

    qflat = hpc.stem_oam_prep_varlen_q(q, qscale, lengths[0], offsets)
    kflat, vbias = hpc.stem_oam_prep_paged_kv(*cache, lengths[1], quant_type=quant_type)
    scores = hpc.stem_oam_gemm(qflat, kflat, vbias, *lengths)

    expected = torch.full((3, 4, 2, 4), -torch.inf, dtype=torch.float64, device=t.device)
    for b in (0, 2):
        queries = q.split(Q_LENS)[b].double() * qscale[b, :, :Q_LENS[b]].T[..., None]
        keys = (kcache.double() * by_slot[..., None])[table[b]].flatten(0, 1)[:KV_LENS[b]]
        bias = bias_of((vcache.double() * vscale[:, None])[table[b]].flatten(0, 1)[:KV_LENS[b]])
        assert_close(vbias[b, :, :bias.shape[1]], bias)
        for row in range(2):
            assert_close(qflat[b, :, row], strided_sums(queries, row).flatten(1))
            diagonal = row + math.ceil((KV_LENS[b] - Q_LENS[b]) / 128)
            for column in range(min(diagonal + 1, bias.shape[1])):
                assert_close(kflat[b, :, column], strided_sums(keys, column).flip(1).flatten(1))
                products = (qflat[b, :, row].double() * kflat[b, [0, 0, 1, 1], column]).sum(1)
                expected[b, :, row, column] = products / 64 + bias[[0, 0, 1, 1], column]
    assert_close(scores, expected)

    options = {"initial_blocks": 0, "window_size": 1, "k_block_num_bias_medium": 2}
    options |= {"k_block_num_rate_medium": 0.0, "num_prompt_tokens": t.tensor([8000] * 3)}
    mask = hpc.stem_paged_kv(q, *cache[:2], qscale, *cache[2:], offsets, lengths[1], quant_type=quant_type, **options)
    assert torch.equal(mask, hpc.stem_tpd(scores, *lengths, **options))
    assert 0 < mask.sum() < scores.isfinite().sum()


@pytest.mark.parametrize(("prompt", "full"), [(55, 55), (56, 41), (159, 61), (160, 46)])
def test_a_rows_budget_follows_the_prompt_and_decays(t, prompt, full):
    rows = 20  # The last chunk of the prompt.
    diagonals, columns = torch.arange(prompt - rows, prompt), torch.arange(prompt)
    scores = torch.randn(rows, prompt).bfloat16().where(columns <= diagonals[:, None], -torch.inf)
    lengths = [t.tensor([128 * blocks]) for blocks in (rows, prompt, prompt)]
    mask = hpc.stem_tpd(scores[None, None].to(t.device), *lengths, alpha=0.3)
    assert mask.dtype == torch.uint8
    for kept, row, diagonal in zip(mask[0, 0].cpu(), scores, diagonals.tolist(), strict=True):
        budget = int(full * (1 - 0.7 * max(0, diagonal - full) / max(1, prompt - 1 - full)))
        best = row >= row.topk(min(budget, diagonal + 1)).values[-1]
        best[:4] = best[diagonal - 3:diagonal + 1] = True
        assert torch.equal(kept.bool(), best)


def test_other_block_sizes_are_refused():
    with pytest.raises(warploom.InputError, match="expected 128 and 16, got 64 and 16"):
        hpc.stem_tpd(torch.zeros(1, 1, 1, 1), *torch.ones(3, 1).int(), block_size=64)
