"""HPC-Ops' activation, quantisation and norm calls, against plain PyTorch."""

import pytest
import torch
from torch.nn import functional

from tests.ops.fp8_cases import assert_rounds_to, nan_fp8
from tests.ops.harness import assert_close
from warploom import InputError
from warploom.integrations import hpc

COUNTS, DEFINED = [3, 0, 1], [0, 1, 2, 8]  # Three slabs of four rows, and the rows in use.


def activation(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def masked_input(t):
    gate_up = t.nan(12, 512)
    gate_up[DEFINED] = t.randn(4, 512)
    return gate_up, t.tensor(COUNTS)


@pytest.mark.parametrize("use_bf16_mul", [True, False])
def test_act_mul_and_quant(t, no_waiting, use_bf16_mul):
    gate_up, scale, output = t.randn(8, 512), t.tensor([37.3], torch.float32), nan_fp8(t, 8, 256)
    gate_up[:, :256] = torch.arange(-128, 128) / 32  # None has a silu next to a bfloat16 tie.
    with no_waiting():
        assert hpc.act_mul_and_quant(gate_up, scale, use_bf16_mul, output) is output
    product = activation(gate_up.cpu() if use_bf16_mul else gate_up.cpu().double())
    assert_rounds_to(output, product.double() * scale.cpu())


def test_a_bad_scale_is_called_by_its_own_name(t):
    with pytest.raises(InputError, match=r"^scale: expected one value"):
        hpc.act_mul_and_quant(t.randn(2, 8), t.tensor([1, 2], torch.float32))


def test_masked_act_mul_and_quant(t, no_waiting):
    (gate_up, counts), scale = masked_input(t), t.tensor([37.3], torch.float32)
    with no_waiting():
        actual = hpc.masked_act_mul_and_quant(gate_up, scale, counts)
    assert_rounds_to(actual.cpu()[DEFINED], (activation(gate_up.double()) * scale)[DEFINED])


def test_masked_act_mul_and_blockwise_quant(t, no_waiting):
    gate_up, counts = masked_input(t)
    gate_up[1] *= 2e-3  # Here the 1e-8 in the divisor shows.
    output, scale = nan_fp8(t, 12, 256), t.nan(12, 2, dtype=torch.float32)
    with no_waiting():
        results = hpc.masked_act_mul_and_blockwise_quant(gate_up, counts, output, scale)
    assert results[0] is output
    assert results[1] is scale
    blocks = activation(gate_up.cpu().double())[DEFINED].view(4, 2, 128)
    expected = blocks.abs().amax(-1) / 448
    torch.testing.assert_close(scale.cpu().double()[DEFINED], expected, rtol=4e-6, atol=0)
    assert_rounds_to(output.cpu()[DEFINED].view(4, 2, 128), blocks / (expected[..., None] + 1e-8))


def test_scaled_fp8_quant(t, no_waiting):
    x, scale, output = t.randn(5, 128), t.tensor([0.004], torch.float32), nan_fp8(t, 5, 128)
    with no_waiting():
        results = hpc.scaled_fp8_quant(x, scale, output)
    assert results[0] is output
    assert results[1] is scale
    assert_rounds_to(output, x.double() / scale)


@pytest.mark.parametrize("shape", [(320,), (1, 320)], ids=str)
def test_fused_rmsnorm_with_scale(t, no_waiting, shape):
    a, weight, scale = t.randn(5, 320), t.randn(320), t.tensor([0.01, 2.5], torch.float32)
    with no_waiting():
        plain = hpc.fused_rmsnorm_with_scale(a, weight.view(shape), 1e-2, scale[0])
        wide, first, second = hpc.fused_rmsnorm_with_scale(a, weight.view(shape), 1e-2, scale, is_moe=True)
    norm = functional.rms_norm(a.cpu().double(), [320], weight.cpu().double(), 1e-2)
    assert wide.dtype == torch.float32
    assert_close(wide, norm)
    for stored, divisor in ((plain, scale[0]), (first, scale[0]), (second, scale[1])):
        assert_rounds_to(stored, norm / divisor.item())
