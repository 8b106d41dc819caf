"""`fused_moe` against the plainest formula."""

import pytest
import torch

import warploom
from tests.ops import gemm_cases as cases
from tests.ops.fp8_cases import FP8, to_fp8
from tests.ops.gemm_cases import BLOCKWISE, assert_right, assert_within, exact_fused_moe
from tests.ops.harness import Target, assert_close, in_float64, targets
from warploom.ops.moe import fused_moe_norm
from warploom.ops.moe.norm_router import norm_router
from warploom.quant.formats import dequantize

KERNELS = ("cpu", "portable", "hopper")
everywhere = targets(torch.bfloat16, backends=("reference", *KERNELS))
on_kernels = targets(torch.bfloat16, backends=KERNELS)
on_a_gpu = targets(torch.bfloat16, backends=("portable", "hopper"))

PRECISIONS = {
    "16_bits": {},
    "blockwise": {"fp8": True, **BLOCKWISE},
    "static": {"fp8": True, "x": "one", "w": "expert", "act": "one"},
}
precisions = pytest.mark.parametrize("precision", PRECISIONS.values(), ids=list(PRECISIONS))


def check(target, *args, **options):
    assert_right(target, warploom.fused_moe, cases.fused_moe(target, *args, **options))


@everywhere
@pytest.mark.parametrize("case", [c for c in cases.CASES if "moe" in c.name], ids=str)
def test_the_shared_cases(case, target):
    assert_right(target, case.operator, case.make(target))


@targets(torch.float16, torch.float32, backends=("reference", "portable", "hopper"))
def test_other_floats(target):
    check(target, 4, 2, 2, 48, 16)


@targets(torch.bfloat16, backends=("hopper",))
@precisions
@pytest.mark.parametrize("activation", ["gelu_tanh", "swiglu_oai"])
@pytest.mark.parametrize("tokens", [1, 4, 9, 700])
def test_biases_in_each_hopper_kernel(tokens, activation, precision, target):
    check(target, tokens, 4, 2, 400, 384, **precision, shard=(1, 6), shared="gated", activation=activation, bias=True)


@targets(torch.bfloat16, backends=("cpu",))
def test_biases_of_many_rows(target):
    check(target, 70, 2, 2, 48, 16, activation="gelu_tanh", bias=True)


@pytest.mark.gpu
@on_kernels
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_the_experts_of_gpt_oss(tokens, target):
    """2880 is no multiple of a step along K, and MXFP4's rows of scales are padded."""
    kwargs = cases.fused_moe(target, tokens, 4, 2, 2880, 2880, activation="swiglu_oai", bias=True)
    packed = {name: warploom.quantize_weight(kwargs[name], "mxfp4") for name in ("gate_up", "down")}
    real = {name: torch.stack([*map(dequantize, *each)]) for name, each in packed.items()}
    assert_within(target(warploom.fused_moe, **kwargs | packed), *exact_fused_moe(**kwargs | real))


def test_the_reference_is_a_sum_over_tokens_and_slots():
    target = Target("reference", "cpu", torch.float32)
    kwargs = in_float64(cases.fused_moe(target, 5, 3, 4, 8, 6, shard=(1, 5), shared=True))
    expected = kwargs["shared_output"].clone()
    for token, x in enumerate(kwargs["x"]):
        ids, weights = kwargs["topk_ids"][token], kwargs["topk_weights"][token]
        for id_, weight in zip(ids, weights, strict=True):
            if 1 <= id_ <= 3:
                gate, up = (kwargs["gate_up"][id_ - 1] @ x).chunk(2)
                expected[token] += weight * kwargs["down"][id_ - 1] @ (gate * gate.sigmoid() * up)
    torch.testing.assert_close(warploom.fused_moe(**kwargs), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("act", [None, "one"])
def test_the_comparison_notices_how_an_activation_was_rounded(act):
    target = Target("reference", "cpu", torch.bfloat16)
    kwargs = cases.fused_moe(target, 9, 4, 2, 144, 192, True, **BLOCKWISE, act=act)
    other = target(warploom.fused_moe, **kwargs | {"act_scale": 0.05})
    with pytest.raises(AssertionError):
        assert_within(other, *exact_fused_moe(**kwargs))


@everywhere
@pytest.mark.parametrize(
    ("x", "w", "act"), [("row", "row", None), ("number", "row_block", "number"), ("block", "one", None)]
)
def test_other_forms_of_scale(x, w, act, target):
    check(target, 6, 2, 2, 48, 144, True, x, w, act)


@targets(torch.bfloat16, backends=("reference", "portable", "hopper"))
def test_fp8_without_scales(target):
    kwargs = cases.fused_moe(target, 6, 2, 2, 16, 16, True)
    kwargs["x"] = to_fp8(kwargs["x"].float() / 32)
    assert_right(target, warploom.fused_moe, kwargs)


@everywhere
@pytest.mark.parametrize(
    ("given", "w", "granularity"), [
        (None, "block", "block"), (None, "row_block", "block"), (None, "expert", "token"),
        ("number", "block", "tensor"), ("row", "block", "token"), ("block", "row", "block")
    ]
)
def test_a_float_x_is_quantised_first(given, w, granularity, target):
    kwargs = cases.fused_moe(target, (2, 1), 1, 1, 144, 16, True, given, w) | {"out": None}
    x = target.randn(2, 1, 144)
    actual = target(warploom.fused_moe, **kwargs | {"x": x})
    stored, scale = target(warploom.quantize_fp8, x, granularity, scale=kwargs["x_scale"])
    expected = target(warploom.fused_moe, **kwargs | {"x": stored, "x_scale": scale})
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@targets(torch.float16, torch.float32, backends=("reference", "portable"))
def test_a_float_x_gives_its_own_dtype(target):
    kwargs = cases.fused_moe(target, 2, 2, 2, 48, 16, True, "one", "expert") | {"out": None}
    x = (kwargs["x"].float() * kwargs["x_scale"]).to(target.dtype)
    actual = target(warploom.fused_moe, **kwargs | {"x": x})
    assert actual.dtype == target.dtype
    assert_within(actual, *exact_fused_moe(**kwargs, dtype=target.dtype))


@everywhere
@precisions
def test_slots_that_are_not_local_add_nothing(precision, target):
    kwargs = cases.fused_moe(target, 6, 2, 3, 48, 16, **precision, shard=(0, 4))
    assert_right(target, warploom.fused_moe, kwargs)
    kwargs["topk_ids"][:], kwargs["topk_weights"][:] = -1, torch.nan
    assert (target(warploom.fused_moe, **kwargs) == 0).all()


@everywhere
def test_int64_ids_are_not_cut_to_32_bits(target):
    kwargs = cases.fused_moe(target, 3, 2, 3, 48, 16, index=torch.int64)
    kwargs["topk_ids"][:, 1] += 2**32
    kwargs["topk_ids"][0, 2] = -(2**63)
    assert_right(target, warploom.fused_moe, kwargs)


@on_kernels
@pytest.mark.parametrize("tokens", [1, 4, 5])
def test_a_hot_expert_that_tokens_name_twice(tokens, target):
    check(target, tokens, 3, 6, 48, 16, hot=0.8)


@everywhere
def test_rows_at_odd_addresses(target):
    check(target, 6, 2, 2, 37, 21, pad=1, shared=True)
    check(target, 6, 2, 2, 37, 131, True, **BLOCKWISE, pad=1)


@everywhere
@pytest.mark.parametrize("sizes", [(0, 2, 2, 16, 16), (3, 0, 2, 16, 16), (3, 2, 0, 16, 16), (3, 2, 2, 16, 0)], ids=str)
def test_sizes_of_zero(sizes, target):
    check(target, *sizes, shard=(0, 2), shared=True)


@everywhere
def test_an_activation_of_zeros_has_a_scale(target):
    kwargs = cases.fused_moe(target, 3, 2, 2, 48, 16, True, **BLOCKWISE)
    kwargs["x"] = torch.zeros_like(kwargs["x"], dtype=torch.uint8).view(FP8)
    assert (target(warploom.fused_moe, **kwargs) == 0).all()


@everywhere
def test_a_token_is_not_touched_by_its_neighbour_s_nan(target):
    kwargs = cases.fused_moe(target, 9, 2, 2, 48, 16) | {"out": None}
    clean = target(warploom.fused_moe, **kwargs)
    kwargs["x"][4, 7] = torch.nan
    actual = target(warploom.fused_moe, **kwargs)
    assert actual[4].isnan().all()
    actual[4] = clean[4]
    assert torch.equal(actual, clean)


@everywhere
@pytest.mark.parametrize("name", ["shared_output", "x"])
def test_out_may_be(name, target):
    kwargs = cases.fused_moe(target, 9, 2, 2, 48, 16, shared=True)
    expected = target(warploom.fused_moe, **kwargs)
    assert torch.equal(target(warploom.fused_moe, **kwargs | {"out": kwargs[name]}), expected)


@everywhere
def test_shards_add_up_to_the_whole(target):
    kwargs = cases.fused_moe(target, 4, 6, 3, 48, 16, out=torch.float32)
    kwargs["topk_weights"] = kwargs["topk_weights"].to(target.dtype)
    total = torch.zeros_like(kwargs["out"])
    for first, end in ((0, 1), (1, 4), (4, 6)):
        shard = {name: kwargs[name][first:end] for name in ("gate_up", "down")}
        options = {"first_expert": first, "shared_output": total, "out": total}
        target(warploom.fused_moe, **kwargs | shard | options)
    assert_within(total, *exact_fused_moe(**kwargs, dtype=torch.float32))
    assert_close(total, target(warploom.fused_moe, **kwargs))


@pytest.mark.gpu
@on_a_gpu
@precisions
@pytest.mark.parametrize("hot", [0, 0.4])
def test_from_one_token_to_thousands(hot, precision, target):
    for tokens in (1, 2, 16, 17, 64, 65, 128, 129, 256, 257, 512, 513, 1025, 3000):
        check(target, tokens, 32, 8, 1040, 448, **precision, hot=hot)


@pytest.mark.gpu
@on_a_gpu
@precisions
def test_a_shard_of_many_experts(precision, target):
    for tokens, experts, shard in ((1, 32, (64, 256)), (2500, 32, (64, 256)), (700, 300, (0, 300))):
        check(target, tokens, experts, 8, 512, 192, **precision, shard=shard, shared=True)


@pytest.mark.gpu
@on_a_gpu
@precisions
def test_few_tiles_over_a_long_depth(precision, target):
    for tokens in (1, 40):
        check(target, tokens, 2, 2, 4096, 128, **precision)
        check(target, tokens, 2, 2, 256, 2048, **precision)


@targets(torch.bfloat16, backends=("hopper",))
@precisions
def test_a_few_tokens_that_share_experts(precision, target):
    for tokens, top_k, hot in ((2, 8, 0.5), (3, 40, 0), (4, 8, 0), (4, 1, 1), (5, 8, 0)):
        check(target, tokens, 12, top_k, 512, 192, **precision, shard=(4, 24), hot=hot)


@targets(torch.bfloat16, backends=("reference", "portable", "hopper"))
@pytest.mark.parametrize(("tokens", "shared"), [(1, False), (3, True), (10, False)])
def test_with_the_next_norm(tokens, shared, target):
    kwargs = cases.fused_moe(target, tokens, 3, 2, 48, 16, shared=shared)
    residual, norm = target.randn(tokens, 48), target.randn(48)
    expected = residual.double() + target(warploom.fused_moe, **kwargs | {"out": target.nan(tokens, 48).float()})
    names = ("x", "gate_up", "down", "topk_ids", "topk_weights", "gate_up_scale", "down_scale", "shared_output")
    actual = target(fused_moe_norm, **{name: kwargs[name] for name in names}, residual=residual, norm=norm, eps=0.1)
    assert_close(residual, expected)
    assert_close(actual, torch.rms_norm(residual.double(), (48,), norm.double(), 0.1))


@targets(torch.bfloat16, torch.float32, backends=("reference", "portable"))
@pytest.mark.parametrize(("experts", "width", "adds"), [(5, 40, False), (9, 2880, True)])
def test_the_norm_and_the_router_as_one(experts, width, adds, target):
    x, residual, norm = target.randn(3, width), target.randn(3, width), target.randn(width)
    router = target.randn(experts, width, dtype=torch.float32 if adds else None)
    expected = x + residual if adds else x.clone()
    bias = target.randn(len(router)) if adds else None
    stream, normed, logits = target(norm_router, x, norm, 0.1, router, bias, residual=residual if adds else None)
    assert torch.equal(stream, expected)
    assert_close(normed, torch.rms_norm(stream.double(), (width,), norm.double(), 0.1))
    assert_close(logits, normed.double() @ router.double().T + (bias if adds else 0))
