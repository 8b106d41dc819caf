"""SmolLM2's real weights against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import warploom
from tests.models.harness import greedy, logits_of

pytestmark = pytest.mark.hub

TEXT = "Albert Einstein was a German-born theoretical physicist who is best known for"


@pytest.fixture(scope="module")
def ids(smollm2):
    return AutoTokenizer.from_pretrained(smollm2).encode(TEXT)


@pytest.fixture(scope="module")
def model(smollm2):
    return AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)


def test_float32_logits_and_greedy_decoding(smollm2, model, ids, device):
    llm = warploom.LLM(smollm2, device, "float32")
    whole = ids + greedy(llm, ids, 12)
    expected = logits_of(model, whole)  # Up to about 30.
    torch.testing.assert_close(llm.logits(whole).cpu(), expected, atol=5e-4, rtol=0)
    assert whole[len(ids):] == expected[len(ids) - 1:-1].argmax(1).tolist()


def test_bfloat16_loses_no_more_than_in_transformers(smollm2, model, device, pytestconfig):
    # Rounding errors scatter widely from token to token, so the text is long. Most of a row's error
    # is one shift of all its logits, which changes no probability, so rows are centred.
    licence = " ".join((pytestconfig.rootpath / "LICENSE").read_text().split())
    ids = AutoTokenizer.from_pretrained(smollm2).encode(licence)[:400]
    llm, exact = warploom.LLM(smollm2, device), logits_of(model, ids)
    theirs = logits_of(AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.bfloat16), ids)
    assert llm.dtype == torch.bfloat16
    assert (llm.logits(ids).cpu() - exact).var(1).sum() <= (theirs - exact).var(1).sum()
