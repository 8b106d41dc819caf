"""The GEMMs that hold a layer's norm, activation and residual sum."""

import pytest
import torch
from torch.nn.functional import silu

import warploom
from tests.ops.gemm_cases import ACTIVATIONS
from tests.ops.harness import assert_close, targets
from tests.ops.test_fused_gemv import weights_in
from tests.ops.test_mixed_gemm import force  # noqa: F401
from warploom.ops.gemm import accumulating_gemm, fused_gemm, gated_gemm_fp8
from warploom.ops.gemm.mixed_tiles import WHOLE_TILES, Operands, Runs, mixed_tiles
from warploom.ops.gemm.select import MAX_DEFERRED_ROWS
from warploom.quant.formats import dequantize

both = targets(torch.bfloat16, backends=("reference", "hopper"))


def activated(gate_up):
    gate, up = gate_up.chunk(2, dim=1)
    return silu(gate) * up


def check_norm_between(target, form, rows, width, depth, gated=True):
    """Each stage is judged on what the one before gave it."""
    (first, first_scale), (second, second_scale) = weights_in(target, form, width,
                                                              depth), weights_in(target, form, 400, width)
    x, norm, biases = target.randn(rows, depth), target.randn(width), (target.randn(width), target.randn(400))
    guarded = target.randn(rows + 2, width + 16) * 2**target.randn(rows + 2, 1)
    before, stream = guarded.clone(), guarded[1:-1, :width]
    expected = stream + x.double() @ dequantize(first, first_scale).double().T + biases[0]
    options = {"w_scale": first_scale, "stream": stream, "norm": norm, "scale": 0.25}
    next_x, squares = target(accumulating_gemm, x, first, biases[0], **options)
    assert_close(stream, expected)
    assert torch.equal(next_x, (stream.float() / 4 * norm).to(target.dtype))
    before[1:-1, :width] = stream
    assert torch.equal(guarded, before)

    normed = next_x * ((stream.double() / 4).square().mean(1, keepdim=True) + 0.1).rsqrt()
    expected = normed @ dequantize(second, second_scale).double().T + biases[1]
    actual = target(fused_gemm, next_x, second, biases[1], w_scale=second_scale, squares=squares, eps=0.1, gated=gated)
    assert_close(actual, activated(expected) if gated else expected)


@targets(torch.bfloat16, torch.float16, backends=("reference", "hopper"))
@pytest.mark.parametrize("form", ["plain", "fp8", "blocks", "int8", "int4", "zeros_128", "mxfp4"])
def test_a_norm_between_two_gemms(target, form):
    check_norm_between(target, form, 5, 4352, 1024)
    check_norm_between(target, form, 2, 128, 256, gated=False)


@targets(torch.bfloat16, backends=("hopper",))
@pytest.mark.parametrize(
    "tile", [tile for tile in mixed_tiles(Operands(None, 1, 1056, 16, 16, 0, 0)) if tile.rows <= 200],
    ids=lambda tile: "x".join(map(str, tile))
)
def test_each_tile(target, tile, force):  # noqa: F811
    for rows in {2, tile.rows // 2 + 1, min(tile.rows, MAX_DEFERRED_ROWS), min(2 * tile.rows - 3, MAX_DEFERRED_ROWS)}:
        for runs in (WHOLE_TILES, Runs(-(-rows // tile.rows) * 23)):
            force(tile, runs)
            check_norm_between(target, "plain", rows, 1056, 1056)


@both
@pytest.mark.parametrize(("form", "rows"), [("plain", 3), ("plain", 2100), ("int4_128", 300)])
def test_a_gated_product(target, form, rows):
    (weight, scale), x, bias = weights_in(target, form, 784, 256), target.randn(rows, 256), target.randn(784)
    expected = activated(x.double() @ dequantize(weight, scale).double().T + bias)
    assert_close(target(fused_gemm, x, weight, bias, w_scale=scale, gated=True), expected)


@both
@pytest.mark.parametrize("activation", ["gelu_tanh", "swiglu_oai"])
@pytest.mark.parametrize("rows", [3, 2100])
def test_other_activations(target, rows, activation):
    weight, x = weights_in(target, "plain", 272, 64)[0], 4 * target.randn(rows, 64)
    expected = ACTIVATIONS[activation](*(x.double() @ weight.double().T).chunk(2, 1))
    assert_close(target(fused_gemm, x, weight, gated=True, activation=activation), expected)


@both
@pytest.mark.parametrize(("form", "inner"), [("fp8", 400), ("blocks", 384), ("blocks", 400)])
def test_a_gated_product_in_fp8(target, form, inner):
    (weight, w_scale), bias = weights_in(target, form, 2 * inner, 256), target.randn(2 * inner)
    x, x_scale = warploom.quantize_fp8(target.randn(300, 256), "block")
    expected = activated(dequantize(x, x_scale).double() @ dequantize(weight, w_scale).double().T + bias)
    stored, scale = target(gated_gemm_fp8, x, weight, bias, x_scale=x_scale, w_scale=w_scale)
    assert_close(scale.bfloat16(), torch.stack([block.abs().amax(1) / 448 for block in expected.split(128, 1)], 1))
    assert_close(stored, expected / scale.repeat_interleave(128, 1)[:, :inner])
    few = {"x_scale": x_scale[:40], "w_scale": w_scale, "gated": True}
    assert_close(target(fused_gemm, x[:40], weight, bias, **few), expected[:40])


def test_bad_arguments_are_named():
    x, weight = torch.ones(MAX_DEFERRED_ROWS + 1, 16).bfloat16(), torch.ones(16, 16).bfloat16()
    with pytest.raises(warploom.InputError, match="x: expected at most 128 rows"):
        accumulating_gemm(x, weight, stream=x.clone(), norm=weight[0])
    with pytest.raises(warploom.InputError, match="squares: expected shape"):
        fused_gemm(x[:2], weight, squares=torch.ones(2, 1))
