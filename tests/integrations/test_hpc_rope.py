"""HPC-Ops' RoPE and cache write, against plain PyTorch in float64."""

import pytest
import torch

import warploom
from tests.ops.fp8_cases import FP8, assert_rounds_to, nan_fp8
from tests.ops.harness import Target, assert_close
from warploom.integrations import hpc

Q_HEADS, DIM, PAGE, PAGES = 8, 128, 16, 7
# A prefill that fills its page, padding with a row and without one, and a request in two pages.
OFFSETS, KV_LENS = [0, 16, 17, 17, 22], [16, 0, 0, 19]
TABLE = [[5, 99], [-1, -1], [3, 99], [6, 2]]
ROWS = [*range(16), *range(17, 22)]
POSITIONS = [*range(16), *range(14, 19)]
PLACES = [5] * 16 + [6, 6, 2, 2, 2], [position % PAGE for position in POSITIONS]


def arguments(t, fp8=False, **options):
    angles = torch.rand(32, DIM // 2) * 7
    key_cache, value_cache = (nan_fp8(t, PAGES, PAGE, 1, DIM) if fp8 else t.nan(PAGES, PAGE, 1, DIM) for _ in range(2))
    if fp8:
        options["k_scale"], options["v_scale"] = t.tensor([[0.02], [0.3]], torch.float32)
    return {
        "key_cache": key_cache,
        "value_cache": value_cache,
        "qkv": t.randn(24, (Q_HEADS + 2) * DIM),  # Two rows lie past the last offset.
        "cos_sin": t.tensor(torch.cat([angles.cos(), angles.sin()], 1), torch.float32),
        "num_seqlen_per_req": t.tensor(KV_LENS),
        "q_index": t.tensor(OFFSETS),
        "kvcache_indices": t.tensor(TABLE),
        "is_prefill": True,
        "q_norm_weight": t.randn(DIM, dtype=torch.float32),
        "k_norm_weight": t.randn(DIM, dtype=torch.float32),
        "qk_norm_policy": 2,
        **options
    }


def expected_qkv(kwargs):
    """For the rows that are not padding."""
    q, k, v = kwargs["qkv"].cpu().double()[ROWS].view(-1, Q_HEADS + 2, DIM).split([8, 1, 1], 1)
    cos, sin = kwargs["cos_sin"].cpu().double()[POSITIONS, None].chunk(2, -1)

    def transform(x, weight):
        def norm(x, policy):
            if kwargs["qk_norm_policy"] != policy:
                return x
            return torch.nn.functional.rms_norm(x, [DIM], weight.cpu().double(), 1e-6)

        a, b = norm(x, 2).chunk(2, -1)
        return norm(torch.cat([a * cos - b * sin, b * cos + a * sin], -1), 1)

    return transform(q, kwargs["q_norm_weight"]), transform(k, kwargs["k_norm_weight"]), v


def expected_cache(rows):
    cache = torch.full((PAGES, PAGE, 1, DIM), torch.nan, dtype=torch.float64)
    cache[2, 3:], cache[PLACES] = 0, rows
    return cache


@pytest.mark.parametrize("page", [-1, PAGES])
def test_the_cpu_checks_the_last_page_of_a_request_that_has_no_rows(page):
    t = Target("", "cpu", torch.bfloat16)
    changes = {"num_seqlen_per_req": [16, 0, 3, 19], "kvcache_indices": [*TABLE[:2], [page, 99], TABLE[3]]}
    with pytest.raises(warploom.InputError, match="kvcache_indices"):
        hpc.rope_norm_store_kv(**arguments(t, **{name: t.tensor(value) for name, value in changes.items()}))


@pytest.mark.parametrize("policy", [0, 1, 2])
def test_bf16(t, no_waiting, policy):
    kwargs = arguments(t, qk_norm_policy=policy, out_q=t.nan(24, Q_HEADS, DIM))
    with no_waiting():
        assert hpc.rope_norm_store_kv(**kwargs) is kwargs["out_q"]
    q, k, v = expected_qkv(kwargs)
    assert_close(kwargs["out_q"][ROWS], q)
    for cache, rows in ((kwargs["key_cache"], k), (kwargs["value_cache"], v)):
        assert torch.equal(cache.isnan().cpu(), expected_cache(rows).isnan())
        assert (cache[2, 3:] == 0).all()
        assert_close(cache[PLACES], rows)


@pytest.mark.parametrize("outputs", ["k", "v", "kv"])
def test_out_k_and_out_v_replace_the_cache_write(t, no_waiting, outputs):
    kwargs = arguments(t, **{f"out_{kind}": t.nan(24, 1, DIM) for kind in outputs})
    with no_waiting():
        actual = hpc.rope_norm_store_kv(**kwargs)
    q, k, v = expected_qkv(kwargs)
    assert_close(actual[ROWS], q)
    for kind, cache, rows in (("k", kwargs["key_cache"], k), ("v", kwargs["value_cache"], v)):
        assert_close(kwargs[f"out_{kind}"][ROWS] if kind in outputs else cache[PLACES], rows)
        assert cache.isnan().all() == (kind in outputs)


@pytest.mark.parametrize(("is_prefill", "upper_max"), [(True, 448), (False, 200)])
def test_fp8_with_computed_query_scales(t, no_waiting, is_prefill, upper_max):
    kwargs = arguments(t, fp8=True, is_prefill=is_prefill)
    with no_waiting():
        stored, scale, flag = hpc.rope_norm_store_kv_fp8(**kwargs, quant_policy=1, max_seqlens=16, upper_max=upper_max)
    q, k, v = expected_qkv(kwargs)
    assert scale.shape == ((4, Q_HEADS, 128) if is_prefill else (24, Q_HEADS))
    scale = torch.cat([scale[0, :, :16].T, scale[3, :, :5].T]) if is_prefill else scale[ROWS]
    assert_close(scale, q.abs().amax(-1) / upper_max)
    assert_rounds_to(stored.cpu()[ROWS], q / scale.cpu()[..., None])
    assert_rounds_to(kwargs["key_cache"], expected_cache(k / kwargs["k_scale"].cpu()))
    assert_rounds_to(kwargs["value_cache"], expected_cache(v / kwargs["v_scale"].cpu()))
    assert flag.tolist() == [[0]] * 4


def test_fp8_with_a_given_query_scale(t, no_waiting):
    kwargs = arguments(t, fp8=True, out_q=nan_fp8(t, 24, Q_HEADS, DIM))
    multiplier = t.tensor([70], torch.float32)
    with no_waiting():
        q, scale, _ = hpc.rope_norm_store_kv_fp8(**kwargs, quant_policy=2, q_scale_inv=multiplier)
    assert (q is kwargs["out_q"], q.dtype, scale) == (True, FP8, None)
    assert_rounds_to(q.cpu()[ROWS], expected_qkv(kwargs)[0] * 70)


@pytest.mark.parametrize(
    ("options", "message"), [
        ({"quant_policy": 0}, "quant_policy: expected 1 or 2"),
        ({"quant_policy": 2}, "q_scale_inv: expected a tensor"),
        ({"quant_policy": 2, "q_scale_inv": torch.ones(2)}, "q_scale_inv: expected one value"),
        ({"qk_norm_policy": 3}, "qk_norm_policy: expected 0, 1 or 2"),
        ({"k_norm_weight": None}, "qk_norm_policy: expected 0 without both norm weights"),
        ({"upper_max": 500}, "upper_max: expected a number above 0, up to 448"),
    ]
)
def test_an_error_comes_before_any_write(t, options, message):
    kwargs = arguments(t, fp8=True, quant_policy=1) | options
    with pytest.raises(warploom.InputError, match=f"^{message}"):
        hpc.rope_norm_store_kv_fp8(**kwargs)
    assert kwargs["key_cache"].float().isnan().all()
