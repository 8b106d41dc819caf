"""The int4 KV cache, against its layout as docs/attention.md gives it, in float64."""

import pytest
import torch

import warploom
from tests.ops import attention_cases, cases
from tests.ops.harness import EXACT, Target, assert_close, assert_same, in_float64, targets, traced
from tests.ops.test_cascade import NESTED, first_own_keys, sharing
from warploom.quant import kv

BF16, GPU = torch.bfloat16, ("portable", "hopper")
CPU = Target("reference", "cpu", BF16)


def rotation(dim):
    signs = [[(-1)**(i & j).bit_count() for j in range(dim)] for i in range(dim)]
    return torch.tensor(signs, dtype=torch.float64) / dim**0.5


def read(stored, scales):
    stored, (scale, offset) = stored.cpu().long(), scales.cpu().double().split(1, -1)
    codes = torch.cat([stored % 16, stored // 16], -1)
    return ((codes - 8) * scale + offset) @ rotation(codes.shape[-1])


def over_int4(kwargs, sizes=(1, 1)):
    """Attention's arguments with int4 caches, in which a head's tokens lie together. Unused slots get NaN scales."""
    for letter, size in zip("kv", sizes, strict=True):
        cache = kwargs[f"{letter}_cache"].float().transpose(1, 2)
        parts = kv.quantize(cache * size * torch.rand_like(cache[..., :1]).add(0.5))
        kwargs[f"{letter}_cache"], kwargs[f"{letter}_scale"] = (part.contiguous().transpose(1, 2) for part in parts)
    return kwargs


def assert_attends(target, kwargs):
    exact = in_float64(kwargs)
    for letter in "kv":
        exact[f"{letter}_cache"] = read(exact[f"{letter}_cache"], exact.pop(f"{letter}_scale"))
    actual, expected = target(warploom.paged_attention, **kwargs), EXACT(warploom.paged_attention, **exact)
    for pair in zip(actual, expected, strict=True) if kwargs["return_lse"] else [(actual, expected)]:
        assert_close(*pair)


def storing(target, head_dim=64, value_dim=None, **options):
    kwargs = cases.rope_store_kv(target, [7, -1, 0, 18, 3], (3, 2), head_dim, value_dim, **options)
    for letter in "kv":
        cache = kwargs[f"{letter}_cache"]
        kwargs[f"{letter}_cache"] = torch.full_like(cache[..., ::2], 0x5A, dtype=torch.uint8)
        kwargs[f"{letter}_scale"] = target.nan(5, 2, 4, 2, dtype=BF16).transpose(1, 2)
    return kwargs | {name: kwargs[name].long() for name in ("slots", "positions")}


STORES = {
    "plain": {},
    "partial": {"head_dim": 128, "value_dim": 64, "rotary_dim": 48, "v_norm": True},
    "interleaved": {"rotary_dim": 32, "interleaved": True},
    "proportional": {"head_dim": 512, "rotary_dim": 128, "proportional": True},
}


@targets(BF16)
@pytest.mark.parametrize("options", STORES.values(), ids=STORES)
def test_stored_heads_read_back_as_documented(target, options):
    kwargs = storing(target, **options)
    kwargs["k"][..., 5] *= 30  # Without the rotation, all other features would get one or two codes.
    kwargs["v"][0, 0], kwargs["v"][2] = 0, kwargs["v"][2] * 1e20**("v_norm" not in options)
    kwargs["v"][3, 1, 9] = torch.nan
    exact = {name: x for name, x in in_float64(kwargs).items() if "scale" not in name}
    exact |= {f"{letter}_cache": EXACT.nan(5, 4, *exact[letter].shape[1:]) for letter in "kv"}
    assert_close(target(warploom.rope_store_kv, **kwargs), EXACT(warploom.rope_store_kv, **exact))
    for letter in "kv":
        stored, scales, wanted = kwargs[f"{letter}_cache"].cpu(), kwargs[f"{letter}_scale"], exact[f"{letter}_cache"]
        actual, is_finite = read(stored, scales), wanted.isfinite().all(-1)
        assert_same(actual.isfinite().any(-1), is_finite)
        assert (stored[wanted.isnan().all(-1).all(-1)] == 0x5A).all()
        error, wanted = (actual - wanted)[is_finite], wanted[is_finite]
        assert (error.norm(dim=1) <= 0.15 * wanted.norm(dim=1) + 1e-15).all()  # Of normal values, about 0.1.
        assert ((error * wanted).sum(1).abs() <= 2**-8 * wanted.square().sum(1)).all()  # Only the scale's rounding.


MIXED = [1, 70, 3, 0], [150, 100, 3, 9]
READS = {
    "decode": (1, [300, 64, 1, 0], {"heads": (5, 1), "sinks": torch.float32}),
    "decode_window": (1, [200, 40], {"window": 70, "head_dim": 64, "return_lse": False}),
    "mixed": (*MIXED, {"heads": (2, 1), "softcap": 5.0, "window": 90, "return_lse": False}),
}
GPU_READS = {  # Each would be one more compilation for the CPU.
    "float16": (2, [130, 2], {"half": True, "heads": (4, 1)}),
    "chunk": (40, [90], {"heads": (2, 1), "head_dim": 256}),
    "drafts": (8, [70], {"heads": (4, 1), "page_size": 64, "return_lse": False}),
    "many_splits": (1, [9000, 1, 257, 4096], {"heads": (32, 8), "page_size": 64, "return_lse": False}),
    "many_requests": (1, [37 * at % 700 for at in range(70)], {"heads": (32, 8), "page_size": 64, "return_lse": False}),
    "short_chunk": (40, [3000], {"heads": (4, 1), "return_lse": False}),
    "wide_decode": (1, [700, 3], {"heads": (8, 1), "head_dim": 256, "page_size": 48, "return_lse": False}),
}


def reading(target, name):
    q_lens, kv_lens, options = (READS | GPU_READS)[name]
    kwargs = attention_cases.paged_with(target, q_lens, kv_lens, **options)
    indices = {name: kwargs[name].long() for name in kwargs.keys() & {"page_table", "kv_lens", "cu_seqlens_q"}}
    return over_int4(kwargs | indices)


@targets(BF16, backends=("reference", "cpu", *GPU))
@pytest.mark.parametrize("name", READS)
def test_attention_is_that_over_what_the_cache_stands_for(target, name):
    assert_attends(target, reading(target, name))


@pytest.mark.gpu
@targets(BF16, backends=GPU)
@pytest.mark.parametrize("name", GPU_READS)
def test_more_forms_on_a_gpu(target, name):
    assert_attends(target, reading(target, name))


@targets(BF16, backends=GPU)
@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_sizes_beyond_float16(target, size):
    kwargs = attention_cases.paged(target, 1, [70], (2, 1), return_lse=False)
    assert_attends(target, over_int4(kwargs | {"q": kwargs["q"] / size}, (size, size)))


@targets(BF16, backends=GPU)
def test_shared_prefixes(target):
    kwargs = over_int4(sharing(target, 1, [NESTED[0], NESTED[7], ({}, 9)], head_dim=64))
    assert_attends(target, kwargs)
    assert first_own_keys(target, kwargs) == [256, 256, 0]


@pytest.mark.gpu
@targets(BF16, backends=GPU)
def test_a_graph_follows_the_lengths(target):
    kwargs = over_int4(attention_cases.paged(target, 1, [900, 70], (4, 1), 128, return_lse=False))
    lengths, out = kwargs["kv_lens"].clone(), torch.empty_like(kwargs["q"])
    kwargs["kv_lens"].fill_(1)
    target(warploom.paged_attention, **kwargs, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target(warploom.paged_attention, **kwargs, out=out)
    kwargs["kv_lens"].copy_(lengths)
    graph.replay()
    assert_same(out, target(warploom.paged_attention, **kwargs))


def test_both_calls_trace():
    def step(store, table, lengths):
        q = warploom.rope_store_kv(**store)
        scales = {name: store[name] for name in ("k_scale", "v_scale")}
        return warploom.paged_attention(q[2:3, :2], store["k_cache"], store["v_cache"], table, lengths, **scales)

    results = []
    for function in (step, traced(step, "cpu", dynamic=False)):
        torch.manual_seed(0)
        results.append(CPU(function, storing(CPU), CPU.tensor([[0]]), CPU.tensor([1])))
    assert_same(*results)


WRONG = {
    "^k_scale: expected the scales and offsets of an int4 cache, got None": lambda _: {"k_scale": None},
    "^v_scale: expected torch.bfloat16, got torch.float32": lambda given: {"v_scale": given["v_scale"].float()},
    "^v_scale: expected shape": lambda given: {"v_scale": given["v_scale"][..., 0]},
    "^k_scale: expected pairs that are aligned to 4 bytes": lambda given:
    {"k_scale": CPU.nan(*given["k_scale"].shape[:3], 3)[..., 1:]},
    r"^k_cache: expected shape \[.*, 32\]": lambda given: {"k_cache": given["k_cache"].repeat(1, 1, 1, 2)},
    "^v_cache: expected torch.uint8": lambda given: {"v_cache": given["v_cache"].bfloat16()},
    "^q: expected bfloat16 or float16 beside an int4 cache": lambda given:
    {name: given[name].float()
     for name in given.keys() & {"q", "k", "v"}},
    "^k_cache: expected a head dim out of .* for int4, got 48": lambda given:
    {name: given[name][..., :48]
     for name in given.keys() & {"q", "k"}}
    | {"k_cache": given["k_cache"][..., :24]},
}


@pytest.mark.parametrize("message", WRONG)
def test_bad_arguments(message):
    calls = {
        warploom.rope_store_kv: storing(CPU, rotary_dim=8), warploom.paged_attention: reading(CPU, "decode_window")
    }
    for operator, kwargs in calls.items():
        with pytest.raises(warploom.InputError, match=message):
            operator(**kwargs | WRONG[message](kwargs))
