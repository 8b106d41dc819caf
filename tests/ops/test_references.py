"""The references themselves, against code that we did not write."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import warploom
from tests.ops import cases
from tests.ops.gemm_cases import ACTIVATIONS
from tests.ops.harness import EXACT


def test_linear():
    x, weight, bias = EXACT.randn(2, 3, 8), EXACT.randn(5, 8), EXACT.randn(5)
    torch.testing.assert_close(warploom.linear(x, weight, bias), functional.linear(x, weight, bias))


def test_rms_norm():
    x, residual, weight = EXACT.randn(3, 8), EXACT.randn(3, 8), EXACT.randn(8)
    total = x + residual
    actual = warploom.rms_norm(x, weight, 0.1, residual=residual)
    torch.testing.assert_close(actual, functional.rms_norm(total, [8], weight, 0.1))
    torch.testing.assert_close(residual, total)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_silu_mul(name):
    gate, up = 6 * EXACT.randn(2, 3, 8)
    torch.testing.assert_close(
        warploom.silu_mul(torch.cat([gate, up], 1), activation=name), ACTIVATIONS[name](gate, up)
    )


def test_partial_interleaved_rope_multiplies_complex_numbers():
    kwargs = cases.rope_store_kv(EXACT, [6, 1], (4, 2), 16, rotary_dim=6, interleaved=True)
    q, turns = kwargs["q"].clone(), torch.complex(*kwargs["cos_sin"][kwargs["positions"], None].chunk(2, 2))
    q[..., :6] = torch.view_as_real(torch.complex(q[..., 0:6:2], q[..., 1:6:2]) * turns).flatten(2)
    torch.testing.assert_close(warploom.rope_store_kv(**kwargs), q)


def test_rope_store_kv():
    kwargs = cases.rope_store_kv(EXACT, [6, 1], (4, 2), 16)
    cos, sin = (half.repeat(1, 2) for half in kwargs["cos_sin"][kwargs["positions"]].chunk(2, 1))
    q, k = apply_rotary_pos_emb(kwargs["q"], kwargs["k"], cos, sin)
    torch.testing.assert_close(warploom.rope_store_kv(**kwargs), q)
    torch.testing.assert_close(kwargs["k_cache"][[1, 0], [2, 1]], k)
    torch.testing.assert_close(kwargs["v_cache"][[1, 0], [2, 1]], kwargs["v"])


@pytest.mark.parametrize("window", [None, 3])
def test_attention(window):
    q, k, v = EXACT.randn(2, 5, 4, 8), EXACT.randn(2, 9, 2, 8), EXACT.randn(2, 9, 2, 6)
    mask = torch.ones(5, 9, dtype=torch.bool).tril(4).triu(5 - (window or 9))
    expected = functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), attn_mask=mask, enable_gqa=True
    ).transpose(1, 2)
    out, lse = warploom.attention(q, k, v, causal=True, window=window, return_lse=True)
    torch.testing.assert_close(out, expected)
    scores = (k[1, mask[4], 1] @ q[1, 4, 3]) / 8**0.5
    torch.testing.assert_close(lse[1, 4, 3], scores.exp().sum().log().float())

    table = torch.randperm(6).view(2, 3)
    k_cache, v_cache = (x.view(6, 3, 2, -1)[table.flatten().argsort()] for x in (k, v))
    lengths = torch.tensor([9, 9])
    out = warploom.paged_attention(q.flatten(0, 1), k_cache, v_cache, table, lengths, window=window)
    torch.testing.assert_close(out, expected.flatten(0, 1))


@pytest.mark.parametrize("option", ["softcap", "sinks"])
def test_attention_options(option):
    q, k, v = EXACT.randn(2, 5, 4, 8), EXACT.randn(2, 9, 2, 8), EXACT.randn(2, 9, 2, 6)
    mask = torch.full((1, 1, 5, 9), -torch.inf).triu(5)
    layer = SimpleNamespace(num_key_value_groups=2, training=False, sinks=torch.randn(4))
    options = {"softcap": 1.5} if option == "softcap" else {"sinks": layer.sinks}
    model = modeling_gemma2 if option == "softcap" else modeling_gpt_oss
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected, _ = model.eager_attention_forward(layer, *heads_first, mask, scaling=0.7, **options)
    actual = warploom.attention(q, k, v, causal=True, scale=0.7, **options)
    torch.testing.assert_close(actual.float(), expected.float())  # Gemma's softmax is in float32.


def test_sample():
    logits, history = torch.randn(200, 50) * 2, torch.randint(50, (200, 9))
    seen = torch.zeros(200, 50, dtype=torch.bool).scatter(1, history, True)
    noise = -torch.empty(200, 50).exponential_().log()
    steps = [
        RepetitionPenaltyLogitsProcessor(1.7),
        TemperatureLogitsWarper(1.5),
        TopKLogitsWarper(12),
        TopPLogitsWarper(0.7),
    ]
    expected = (LogitsProcessorList(steps)(history, logits.clone()) + noise).argmax(1)
    settings = {"repetition_penalty": 1.7, "temperature": 1.5, "top_k": 12, "top_p": 0.7}
    assert torch.equal(EXACT(warploom.sample, logits, seen=seen, noise=noise, **settings), expected)
