"""Speculative decoding changes no answer, and drafts only where that pays."""

import dataclasses
import functools
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.engine.helpers import (
    EOS,
    byte_tokenizer,
    ctrl_c_at,
    greedy,
    ids_of,
    pages_held,
    prompt_of,
    sentencepiece_tokenizer,
    spell,
)
from tests.engine.test_batching import assert_likely, poison
from tests.models.harness import edit_config, edit_tensors
from tests.models.tiny import save_tiny
from warploom import LLM, CheckpointError, InputError, SamplingParams
from warploom.engine import grammar
from warploom.engine.cache_layout import PAGE_SIZE
from warploom.engine.limits import STEP_POLICIES
from warploom.engine.model_runner import ModelRunner, SamplerOutput
from warploom.engine.speculation.acceptance import LookupAcceptance, ModelAcceptance
from warploom.engine.speculation.choice import Choice, DraftChooser
from warploom.ops.drafts.call import MAX_WIDTH

CONTEXT = 4 * PAGE_SIZE
FAMILIES = {"llama": {}, "gemma3_text": {"sliding_window": 40}, "deepseek_v3": {}, "qwen3_next": {}, "qwen3_5_text": {}}
ITEM = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
GRAMMARS = [{"json_schema": {"type": "array", "items": ITEM, "minItems": 3}}, {"regex": "(ab{1,3}c){2,9}"}]
FEW = dict.fromkeys(spell("abc"), 9)  # With this bias, a text soon repeats parts of itself.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folders of a model, and of a draft model that mostly agrees with it."""
    @functools.cache
    def save(family, **settings):
        model, draft = tmp_path_factory.mktemp(family), tmp_path_factory.mktemp("draft")
        sizes = {"vocab_size": 260, "max_position_embeddings": CONTEXT, "eos_token_id": EOS}
        save_tiny(model, family, **sizes, **FAMILIES[family], **settings)
        byte_tokenizer().save_pretrained(model)
        shutil.copytree(model, draft, dirs_exist_ok=True)
        norm = load_file(model / "model.safetensors")["model.norm.weight"]
        edit_tensors(draft, {"model.norm.weight": norm + 0.1 * torch.arange(len(norm)).cos()})
        edit_config(draft, max_position_embeddings=CONTEXT - 20)
        return model, draft

    return save


def draft_at_random(monkeypatch):
    """Answers must hold for drafts of any length, whether or not those pay."""
    rng = random.Random(0)

    def choose(chooser, chances, lengths, rows, lag):
        choices = [Choice(None, [])]
        if len(chances) == len(rows.slots):
            widths = [shape.width for shape in chooser._shapes(len(chances))]
            choices += [Choice(None, [min(len(own), width - 1) for own in chances]) for width in widths * 2]
        if len(rows.slots) <= chooser._packed_rows:
            choices += [choice for _, choice in chooser._packed(chances, lengths, rows, 1, 0.01)] * 3
        return rng.choice(choices)

    monkeypatch.setattr(DraftChooser, "choose", choose)
    for kind in (LookupAcceptance, ModelAcceptance):
        monkeypatch.setattr(kind, "chances", lambda *_: [1.0] * rng.choice([0, 1, 2, 3, 3, 6, MAX_WIDTH]))


def launched(llm, monkeypatch):
    """A list that gains each step from now on."""
    steps, launch = [], llm.core.runner.launch
    monkeypatch.setattr(llm.core.runner, "launch", lambda step: (steps.append(step), launch(step))[1])
    return steps


def random_params(rng):
    settings = {
        "max_tokens": rng.choice([1, 2, 5, 30, 30, 70]), "temperature": rng.choice([0, 0, 0.3, 1]),
        "top_k": rng.choice([0, 2]), "top_p": rng.choice([1, 0.8]), "seed": rng.randrange(2**40),
        "repetition_penalty": rng.choice([1, 1, 1.3]), "logprobs": rng.choice([None, 0, 2])
    }
    extras = [
        {"logit_bias": FEW, "frequency_penalty": 0.2}, {"logit_bias": FEW, "presence_penalty": 1.5, "min_p": 0.1},
        {"logit_bias": FEW, "stop": "cab"}, {"prompt_logprobs": 0}, *GRAMMARS,
        {"logit_bias": FEW, "stop_token_ids": spell("a"), "min_tokens": min(20, settings["max_tokens"])}
    ]
    return SamplingParams(**settings, **rng.choice(extras + [{}] * 5))


def random_requests(rng, plain, count):
    """With their answers. Many go on from an earlier answer, whose pages may then be found in the cache."""
    texts, requests = [prompt_of(150)], []
    for _ in range(count):
        start = rng.choice(texts[-4:])[:rng.choice([0, 70, CONTEXT - 12, CONTEXT - 12])]
        added = rng.choice([1, 9, -(len(start) + 6) % PAGE_SIZE + 1])
        prompt, params = (start + rng.choices(spell("abc{"), k=added))[:CONTEXT - 9], random_params(rng)
        [answer] = plain.generate(prompt, params)
        texts.append(prompt + answer.token_ids)
        requests.append((prompt, params, answer))
    return requests


def interleave(rng, llm, requests):
    """Each request's pieces. Some are cancelled, and then their last has no `finish_reason`."""
    taken, unstarted, streams = [[] for _ in requests], [*reversed(range(len(requests)))], {}
    while unstarted or streams:
        if unstarted and (not streams or rng.random() < 0.08):
            at = unstarted.pop()
            streams[at] = llm.stream(*requests[at][:2])
        else:
            at = rng.choice(list(streams))
        taken[at].append(next(streams[at]))
        if taken[at][-1].finish_reason or rng.random() < 0.003:
            streams.pop(at).close()
    return taken


@pytest.mark.parametrize(
    ("family", "drafter"), [
        ("llama", "lookup"), ("llama", "model"), ("gemma3_text", "lookup"), ("gemma3_text", "model"),
        ("deepseek_v3", "lookup"), ("qwen3_next", "lookup"), ("qwen3_next", "model")
    ]
)
def test_no_mix_of_features_changes_an_answer(saved, family, drafter, paced, monkeypatch):
    """On a GPU too, since float32 leaves a draw next to no room to differ."""
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    policy = STEP_POLICIES[paced]  # With six requests, or five that cannot be packed, a step then is not tracked.
    monkeypatch.setitem(STEP_POLICIES, paced, policy._replace(verified_tokens=4 * 4, widths=(4, 8, 16)))
    rng, (model, draft) = random.Random(f"{family} {drafter} {policy.pads}"), saved(family)
    draft = saved("llama")[1] if family == "qwen3_next" else draft
    requests = random_requests(rng, LLM(model, paced, max_batch=1, prefix_cache=False, draft=None), 40)
    draft_at_random(monkeypatch)
    llm = LLM(model, paced, cache_tokens=6 * PAGE_SIZE, max_batch=6, draft=draft if drafter == "model" else drafter)
    poison(llm)
    steps = launched(llm, monkeypatch)

    for (_, _, expected), pieces in zip(requests, interleave(rng, llm, requests), strict=True):
        drawn = ids_of(pieces)
        assert drawn == expected.token_ids[:len(drawn)]
        if reason := pieces[-1].finish_reason:
            text = "".join(piece.text for piece in pieces)
            assert (drawn, text, reason) == (expected.token_ids, expected.text, expected.finish_reason)
        for piece, wanted in zip(pieces, expected.logprobs or (), strict=False):
            assert piece.logprobs[0] == pytest.approx(wanted, abs=1e-4)
    totals = llm.core.totals
    assert totals.drafted_tokens - totals.accepted_tokens > 30
    assert totals.accepted_tokens > 30 or (family, drafter) == ("qwen3_next", "model")  # That one is a stranger.
    assert totals.preemptions > 0
    assert totals.reused_tokens > 5 * PAGE_SIZE
    assert pages_held(llm) == 0
    beside_prompts = [step for step in steps if step.shape.packed_draws and step.speculation.uploads]
    assert bool(beside_prompts) == (policy.pads and drafter == "lookup" and family in ("llama", "gemma3_text"))


@pytest.mark.parametrize("kv_dtype", [pytest.param(None, marks=pytest.mark.gpu), "fp8", "int4"])
def test_drafts_in_16_bits_and_over_quantised_caches_differ_only_by_rounding(saved, paced, kv_dtype, monkeypatch):
    if kv_dtype == "fp8" and paced == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs sm_89")
    model, draft = saved("llama", head_dim=64)
    draft_at_random(monkeypatch)
    llm = LLM(model, paced, "bfloat16", kv_dtype=kv_dtype, max_batch=4, draft="lookup" if kv_dtype == "fp8" else draft)
    poison(llm)
    prompts = [prompt_of(length, length) for length in (1, 60, 120)]
    for batch in (prompts, prompts[1:2]):
        answers = llm.generate(
            batch, greedy(30, logprobs=2, logit_bias=FEW if kv_dtype == "fp8" else None, ignore_eos=True)
        )
        for prompt, answer in zip(batch, answers, strict=True):
            assert_likely(llm, prompt, [answer], 0.3 if kv_dtype else 0.1)
    assert llm.core.totals.accepted_tokens > 10


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def test_a_step_with_drafts_reads_a_shared_start_once(tmp_path, paced, dtype, monkeypatch):
    save_tiny(tmp_path, head_dim=64, max_position_embeddings=1024)
    monkeypatch.setattr("warploom.engine.limits.SHARED_BYTES", 1)
    draft_at_random(monkeypatch)
    steps = launched(llm := LLM(tmp_path, paced, dtype, max_batch=8), monkeypatch)
    poison(llm)
    prompts = [prompt_of(5 * PAGE_SIZE) + prompt_of(own, own) for own in (1, 2, 50, 120)] + [prompt_of(300, 9)]
    answers = llm.generate(prompts, greedy(40, logprobs=2, logit_bias=FEW, ignore_eos=True))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_likely(llm, prompt, [answer], 1e-4 if dtype == "float32" else 0.1)
    kinds = {step.shape.decodes for step in steps if step.shape.shares and step.shape.verifies}
    assert kinds == ({False, True} if llm.core.runner.limits.policy.pads else set())
    assert llm.core.totals.accepted_tokens > 10


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def test_a_request_that_copies_keeps_its_long_drafts_while_prompts_arrive(tmp_path, paced, dtype, monkeypatch):
    save_tiny(tmp_path, head_dim=64, max_position_embeddings=1024)
    monkeypatch.setattr("warploom.engine.limits.SHARED_BYTES", 1)
    steps, start = launched(llm := LLM(tmp_path, paced, dtype, max_batch=8), monkeypatch), prompt_of(5 * PAGE_SIZE)
    poison(llm)
    copies = llm.stream(start + [5] * 30, greedy(650, logit_bias={5: 99}))
    pieces = [next(copies) for _ in range(100)]
    for own in (3, 40, 100, 150):
        answers = llm.generate(prompt := start + prompt_of(own, own), greedy(3, logprobs=2, ignore_eos=True))
        assert_likely(llm, prompt, answers, 1e-4 if dtype == "float32" else 0.1)
        pieces += [next(copies) for _ in range(100)]
    assert ids_of([*pieces, *copies]) == [5] * 650
    beside_prompts = [step.draw_ends[0] for step in steps if step.shape.packed_draws and step.speculation.uploads]
    assert beside_prompts == [MAX_WIDTH] * 4 * llm.core.runner.limits.policy.pads


@pytest.mark.parametrize("ends_with", ["max_tokens", "stop_token_ids"])
def test_a_rejected_token_never_reaches_the_prefix_cache(saved, paced, ends_with, monkeypatch):
    """An answer ends on either side of a page's end, while drafts that are nearly all wrong run past it."""
    model, params = saved("llama")[0], SamplingParams(max_tokens=30, seed=0, ignore_eos=True)
    plain = LLM(model, paced, max_batch=1, prefix_cache=False, draft=None)
    draft_at_random(monkeypatch)
    llm = LLM(model, paced, max_batch=1)
    for count in range(8, 13):
        drawn = plain.generate(prompt := prompt_of(PAGE_SIZE - 10, count), params)[0].token_ids[:count]
        end = {ends_with: count if ends_with == "max_tokens" else drawn[-1:]}
        turn = prompt + llm.generate(prompt, dataclasses.replace(params, **end))[0].token_ids + prompt_of(5)
        [answer] = llm.generate(turn, greedy(1, logprobs=2))
        assert_likely(plain, turn, [answer], 1e-4)
    assert llm.core.totals.reused_tokens >= 2 * PAGE_SIZE
    assert llm.core.totals.drafted_tokens > 30


def test_a_step_with_drafts_is_launched_before_the_one_before_is_read(saved, paced, monkeypatch, no_waiting):
    model, events, launch, read = saved("llama")[0], [], ModelRunner.launch, SamplerOutput.read
    llm, prompt, params = LLM(model, paced, max_batch=1), spell("a" * 30), greedy(100, logit_bias={spell("a")[0]: 99})
    llm.generate(prompt, params)  # Capturing a graph waits.

    def launching(runner, step):
        events.append(step.shape.width)
        with no_waiting():
            return launch(runner, step)

    monkeypatch.setattr(ModelRunner, "launch", launching)
    monkeypatch.setattr(SamplerOutput, "read", lambda draws: events.append("read") or read(draws))
    assert llm.generate(prompt, params)[0].text == "a" * 100
    widths = [event for event in events if event != "read"]
    unread = [index - 2 * events[:index].count("read") for index, event in enumerate(events) if event != "read"]
    assert unread[1:] == [STEP_POLICIES[paced].overlaps] * (len(widths) - 1)
    assert len(widths) < 15
    assert max(widths) == MAX_WIDTH


def test_drafts_help_within_a_grammar_and_cannot_make_it_fail(saved, paced, monkeypatch):
    model, text = saved("llama")[0], json.dumps({"path": "src/engine/core.py", "old": "self.totals, self.cache"})
    params = greedy(200, regex="".join(f"\\{each}" if each in "{}." else each for each in text))
    llm = LLM(model, paced, max_batch=1)
    [answer] = llm.generate(text + text[:-9], params)
    assert (answer.text, answer.finish_reason) == (text, "stop")
    assert llm.core.totals.steps < len(text) / 2

    def failing(_executor, drafts, _bitmask):
        for state, *_ in drafts:
            assert not state.consume_token(EOS)

    monkeypatch.setattr("llguidance.numpy.fill_next_token_bitmask_par_with_draft_tokens", failing)
    restarts, restart = [], grammar.Matcher.restart
    monkeypatch.setattr(grammar.Matcher, "restart", lambda matcher: restarts.append(restart(matcher)))
    assert llm.generate(text + text[:-9], params)[0] == answer
    assert restarts


def test_drafts_follow_acceptance_and_the_size_of_the_batch(saved, device):
    (model, draft), wild = saved("llama"), SamplingParams(max_tokens=150, temperature=9, seed=0, ignore_eos=True)

    def counts(prompts, params, **options):
        totals = (llm := LLM(model, device, prefix_cache=False, **options)).core.totals
        first = llm.generate(prompts, params), dataclasses.replace(totals)
        assert llm.generate(prompts, params) == first[0]  # Down to the bits of its log-probabilities.
        assert dataclasses.astuple(totals) == tuple(2 * count for count in dataclasses.astuple(first[1]))
        return first[1].drafted_tokens, first[1].accepted_tokens

    repeats = greedy(120, logit_bias={5: 99}, logprobs=1)
    drafted, accepted = counts([5] * 20, repeats, max_batch=1)
    assert drafted == accepted > 100
    assert counts([[5] * 3] * 40, dataclasses.replace(repeats, max_tokens=10), max_batch=40) == (0, 0)
    assert counts([5] * 20, repeats, max_batch=1, draft=None) == (0, 0)
    assert counts([5], repeats, max_batch=1, draft=draft) == (0, 0)  # It is no quicker than the model.
    if device == "cpu":  # A GPU has so much arithmetic to spare that any guess is worth a try.
        assert counts([5], wild, max_batch=1)[0] < 30


def test_a_draft_model_draws_with_the_same_noise_and_rests_when_it_is_wrong(saved, paced, tmp_path, monkeypatch):
    model, params = saved("llama")[0], SamplingParams(max_tokens=200, seed=3, ignore_eos=True)
    save_tiny(tmp_path, vocab_size=260, num_hidden_layers=1)

    def totals(draft, params):
        llm = LLM(model, paced, max_batch=1, draft=draft)
        costs = llm.core.scheduler.drafts._chooser._costs
        monkeypatch.setattr(costs.draft_model, "seconds", lambda *args: 0.2 * costs.model.seconds(*args))
        monkeypatch.setattr(costs.draft_model, "token", 0)
        llm.generate(prompt_of(20), params)
        return llm.core.totals

    itself, stranger = totals(model, params), totals(tmp_path, greedy(200, ignore_eos=True))
    assert itself.accepted_tokens == itself.drafted_tokens > 150
    assert 0 < stranger.drafted_tokens < 30


@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_interrupts_and_other_work_leave_drafts_right(saved, paced, drafter, monkeypatch):
    (model, draft), bias = saved("llama"), FEW if drafter == "lookup" else None  # A draft model knows of no bias.
    params = greedy(150, repetition_penalty=1.02, ignore_eos=True, logit_bias=bias)
    expected = LLM(model, paced, max_batch=1, draft=None).generate(prompt_of(50), params)[0].token_ids
    draft_at_random(monkeypatch)
    llm = LLM(model, paced, max_batch=2, draft=draft if drafter == "model" else drafter)
    stream, pieces = llm.stream(prompt_of(50), params), []
    for count in range(40, 500, 61):
        pieces += [next(stream) for _ in range(6)]
        with pytest.raises(KeyboardInterrupt), ctrl_c_at(count):
            llm.generate(prompt_of(9), greedy(200, ignore_eos=True))
        pieces += [next(stream) for _ in range(6)]
        llm.logits([1, 2, 3])
    llm.core.capture_graphs()
    assert ids_of([*pieces, *stream]) == expected
    assert llm.core.totals.accepted_tokens > 10


def test_a_gpus_input_kernels_give_the_same_tokens_with_drafts(saved, monkeypatch):
    direct = pytest.importorskip("warploom.engine.mapped_buffers")
    if torch.cuda.is_available():
        pytest.skip("every GPU test of the engine runs them")
    monkeypatch.setitem(STEP_POLICIES, "cpu", STEP_POLICIES["cuda"])
    (model, draft), prompts = saved("llama"), [prompt_of(5), prompt_of(60)]
    params = [greedy(25, repetition_penalty=1.2), greedy(20, frequency_penalty=0.3, logit_bias=FEW)]
    expected = LLM(model, "cpu", draft=None).generate(prompts, params)
    draft_at_random(monkeypatch)
    monkeypatch.setattr("warploom.engine.model_runner._input_buffers_for", lambda _: direct.MappedInputBuffers)
    llm = LLM(model, "cpu", draft=draft)
    assert llm.generate(prompts, params) == expected
    assert 0 < llm.core.totals.accepted_tokens < llm.core.totals.drafted_tokens


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def test_recurrent_states_and_their_checkpoints_hold_only_accepted_tokens(saved, paced, dtype, monkeypatch):
    """The model is dense: in 16 bits, rounding would change some routes."""
    model = saved(
        "qwen3_5_text", **{"linear_key_head_dim": 128, "linear_value_head_dim": 128} if dtype != "float32" else {}
    )[0]
    draft_at_random(monkeypatch)
    llm, params = LLM(model, paced, dtype,
                      max_batch=4), greedy(80, logprobs=2, logit_bias=FEW, frequency_penalty=0.2, ignore_eos=True)
    poison(llm)
    prompts = [prompt_of(length, length) for length in (1, 40, 62)]
    for batch in (slice(3), slice(1, 2), slice(2, 3)):
        answers = llm.generate(prompts[batch], params)
        for prompt, answer in zip(prompts[batch], answers, strict=True):
            assert_likely(llm, prompt, [answer], 1e-4 if dtype == "float32" else 0.1)
        prompts[batch] = [prompt + answer.token_ids for prompt, answer in zip(prompts[batch], answers, strict=True)]
    totals = llm.core.totals
    assert min(totals.accepted_tokens, totals.drafted_tokens - totals.accepted_tokens) > 30


def test_recurrent_layers_are_refused_in_a_draft_model_and_beside_one_on_several_ranks(saved):
    hybrid, dense = saved("qwen3_next")[0], saved("llama")[0]
    for model, draft, ranks in ((hybrid, dense, 2), (dense, hybrid, 1)):
        with pytest.raises(InputError, match=f"draft: {hybrid} has recurrent layers"):
            LLM(model, "cpu", draft=draft, tensor_parallel=ranks)


def test_what_cannot_draft_is_refused_by_name(saved, tiny, tmp_path):
    model = saved("llama")[0]
    with pytest.raises(InputError, match=f"vocabulary of {model}, but {tiny} has 300 tokens, and not 260"):
        LLM(model, "cpu", draft=tiny)
    save_tiny(tmp_path, vocab_size=260)
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"but {tmp_path} has '<0x00>' as token 5, and not '\"'"):
        LLM(model, "cpu", draft=tmp_path)
    for draft in (True, 4, ""):
        with pytest.raises(InputError, match="draft: expected 'lookup', a model's hub name or path, or None, got"):
            LLM(model, "cpu", draft=draft)
    with pytest.raises(CheckpointError, match=r"draft: .* cannot find"):
        LLM(model, "cpu", draft=tmp_path / "absent")
