"""HPC-Ops' attention calls, against plain PyTorch in float64."""

import pytest
import torch

import warploom
from tests.ops.attention_cases import offsets
from tests.ops.fp8_cases import FP8
from tests.ops.harness import assert_close
from warploom.integrations import hpc

Q_HEADS, KV_HEADS, DIM, PAGE, PAGES = 8, 2, 128, 64, 9
TABLE = [[4, 7, 1], [0, -5, 99], [8, 2, 99]]
Q_LENS, KV_LENS = [130, 3, 20], [150, 5, 128]


def attend(q, k, v):
    k, v = (x.repeat_interleave(Q_HEADS // KV_HEADS, 1) for x in (k, v))
    hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
    scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(hidden, -torch.inf) / DIM**0.5
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def attend_paged(q, q_lens, kcache, vcache):
    results = []
    for rows, pages, length in zip(q.split(q_lens), TABLE, KV_LENS, strict=True):
        places = [pages[j // PAGE] for j in range(length)], [j % PAGE for j in range(length)]
        results.append(attend(rows, kcache[places], vcache[places]))
    return torch.cat(results)


def exact(x):
    return x.cpu().double()


def scales(t, *shape):
    return t.tensor(0.25 + torch.rand(shape), torch.float32)


def fp8_cache(t, quant_type, as_bytes):
    """The caches and their scales in HPC-Ops' layout, and the real values of k and v.

    Each page has two extra rows, where the scales of quant type 0 lie if they come as bytes.
    """
    pool = t.randn(PAGES, 2, PAGE + 2, KV_HEADS, DIM).to(FP8)
    kcache, vcache = pool[:, :, :PAGE].unbind(1)
    if quant_type == 1:
        kscale, vscale = scales(t, 1), scales(t, 1)
        by_slot = kscale
    else:
        kscale, vscale = scales(t, PAGES, 2, KV_HEADS, 32), scales(t, KV_HEADS)
        by_slot = torch.stack([kscale[:, r // 32, :, r % 32] for r in range(PAGE)], 1)
        if as_bytes:
            pool[:, 0, PAGE:].view(torch.float32).copy_(kscale)
            kscale = pool[:, 0, PAGE:]
    real = exact(kcache) * exact(by_slot)[..., None], exact(vcache) * exact(vscale)[:, None]
    return kcache, vcache, kscale, vscale, real


def assert_close_with_fp8_weights(actual, q, q_lens, k, v):
    """HPC-Ops rounds each softmax weight to FP8, which moves it by up to 2 ** -4 of itself."""
    expected = attend_paged(q, q_lens, k, v)
    error = exact(actual) - expected
    assert actual.dtype == torch.bfloat16
    assert (error.abs() <= (2**-4 + 2**-8) * attend_paged(q, q_lens, k, v.abs())).all()
    assert error.norm() <= 2**-5 * expected.norm()


def test_prefill_bf16(t, no_waiting):
    qkv = t.randn(sum(Q_LENS), Q_HEADS + 2 * KV_HEADS, DIM).split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
    lengths, output = (t.tensor(Q_LENS), offsets(t, Q_LENS)), t.nan(*qkv[0].shape)
    with no_waiting():
        assert hpc.attention_prefill_bf16(*qkv, *lengths, 130, output) is output
    requests = zip(*(exact(x).split(Q_LENS) for x in qkv), strict=True)
    assert_close(output, torch.cat([attend(*request) for request in requests]))


def test_paged_prefill_bf16_with_heads_before_slots(t, no_waiting):
    q = t.randn(sum(Q_LENS), Q_HEADS, DIM)
    kcache, vcache = t.randn(2, PAGES, KV_HEADS, PAGE, DIM).transpose(2, 3)
    indices = offsets(t, Q_LENS), t.tensor(TABLE), t.tensor(KV_LENS)
    with no_waiting():
        actual = hpc.attention_with_kvcache_prefill_bf16(q, kcache, vcache, *indices, 130)
    assert_close(actual, attend_paged(exact(q), Q_LENS, exact(kcache), exact(vcache)))


@pytest.mark.parametrize(("quant_type", "as_bytes"), [(1, False), (0, False), (0, True)])
def test_paged_prefill_fp8(t, no_waiting, quant_type, as_bytes):
    q, by_token = t.randn(sum(Q_LENS), Q_HEADS, DIM).to(FP8), scales(t, sum(Q_LENS), Q_HEADS)
    qscale = t.nan(3, Q_HEADS, 256, dtype=torch.float32)
    for padded, rows in zip(qscale, by_token.split(Q_LENS), strict=True):
        padded[:, :len(rows)] = rows.T
    kcache, vcache, kscale, vscale, real = fp8_cache(t, quant_type, as_bytes)
    indices, output = (offsets(t, Q_LENS), t.tensor(TABLE), t.tensor(KV_LENS)), t.nan(*q.shape)
    with no_waiting():
        hpc.attention_with_kvcache_prefill_fp8(
            q, kcache, vcache, qscale, kscale, vscale, *indices, 130, quant_type, output
        )
    assert_close_with_fp8_weights(output, exact(q) * exact(by_token)[..., None], Q_LENS, *real)


def test_blocksparse_prefill_hides_the_tiles_of_zero(t, no_waiting):
    q, qscale = t.randn(sum(Q_LENS), Q_HEADS, DIM).to(FP8), torch.ones(3, Q_HEADS, 256).to(t.device)
    kcache, vcache, kscale, vscale, real = fp8_cache(t, 1, as_bytes=False)
    indices = offsets(t, Q_LENS), t.tensor(TABLE), t.tensor(KV_LENS)
    mask = t.tensor(torch.full((3, Q_HEADS, 2, 2), 2), torch.uint8)
    mask[0, :, 1, 0] = 0
    with no_waiting():
        actual = hpc.attention_with_kvcache_blocksparse_prefill_fp8(
            q, kcache, vcache, qscale, kscale, vscale, *indices, 130, 1, mask
        )
    expected = attend_paged(exact(q), Q_LENS, *real)
    expected[128:130] = attend(exact(q)[128:130], *(x[TABLE[0][2], :22] for x in real))
    assert ((exact(actual) - expected).norm(dim=(1, 2)) <= 2**-4 * expected.norm(dim=(1, 2))).all()


@pytest.mark.parametrize(("mtp", "included"), [(0, False), (2, False), (2, True)])
def test_decode_bf16_with_a_task_map(t, no_waiting, mtp, included):
    q = t.randn(3 * (mtp + 1), Q_HEADS, DIM)
    kcache, vcache = t.randn(2, PAGES, PAGE, KV_HEADS, DIM)
    table, lengths = t.tensor(TABLE), t.tensor(KV_LENS) - (0 if included else mtp + 1)
    output = t.nan(*q.shape)
    with no_waiting():
        task_map = hpc.get_attention_decode_task_workspace(3, 150, KV_HEADS)
        hpc.assign_attention_decode_task(lengths, task_map, KV_HEADS, mtp + 1, included)
        hpc.attention_decode_bf16(q, kcache, vcache, table, lengths, mtp, included, True, task_map, None, output)
    assert_close(output, attend_paged(exact(q), mtp + 1, exact(kcache), exact(vcache)))


@pytest.mark.parametrize(("quant_type", "mtp"), list(zip(hpc.QuantType, [1, 0], strict=False)))
def test_decode_fp8(t, no_waiting, quant_type, mtp):
    q, qscale = t.randn(3 * (mtp + 1), Q_HEADS, DIM).to(FP8), scales(t, 3 * (mtp + 1), Q_HEADS)
    kcache, vcache, kscale, vscale, real = fp8_cache(t, quant_type, as_bytes=True)
    table, lengths = t.tensor(TABLE), t.tensor(KV_LENS) - (mtp + 1)
    with no_waiting():
        actual = hpc.attention_decode_fp8(
            q, kcache, vcache, table, lengths, qscale, kscale, vscale, mtp, False, quant_type
        )
    assert_close_with_fp8_weights(actual, exact(q) * exact(qscale)[..., None], mtp + 1, *real)


@pytest.mark.parametrize(
    ("options", "message"), [
        ({"mtp": 1}, "q: expected 6 tokens"),
        ({"quant_type": 2}, "quant_type: expected 0 or 1, got 2"),
        ({"quant_type": 0}, r"kscale: expected shape \[9, 2, 2, 32\], got \[1\]"),
    ]
)
def test_decode_errors(t, options, message):
    q, qscale = t.randn(3, Q_HEADS, DIM).to(FP8), scales(t, 3, Q_HEADS)
    kcache, vcache, kscale, vscale, _ = fp8_cache(t, 1, as_bytes=False)
    indices = t.tensor(TABLE), t.tensor(KV_LENS)
    with pytest.raises(warploom.InputError, match=f"^{message}"):
        hpc.attention_decode_fp8(q, kcache, vcache, *indices, qscale, kscale, vscale, **options)
