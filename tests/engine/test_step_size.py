"""How many tokens a GPU's step takes. Large models are only declared, and their steps only planned."""

import itertools
import pickle
from queue import SimpleQueue

import pytest
import torch

from tests.engine.helpers import greedy, ids_of, pages_held, prompt_of
from warploom import LLM
from warploom.engine.batch import padded_shapes, token_buckets
from warploom.engine.benchmark import random_checkpoint
from warploom.engine.limits import PAGE_SIZE, STEP_POLICIES, EngineArgs
from warploom.engine.model_runner import ModelRunner
from warploom.engine.request import Request
from warploom.engine.scheduler import Scheduler, Totals
from warploom.layers.shard import Shard
from warploom.models.loading import declare

GIB = 2**30
LLAMA_8B = {
    "model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**17
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64
}


@pytest.fixture
def limits_of(monkeypatch):
    monkeypatch.setitem(STEP_POLICIES, "meta", STEP_POLICIES["cuda"])
    monkeypatch.setattr("warploom.layers.activation.prefers_fp8", lambda *_: True)

    def limits(settings=LLAMA_8B, quantize=None, ranks=1, free=120 * GIB, **arguments):
        decoder, _ = declare(random_checkpoint(settings, torch.device("meta"), "shape"), quantize, Shard(0, ranks))
        for each in decoder.parameters:
            each.value = torch.empty(each.shape, dtype=torch.bfloat16, device="meta")
        return EngineArgs(**arguments).limits(decoder, free)

    return limits


def add(scheduler, length, streams=False, token=None):
    request = Request([len(scheduler.requests) if token is None else token] * length, greedy(99), 2**17, frozenset())
    request.streams, request.inbox = streams, SimpleQueue()
    scheduler.add(request)
    return request


def run(scheduler):
    """The tokens of the next step, without and with padding."""
    step, requests, *_ = scheduler.plan()
    for request in requests:
        request.accept(0, None)
    return int((step.words[2 * step.shape.tokens:3 * step.shape.tokens] >= 0).sum()), step.shape.tokens


def sizes_beside_streams(limits, streams=1, context=100, prompt=16384, steps=1, token=None):
    scheduler = Scheduler(limits, True, Totals())
    requests = [add(scheduler, context, token=token) for _ in range(streams)]
    while not requests[-1].drawn:
        run(scheduler)
    requests[0].streams = True
    add(scheduler, prompt)
    sizes = [run(scheduler) for _ in range(steps)]
    assert all(tokens == padded for tokens, padded in sizes)
    return [tokens for tokens, _ in sizes]


def test_streams_that_share_their_start_leave_more_of_a_step_to_prompts(limits_of):
    apart, sharing = (sizes_beside_streams(limits_of(), 32, 8200, token=token) for token in (None, 99))
    assert apart == [256] < [512] <= sharing


def test_steps_are_short_only_while_a_stream_decodes(limits_of):
    scheduler = Scheduler(limits_of(), True, Totals())
    add(scheduler, 100)
    stream = add(scheduler, 9000, streams=True)
    add(scheduler, 30_000)
    assert run(scheduler) == (8192, 8192)
    assert scheduler.plan()[0].shape.tokens == 8192  # It has the stream's last chunk, whose token stays unread.
    assert scheduler.plan()[0].shape.tokens == 512
    stream.cancel()
    assert scheduler.plan()[0].shape.tokens == 8192


@pytest.mark.parametrize(("quantize", "tokens"), [(None, 640), ("int4", 640), ("fp8", 1024)])
def test_a_short_step_ends_on_the_bucket_below_17_ms(limits_of, quantize, tokens):
    assert sizes_beside_streams(limits_of(quantize=quantize)) == [tokens]


def test_attention_counts_in_the_time(limits_of):
    limits = limits_of(quantize="fp8")
    assert sizes_beside_streams(limits, streams=200, context=1000) == [640]  # Their keys take 6 ms to read.
    sizes = sizes_beside_streams(limits, prompt=60_000, steps=90)
    assert (sizes[0], sizes[-1], sorted(sizes, reverse=True)) == (1024, 256, sizes)
    windowed = limits_of(LLAMA_8B | {"model_type": "mistral", "sliding_window": 1024}, "fp8")
    assert set(sizes_beside_streams(windowed, prompt=60_000, steps=50)) == {1024}


def test_a_large_model_still_makes_progress_and_ranks_share_its_time(limits_of):
    assert sizes_beside_streams(limits_of(LLAMA_70B)) == [256]
    assert sizes_beside_streams(limits_of(LLAMA_70B), streams=250) == [512]
    assert sizes_beside_streams(pickle.loads(pickle.dumps(limits_of(ranks=2)))) == [1280]


def test_a_token_meets_only_its_experts_but_a_step_reads_all(limits_of):
    experts = {"model_type": "qwen3_moe", "num_local_experts": 128, "num_experts_per_tok": 8, "head_dim": 128}
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4, "num_hidden_layers": 16}
    assert sizes_beside_streams(limits_of(LLAMA_8B | experts | sizes)) == [3072]


def test_short_prompts_share_a_short_step(limits_of):
    scheduler = Scheduler(limits_of(), True, Totals())
    add(scheduler, 10, streams=True)
    run(scheduler)
    requests = [add(scheduler, 200) for _ in range(5)]
    assert (run(scheduler), [request.drawn for request in requests]) == ((640, 640), [1, 1, 1, 0, 0])
    assert (run(scheduler), [request.drawn for request in requests]) == ((365, 384), [2, 2, 2, 1, 1])


def test_a_prompt_after_a_long_cached_prefix_waits_for_a_step_with_time(limits_of):
    scheduler = Scheduler(limits_of(), True, Totals())
    first = add(scheduler, 64_000, token=7)
    while not first.drawn:
        run(scheduler)
    first.streams = True
    add(scheduler, 550)
    second = add(scheduler, 64_200, token=7)
    assert (run(scheduler), second.drawn) == ((551, 640), 0)
    assert (run(scheduler), second.drawn) == ((202, 256), 1)


def test_memory_and_the_cache_bound_a_step(limits_of):
    def tokens(**options):
        return limits_of(**options).policy.step_tokens

    assert [tokens(free=free * GIB) for free in (120, 8, 1)] == [8192, 3072, 512]
    assert [tokens(max_context=1000, max_batch=batch) for batch in (1, 3, 9)] == [1024, 3072, 8192]
    assert tokens(cache_tokens=100) == 256  # A token for each of a batch.


def test_graphs_are_few_and_padding_is_little():
    policy = STEP_POLICIES["cuda"]
    sizes = [size for size in token_buckets(policy) if size >= 512]
    assert max(larger / size for size, larger in itertools.pairwise(sizes)) <= 1.25
    shapes = [shape for shape in padded_shapes(policy) if not shape.is_short]
    assert sum(not shape.verifies for shape in shapes) <= 110
    assert sum(shape.verifies for shape in shapes) <= 25


@pytest.mark.parametrize("cache_tokens", [4096, 18 * PAGE_SIZE], ids=["roomy", "pre-empting"])
def test_short_steps_give_the_same_tokens(tiny, monkeypatch, cache_tokens):
    prompts = [prompt_of(60, 1), prompt_of(700), prompt_of(700)[:400] + prompt_of(300, 2)]
    expected = [answer.token_ids for answer in LLM(tiny, "cpu").generate(prompts, greedy(80))]
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    monkeypatch.setitem(STEP_POLICIES, "cpu", STEP_POLICIES["cuda"]._replace(stream_seconds=0.0))
    sizes, launch = [], ModelRunner.launch
    monkeypatch.setattr(ModelRunner, "launch", lambda *args: sizes.append(args[1].shape.tokens) or launch(*args))

    llm = LLM(tiny, "cpu", cache_tokens=cache_tokens, draft=None)
    stream = llm.stream(prompts[0], greedy(80))
    first = next(stream)
    answers = llm.generate(prompts[1:], greedy(80))
    assert [ids_of([first, *stream]), *(answer.token_ids for answer in answers)] == expected
    assert sizes[:4] == [64, 1, 256, 256]
    assert (llm.core.totals.preemptions > 0, pages_held(llm)) == (cache_tokens < 4096, 0)
    assert llm.core.totals.reused_tokens >= 6 * PAGE_SIZE


def test_the_cpu_takes_the_same_steps_beside_a_stream(tiny):
    scheduler = LLM(tiny, "cpu").core.scheduler
    add(scheduler, 10, streams=True)
    run(scheduler)
    add(scheduler, 1000)
    assert run(scheduler) == (288, 288)
