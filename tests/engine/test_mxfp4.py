"""`LLM(quantize="mxfp4")`."""

import pytest

import warploom
from tests.models.harness import IDS
from tests.models.tiny import save_tiny
from warploom.quant.formats import MXFP4


def test_a_model_decodes_as_its_real_values_do(device, tmp_path):
    """A row of 160 weights has five scales, and three bytes of padding."""
    save_tiny(tmp_path, "mixtral", hidden_size=160, head_dim=16, num_hidden_layers=1)
    llm = warploom.LLM(tmp_path, device, quantize="mxfp4", prefix_cache=False)
    assert llm.core.runner.decoder.blocks[0].mlp.down.format is MXFP4
    (actual,) = llm.generate([IDS[:3]], warploom.SamplingParams(max_tokens=4, temperature=0, logprobs=0))
    with warploom.backend("reference"):
        expected = llm.logits(IDS[:3] + actual.token_ids)[2:].log_softmax(1)
    for token, logprobs, row in zip(actual.token_ids, actual.logprobs, expected, strict=False):
        assert logprobs[token] == pytest.approx(float(row[token]), abs=5e-5)
