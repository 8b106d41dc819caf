"""Granite-MoE's real weights against transformers. It takes 2.7 GB of disk and 12 GB of memory."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import warploom
from tests.models.harness import greedy, logits_of

GRANITE = os.environ.get("WARPLOOM_TEST_GRANITE")

_HOW = "set WARPLOOM_TEST_GRANITE to ibm-granite/granite-3.1-1b-a400m-instruct, or to its folder"
pytestmark = [pytest.mark.granite, pytest.mark.skipif(not GRANITE, reason=_HOW)]

TEXT = "Albert Einstein was a German-born theoretical physicist who is best known for"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GRANITE)


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)


def test_float32_logits_and_greedy_decoding(model, tokenizer, device):
    llm, ids = warploom.LLM(GRANITE, device, "float32", max_context=512), tokenizer.encode(TEXT)
    whole = ids + greedy(llm, ids, 12)
    expected = logits_of(model, whole)  # Up to about 30.
    torch.testing.assert_close(llm.logits(whole).cpu(), expected, atol=5e-4, rtol=0)
    assert whole[len(ids):] == expected[len(ids) - 1:-1].argmax(1).tolist()


def test_bfloat16_loses_no_more_than_in_transformers(model, tokenizer, device, pytestconfig):
    # Of the median token: rounding gives a few others another expert, here as there.
    ids = tokenizer.encode(" ".join((pytestconfig.rootpath / "LICENSE").read_text().split()))[:400]
    llm, exact = warploom.LLM(GRANITE, device, max_context=512), logits_of(model, ids)
    theirs = logits_of(AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16), ids)
    assert llm.dtype == torch.bfloat16
    assert (llm.logits(ids).cpu() - exact).var(1).median() <= (theirs - exact).var(1).median()


def test_it_answers_and_stops(device):
    llm = warploom.LLM(GRANITE, device, max_context=512)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = llm.chat(messages, warploom.SamplingParams(max_tokens=100, temperature=0))
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"
