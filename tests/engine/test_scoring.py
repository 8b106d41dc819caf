"""`prompt_logprobs` against transformers, and `cached_tokens`."""

from queue import SimpleQueue

import pytest
import torch

from tests.engine.helpers import ctrl_c_at, greedy, pages_held, prompt_of
from tests.models.harness import edit_tensors, logits_of
from tests.models.tiny import save_tiny
from warploom import LLM, CheckpointError, InputError
from warploom.layers.embedding import Head


def assert_scores(logits, prompt, scores, best):
    """`logits` are of the whole prompt."""
    expected = logits.cpu().log_softmax(1)[:-1]
    assert scores[0] is None
    for row, token, entries in zip(expected, prompt[1:], scores[1:], strict=True):
        assert next(iter(entries)) == token
        assert list(entries.values()) == pytest.approx(row[list(entries)].tolist(), abs=1e-3)
        assert len(entries) in (best, best + 1)
        assert sorted(entries.values())[::-1][:best] == pytest.approx(row.topk(best).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_scores_hold_with_cached_prefixes_chunks_preemption_and_interrupts(tmp_path, family, paced, monkeypatch):
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    model = save_tiny(tmp_path, family, max_position_embeddings=512)
    llm, text = LLM(tmp_path, paced, cache_tokens=8 * 64, max_batch=4), prompt_of(512)
    llm.generate(text[:200], greedy(1))
    assert [answer.cached_tokens for answer in llm.generate([text[:200], [5]], greedy(1))] == [192, 0]

    # The first soon needs one more page, which the second holds: on the CPU, while it is still within its prompt.
    prompts = [text[:64], text[:440], text[:1], text[:200], text[:2], text]
    params = [greedy(9, prompt_logprobs=0), greedy(3, prompt_logprobs=2), greedy(0, prompt_logprobs=1)]
    params += [greedy(2, prompt_logprobs=5, presence_penalty=1), greedy(0, prompt_logprobs=0), params[2]]
    answers = llm.generate(prompts, params)
    assert llm.core.totals.preemptions
    for prompt, own, answer in zip(prompts, params, answers, strict=True):
        assert_scores(logits_of(model, prompt), prompt, answer.prompt_logprobs, own.prompt_logprobs)
        assert (len(answer.token_ids), answer.finish_reason, answer.cached_tokens) == (own.max_tokens, "length", 0)

    llm.core.submit((answer := llm.prepare(text[:400], params[2])).request, inbox := SimpleQueue())
    llm.core.step()
    with pytest.raises(KeyboardInterrupt), ctrl_c_at(3):
        llm.core.step()
    while not answer.has_news:
        llm.core.wait(inbox)
    assert_scores(logits_of(model, text[:400]), text[:400], answer.whole().prompt_logprobs, 1)
    assert pages_held(llm) == 0


def test_a_stream_s_first_piece_has_them(llm):
    (only,), (first, second) = (llm.stream([5, 6, 7], greedy(count, prompt_logprobs=1)) for count in (0, 2))
    assert (only.token_ids, only.text, only.finish_reason) == ([], "", "length")
    for piece in (only, first):
        assert_scores(llm.logits([5, 6, 7]), [5, 6, 7], piece.prompt_logprobs, 1)
    assert second.prompt_logprobs is llm.generate([5], greedy(1))[0].prompt_logprobs is None


def test_a_long_prompt_s_logits_are_never_all_there(tiny, device, monkeypatch):
    llm, rows, head = LLM(tiny, device, max_context=1000, max_batch=40, draft=None), [], Head.__call__
    monkeypatch.setattr(Head, "__call__", lambda own, x, out: rows.append(len(out)) or head(own, x, out))
    assert len(llm.generate(prompt_of(1000), greedy(0, prompt_logprobs=0))[0].prompt_logprobs) == 1000
    assert max(rows) == 40
    with pytest.raises(InputError, match="the context has room for 999"):
        llm.generate(prompt_of(1000), greedy(1, prompt_logprobs=0))


def test_a_nan_is_an_error(tmp_path, device):
    model = save_tiny(tmp_path)
    edit_tensors(tmp_path, {"model.norm.weight": torch.full_like(model.model.norm.weight, torch.nan)})
    with pytest.raises(CheckpointError, match="NaN"):
        LLM(tmp_path, device).generate([5, 6], greedy(0, prompt_logprobs=0))
