"""A weight format is one entry in `quant`, and a family is one class."""

import pytest
import torch

import warploom
from tests.models.harness import IDS, assert_same_logits
from tests.models.tiny import save_tiny
from tests.ops.harness import assert_close, targets
from warploom.layers.attention import Attention
from warploom.models.decoder import families
from warploom.models.llama import Llama
from warploom.quant.formats import FORMATS, Format, dequantize


def quantize_pairs(rows, stored, scale):
    """Signed nibbles of neighbouring weights, with a float16 scale for each 16."""
    groups = rows.unflatten(1, (-1, 16))
    scale.copy_(groups.abs().amax(2) / 7)
    nibbles = (groups / scale[..., None]).round().clamp(-8, 7).flatten(1) + 8
    stored.copy_(nibbles[:, ::2] + 16 * nibbles[:, 1::2])


def dequantize_pairs(stored, scale):
    return (torch.stack([stored & 15, stored >> 4], 2).flatten(1).float() - 8) * scale.repeat_interleave(16, 1)


@pytest.fixture
def pairs(monkeypatch):
    """It shares its stored dtype with int4."""
    format = Format("pairs", torch.uint8, 4, quantize_pairs, dequantize_pairs, group_size=16, scale_dtype=torch.float16)
    monkeypatch.setattr("warploom.quant.formats.FORMATS", [*FORMATS, format])
    return format


@targets(torch.float32)
def test_a_new_format_runs_on_every_backend(pairs, target):
    x, weight = target.randn(7, 48), target.randn(20, 48)
    quantized = warploom.quantize_weight(weight, "pairs")
    real = dequantize(*quantized)
    assert (real - weight).abs().max() <= weight.abs().max() / 13
    assert_close(target(warploom.linear, x, quantized), x.double() @ real.double().T)


def test_a_new_format_runs_in_a_model(pairs, device, tmp_path):
    save_tiny(tmp_path, "granitemoeshared")
    llm = warploom.LLM(tmp_path, device, quantize="pairs", prefix_cache=False)
    assert llm.core.runner.decoder.blocks[0].mlp.down.format is pairs
    (answer,) = llm.generate([IDS[:9]], warploom.SamplingParams(max_tokens=4, temperature=0, logprobs=0))
    with warploom.backend("reference"):
        expected = llm.logits(IDS[:9] + answer.token_ids)[8:].log_softmax(1)
    for token, logprobs, row in zip(answer.token_ids, answer.logprobs, expected, strict=False):
        assert logprobs[token] == pytest.approx(float(row[token]), abs=5e-5)


def test_a_new_family_needs_only_its_class(tmp_path):
    class SeedOss(Llama, model_type="seed_oss"):
        def attention(self, at, config, layer):
            return Attention(
                at, config.width, config.heads, qkv_bias=config.hf.attention_bias, o_bias=config.hf.attention_out_bias
            )

    try:
        assert_same_logits(tmp_path, save_tiny(tmp_path, "seed_oss", head_dim=16))
    finally:
        del families()["seed_oss"]
