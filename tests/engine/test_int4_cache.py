"""`kv_dtype="int4"` with the engine's other features."""

import pytest
import torch

from tests.engine.helpers import greedy, prompt_of
from tests.engine.test_batching import poison
from tests.models.harness import IDS, logits_of
from tests.models.test_gemma4 import FORMS
from tests.models.tiny import save_tiny
from tests.parallel.test_shards import logits_of_ranks_and_of_one
from warploom import LLM, InputError
from warploom.engine.cache_layout import PAGE_SIZE
from warploom.engine.limits import STEP_POLICIES

FAMILIES = {
    "gemma4_text": FORMS["e2b"] | {"global_head_dim": 128},  # Windows, two widths, and layers that share a cache.
    "qwen3_5_text": {},
}
ON_A_GPU = [pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in FAMILIES]


@pytest.mark.parametrize(("family", "device"), [("gemma4_text", "cpu"), *ON_A_GPU])
def test_turns_in_chunks_that_share_a_start_and_are_preempted(family, device, tmp_path, monkeypatch):
    model = save_tiny(tmp_path, family, head_dim=64, **FAMILIES[family])
    monkeypatch.setitem(STEP_POLICIES, device, STEP_POLICIES[device]._replace(step_tokens=64))
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    llm = LLM(tmp_path, device, "bfloat16", kv_dtype="int4", max_context=128, cache_tokens=192, max_batch=4)
    poison(llm)
    prompts, errors = [IDS[:70], IDS[:66] + prompt_of(3), prompt_of(60, 2), prompt_of(61, 3), prompt_of(62, 4)], []
    for _ in range(2):
        for prompt, answer in zip(prompts, llm.generate(prompts, greedy(6, logprobs=2)), strict=True):
            rows = logits_of(model, prompt + answer.token_ids)[len(prompt) - 1:-1].log_softmax(1)
            pairs = zip(answer.logprobs, rows, strict=True)
            errors += [abs(value - row[token]) / row.std() for report, row in pairs for token, value in report.items()]
    assert torch.stack(errors).mean() < 0.15  # Of a wrong cache, about 1.
    assert llm.core.totals.preemptions
    assert llm.core.totals.reused_tokens


def test_a_token_takes_half_a_byte_a_feature_and_four_a_head(tmp_path):
    save_tiny(tmp_path, head_dim=64)
    runner = LLM(tmp_path, "cpu", "bfloat16", kv_dtype="int4", max_batch=1).core.runner
    held = sum(tensor[0].nbytes for cache in runner.caches for tensor in cache)
    assert held == runner.limits.layout.page_bytes(runner.limits.kv_dtype) == PAGE_SIZE * 2 * 2 * 2 * (32 + 4)


def test_two_ranks_give_the_logits_of_one(tmp_path):
    save_tiny(tmp_path, head_dim=64)
    shared, alone = logits_of_ranks_and_of_one(tmp_path, 2, dtype=torch.bfloat16, kv_dtype="int4")
    assert (shared - alone).std(1).median() < 0.05 * alone.std()


@pytest.mark.parametrize(
    ("family", "dtype", "message"), [
        ("llama", "float32", "^dtype: expected bfloat16 or float16 beside an int4 cache"),
        ("llama", "bfloat16", "^kv_dtype: .* for heads of 16, got 'int4', which needs a head dim out of"),
        ("deepseek_v3", "bfloat16", "^kv_dtype: .* latent attention, got 'int4'"),
    ]
)
def test_what_cannot_work_is_refused(family, dtype, message, tmp_path):
    save_tiny(tmp_path, family)
    with pytest.raises(InputError, match=message):
        LLM(tmp_path, "cpu", dtype, kv_dtype="int4")
