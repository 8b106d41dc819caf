"""Requests that share steps, pages and prefixes."""

import dataclasses
import itertools
import pickle
import random

import pytest
import torch

from tests.engine.helpers import best_ids, greedy, ids_of, pages_held, prompt_of
from tests.models.tiny import save_tiny
from warploom import LLM, SamplingParams
from warploom.engine.batch import Shape, packed_shapes, padded_shapes
from warploom.engine.cache.pages import PagePool
from warploom.engine.limits import PAGE_SIZE, STEP_POLICIES
from warploom.engine.model_runner import ModelRunner, SamplerOutput

STOP_IDS = list(range(10, 20))


@pytest.fixture(scope="module")
def stopper(tmp_path_factory):
    """A model whose answers often end by themselves."""
    folder = tmp_path_factory.mktemp("stopper")
    save_tiny(folder, max_position_embeddings=512, eos_token_id=STOP_IDS)
    return folder


def random_request(rng):
    """Prompts often start alike, and end near the end of a page."""
    [page_end] = rng.choices([8, 64, 128, 320], [2, 8, 4, 1])
    length = page_end + rng.randint(-7, 1)
    shared = rng.choice([0, 0, length // 2, length])
    prompt = prompt_of(400, rng.randrange(3))[:shared] + rng.choices(range(300), k=length - shared)
    return prompt, SamplingParams(
        max_tokens=rng.randint(1, 20), temperature=rng.choice([0, 0.7, 1.5]), top_k=rng.choice([0, 20]),
        top_p=rng.choice([1, 0.8]), seed=rng.randrange(2**40), repetition_penalty=rng.choice([1, 1, 2]),
        logprobs=rng.choice([None, None, 0, 2])
    )


def poison(llm):
    """All but the null page."""
    runner = llm.core.runner
    paged = [tensor[:runner.limits.pages] for tensor in itertools.chain(*runner.caches) if tensor is not None]
    with torch.inference_mode():
        for tensor in itertools.chain(paged, (each for state in runner.states for each in state if each is not None)):
            tensor.fill_(torch.nan if tensor.is_floating_point() else 255)


def assert_likely(llm, prompt, pieces, tolerance):
    """The reported log-probabilities are those of one pass over the same tokens."""
    drawn = ids_of(pieces)
    rows = llm.logits(prompt + drawn)[len(prompt) - 1:-1].log_softmax(1).cpu()
    reports = [report for piece in pieces for report in piece.logprobs]
    for report, row in zip(reports, rows, strict=True):
        assert report == pytest.approx({at: float(row[at]) for at in report}, abs=tolerance)


def test_hundreds_of_requests_through_a_small_cache(stopper, paced, monkeypatch):
    # With no pages left for answers to grow into, pre-emption is common.
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    rng, alone = random.Random(0), LLM(stopper, paced, max_batch=1, prefix_cache=False)
    llm = LLM(stopper, paced, cache_tokens=8 * PAGE_SIZE, max_batch=12)
    poison(llm)
    requests = [random_request(rng) for _ in range(200)]
    if paced == "cuda":  # Batching changes its rounding, so log-probabilities are compared.
        requests = [(ids, dataclasses.replace(params, logprobs=2)) for ids, params in requests]
    taken, unstarted, streams = [[] for _ in requests], list(range(len(requests))), {}
    whole = set()
    while unstarted or streams:
        if len(unstarted) >= 8 and rng.random() < 0.01:
            burst = [unstarted.pop() for _ in range(8)]
            answers = llm.generate(*map(list, zip(*(requests[at] for at in burst), strict=True)))
            for at, answer in zip(burst, answers, strict=True):
                taken[at].append(answer)
            whole.update(burst)
            continue
        if unstarted and (not streams or rng.random() < 0.3):
            at = unstarted.pop()
            streams[at] = llm.stream(*requests[at])
        else:
            at = rng.choice(list(streams))
        taken[at].append(next(streams[at]))
        if taken[at][-1].finish_reason:
            whole.add(at)
        if at in whole or rng.random() < 0.04:
            streams.pop(at).close()

    for at, ((prompt, params), pieces) in enumerate(zip(requests, taken, strict=True)):
        if params.logprobs is not None:
            assert_likely(alone, prompt, pieces, 1e-3)
        if paced == "cpu":
            [expected], drawn = alone.generate(prompt, params), ids_of(pieces)
            assert drawn == expected.token_ids[:None if at in whole else len(drawn)]
    totals, reasons = llm.core.totals, [pieces[-1].finish_reason for pieces in taken]
    assert min(reasons.count(reason) for reason in ("stop", "length", None)) > 20
    assert totals.preemptions > 20
    assert totals.reused_tokens > 10 * PAGE_SIZE
    assert pages_held(llm) == 0
    assert not llm.core.scheduler.requests
    assert llm.generate(prompt_of(500), greedy(12, ignore_eos=True))[0].finish_reason == "length"


def test_prompts_share_steps_and_are_cut_into_chunks(llm):
    prompts = [prompt_of(length, length) for length in (3, 2100, 1, 40)]
    together = llm.generate(prompts, greedy(9))
    totals, chunks = llm.core.totals, -(-2144 // llm.core.runner.limits.policy.step_tokens)
    assert (totals.steps, totals.computed_tokens) == (chunks + 8, 2144 + 4 * 8)
    assert together == [llm.generate(prompt, greedy(9))[0] for prompt in prompts]


def test_a_request_waits_rather_than_take_the_page_that_another_will_need(tiny, paced):
    llm = LLM(tiny, paced, cache_tokens=5 * PAGE_SIZE, draft=None)
    llm.generate([prompt_of(60, seed) for seed in range(5)], greedy(9))
    assert (llm.core.totals.preemptions, llm.core.totals.computed_tokens) == (0, 5 * 68)


def test_a_prefix_is_computed_once(tiny, paced):
    llm, plain = (LLM(tiny, paced, prefix_cache=wanted) for wanted in (True, False))

    def reused(*prompts):
        before = llm.core.totals.reused_tokens
        assert llm.generate(prompts, greedy(30)) == plain.generate(prompts, greedy(30))
        return llm.core.totals.reused_tokens - before

    first, second = prompt_of(PAGE_SIZE, 1), prompt_of(PAGE_SIZE, 2)
    assert reused([*first, *second, 5], [*first, *second, 6]) == 2 * PAGE_SIZE  # In one step.
    assert reused(first + second) == PAGE_SIZE  # The last token has to run.
    assert reused([*second, *first, 5]) == 0  # The same pages, after other tokens.
    [answer] = llm.generate(turn := prompt_of(50, 3), greedy(30))
    assert reused(turn + answer.token_ids) == PAGE_SIZE
    assert plain.core.totals.reused_tokens == 0


def test_touched_pages_are_taken_before_others_and_prefixes_last():
    pool = PagePool(5, idle_pages=2)
    pages = [pool.take() for _ in range(3)]
    pool.publish(0, b"a"), pool.publish(1, b"b")
    pool.release(pages)
    assert (pool.used, pool.available(), pool.available(beside=[0])) == (0, 5, 4)
    assert [pool.take(), pool.take()] == [2, 3]
    pool.publish(2, b"c")
    pool.release([2])
    assert [pool.take(), pool.take()] == [1, 4]  # Three were idle, which is one too many.
    assert [pool.find([b"a", b"b", b"c"]), pool.find([b"c"])] == [[0], [2]]


def test_the_cache_sizes_itself(tiny, monkeypatch):
    def sizes(**options):
        llm = LLM(tiny, "cpu", **options)
        return llm.max_context, llm.max_batch, llm.cache_tokens

    monkeypatch.setattr("warploom.runtime.device.free_memory", lambda _: 2**24)
    assert sizes() == (4096, 64, 16384)  # Half of it, at 512 bytes a token.
    assert sizes(max_batch=2) == (4096, 2, 8192)
    assert sizes(max_context=100) == (100, 64, 64 * 128)
    assert sizes(cache_tokens=1000) == (1000, 64, 1024)


def test_a_step_is_launched_before_the_one_before_is_read(llm, monkeypatch):
    events, launch, read = [], ModelRunner.launch, SamplerOutput.read

    def launching(runner, step):
        events.append(f"fed {step.fed}")
        return launch(runner, pickle.loads(pickle.dumps(step)))  # As another process would get it.

    expected = llm.generate([[5], [6, 7]], greedy(3, repetition_penalty=2))
    monkeypatch.setattr(ModelRunner, "launch", launching)
    monkeypatch.setattr(SamplerOutput, "read", lambda draws: events.append("read") or read(draws))
    assert llm.generate([[5], [6, 7]], greedy(3, repetition_penalty=2)) == expected
    overlapped = ["fed 0", "fed 2", "read", "fed 2", "read", "read"]
    assert events == (overlapped if STEP_POLICIES[llm.device.type].overlaps else ["fed 0", "read"] * 3)


def test_every_padded_shape_is_listed_and_holds_its_step():
    policy = STEP_POLICIES["cuda"]._replace(max_batch=100, shared_pages=1)
    sizes = itertools.product(range(1, policy.step_tokens + 1, 31), range(1, 101))
    exact = [Shape(tokens, rows, False) for tokens, rows in sizes if tokens > rows]
    exact += [Shape(rows, rows, True) for rows in range(1, 101)] + [Shape(1, 1, True, is_short=True)]
    exact += [Shape(rows * width, rows, True) for width in policy.widths for rows in range(1, 128 // width + 1)]
    exact += [Shape(width, 1, True, is_short=True) for width in policy.widths]
    exact += packed_shapes(policy)
    exact += [shape._replace(shares=True) for shape in exact]
    padded = [shape.padded(policy) for shape in exact]
    assert set(padded) == set(padded_shapes(policy))
    assert all(a.tokens <= b.tokens and a.rows <= b.rows for a, b in zip(exact, padded, strict=True))


def test_graphs_captured_ahead_leave_a_running_request_alone(tiny, paced):
    llm, params = LLM(tiny, paced, max_batch=2), greedy(8, repetition_penalty=2)
    stream = llm.stream(prompt_of(70), params)
    first = next(stream)
    llm.core.capture_graphs()
    assert ids_of([first, *stream]) == ids_of(LLM(tiny, paced).stream(prompt_of(70), params))


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=pytest.mark.gpu), {"kv_dtype": "fp8"}], ids=["plain", "fp8"]
)
def test_a_batch_in_16_bits_stays_near_float32(tmp_path, paced, options):
    if options and paced == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs sm_89")
    save_tiny(tmp_path, head_dim=64, max_position_embeddings=512)
    llm, exact = LLM(tmp_path, paced, "bfloat16", **options), LLM(tmp_path, "cpu")
    assert llm.core.runner.caches[0].keys.itemsize == (1 if options else 2)
    poison(llm)
    prompts = [prompt_of(length, length) for length in (300, 1, 60, 9, 130)]
    params = [SamplingParams(max_tokens=2 * at + 1, logprobs=2) for at in range(5)]
    for batch in (slice(5), slice(4, 5), slice(1, 3)):
        answers = llm.generate(prompts[batch], params[batch])
        for prompt, answer in zip(prompts[batch], answers, strict=True):
            assert_likely(exact, prompt, [answer], 0.3 if options else 0.1)


def test_a_gpus_input_kernels_give_the_same_tokens(tiny, monkeypatch):
    direct = pytest.importorskip("warploom.engine.mapped_buffers")
    if torch.cuda.is_available():
        pytest.skip("every GPU test of the engine runs them")
    monkeypatch.setitem(STEP_POLICIES, "cpu", STEP_POLICIES["cpu"]._replace(pads=True, overlaps=True))
    prompts = [list(range(n, 4 * n)) for n in (1, 30, 5)]
    params = [SamplingParams(max_tokens=n, repetition_penalty=5, seed=n, presence_penalty=n % 2) for n in (3, 9, 12)]
    expected = LLM(tiny, "cpu").generate(prompts, params)
    monkeypatch.setattr("warploom.engine.model_runner._input_buffers_for", lambda _: direct.MappedInputBuffers)
    actual = LLM(tiny, "cpu").generate(prompts, params)
    assert [a.token_ids for a in actual] == [e.token_ids for e in expected]


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_requests_with_one_start_compute_it_once_and_read_it_once(model_type, tmp_path, paced, monkeypatch):
    save_tiny(tmp_path, model_type, max_position_embeddings=1024)
    monkeypatch.setattr("warploom.engine.limits.SHARED_BYTES", 1)
    prompts = [prompt_of(320) + prompt_of(3 + 30 * seed, seed) for seed in range(1, 5)] + [prompt_of(300, 9)]
    llm, shapes = LLM(tmp_path, paced, max_batch=8), []
    launch = llm.core.runner.launch
    monkeypatch.setattr(llm.core.runner, "launch", lambda step: (shapes.append(step.shape), launch(step))[1])
    for prompt, answer in zip(prompts, llm.generate(prompts, greedy(6)), strict=True):
        assert answer.token_ids == best_ids(llm, prompt, answer.token_ids)
    assert llm.core.totals.reused_tokens == 3 * 320
    assert any(shape.shares and shape.decodes for shape in shapes) == llm.core.runner.limits.policy.pads
    shapes.clear()
    llm.generate([prompt_of(300, seed) for seed in (11, 12)], greedy(3))
    assert not any(shape.shares for shape in shapes)
