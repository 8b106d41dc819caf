"""Windows and recurrent states in the cache manager. A stand-in for the model checks all that each step reads."""

import random
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.engine.helpers import greedy, held_by, prompt_of
from warploom.engine.batch import Inputs
from warploom.engine.cache.tensors import allocate_caches
from warploom.engine.cache_layout import PAGE_SIZE, CacheLayout, token_bytes
from warploom.engine.core import EngineCore
from warploom.engine.limits import STEP_POLICIES, EngineArgs
from warploom.engine.request import Request
from warploom.layers.cache import CacheSpec, StateSpec
from warploom.layers.shard import Shard
from warploom.models.config import Rope, RopeTable

GIB, FULL, STATE = 2**30, CacheSpec(8, 128, None), StateSpec(32, 128, 128, 4, 8192)
WEIGHTS = np.random.default_rng(0).integers(1, 2**32, 2**16)


def windowed(window):
    return FULL._replace(window=window)


def decoder_of(caches, states=()):
    """As much of one as sizes an engine."""
    rope = RopeTable(Rope((1.0,)))
    config = SimpleNamespace(context=2**16, vocabulary=300, width=8, heads=SimpleNamespace(queries=8), rope=rope)
    return SimpleNamespace(
        caches=caches, states=states, config=config, device=torch.device("cpu"), dtype=torch.bfloat16, parameters=[],
        blocks=[], shard=Shard()
    )


def names_of(tokens):
    """A number for each prefix."""
    return np.cumsum((np.array(tokens) + 1) * WEIGHTS[:len(tokens)])


def answer_to(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(names_of(tokens)[-1] % 251))
    return tokens[len(prompt):]


class Runner:
    """A page's entries and a state hold the name of their prefix. The last token's name decides the next token."""
    def __init__(self, limits):
        self.limits, self.drawn, self.prefixes = limits, [], {0: np.zeros(0, np.int64)}
        self.entries, self.states = np.zeros((limits.pages + 1) * PAGE_SIZE,
                                             np.int64), np.zeros(limits.states, np.int64)

    def launch(self, step):
        inputs = Inputs.of(step.words, step.shape, np.float32, self.limits.layout.groups, self.limits.states > 0)
        inputs.ids[:step.fed] = [self.drawn[source] for source in inputs.sources[:step.fed]]
        written = {}
        rows = [self._store(step, inputs, row, written) for row in range(len(step.page_table))]
        for table, (start, names) in zip(step.page_table, rows, strict=True):
            for group, window in enumerate(self.limits.layout.windows):
                read = np.arange(max(start - window + 1, 0) if window else 0, len(names))
                assert (self._read(table[group], read) == names[read] + group).all()
        if self.limits.states:  # Rows run side by side.
            assert all(written.get(source, row) == row for row, source in enumerate(inputs.state_sources[:len(rows)]))
            assert (inputs.state_slots[len(rows):] == -1).all()
        self.drawn = drawn = [int(names[-1] % 251) for _, names in rows]
        return SimpleNamespace(read=lambda: (drawn, {}))

    def _read(self, pages, positions):
        return self.entries[pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE]

    def _store(self, step, inputs, row, written):
        at = np.arange(row, row + 1) if step.shape.decodes else np.arange(*inputs.offsets[row:row + 2])
        at = at[inputs.slots[0, at] >= 0]
        start = inputs.positions[at[0]]
        before = self._read(step.page_table[row, 0], start - 1) if start else 0
        new = before + np.cumsum((inputs.ids[at] + 1) * WEIGHTS[inputs.positions[at]])
        names = np.concatenate([self.prefixes[before], new])
        self.prefixes |= {name: names[:start + index + 1] for index, name in enumerate(new)}
        for group, slots in enumerate(inputs.slots):
            assert (slots[at] < self.limits.null_page * PAGE_SIZE).all()
            self.entries[slots[at]] = new + group
        if self.limits.states:
            source, kept = inputs.state_sources[row], np.flatnonzero(inputs.checkpoints[at] >= 0)
            assert (self.states[source] if source >= 0 else 0, inputs.counts[row]) == (before, len(at))
            assert (kept % 64 == 63).all()
            for slot, name in ((inputs.state_slots[row], new[-1]),
                               *zip(inputs.checkpoints[at[kept]], new[kept], strict=True)):
                assert slot not in written
                self.states[slot], written[slot] = name, row
        return start, names


@pytest.fixture
def core_of(monkeypatch):
    def core(caches, states=(), policy="cuda", step_tokens=512, free=60 * GIB, **arguments):
        monkeypatch.setitem(STEP_POLICIES, "cpu", STEP_POLICIES[policy]._replace(step_tokens=step_tokens))
        limits = EngineArgs(**arguments).limits(decoder_of(caches, states), free)
        return EngineCore(Runner(limits), arguments.get("prefix_cache", True))

    return core


def submit(core, prompt, count):
    core.submit(request := Request(list(prompt), greedy(count), core.runner.limits.context, frozenset()), SimpleQueue())
    return request


def reused(core, *prompts, count=3):
    before, requests = core.totals.reused_tokens, [submit(core, prompt, count) for prompt in prompts]
    while core.step():
        pass
    assert [each.answer(0, count) for each in requests] == [answer_to(prompt, count) for prompt in prompts]
    return core.totals.reused_tokens - before


MODELS = {
    "windows": ([windowed(100), windowed(100), FULL], []),
    "only_windows": ([windowed(64), windowed(2)], []),
    "states": ([FULL], [STATE]),
    "only_states": ([], [STATE]),
    "both": ([FULL, windowed(70)], [STATE]),
}


@pytest.mark.parametrize("policy", STEP_POLICIES)
@pytest.mark.parametrize("model", MODELS)
def test_every_step_reads_its_own_prefix_in_a_cache_that_is_too_small(core_of, model, policy, monkeypatch):
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    rng, requests = random.Random(0), []
    core = core_of(*MODELS[model], policy, step_tokens=160, cache_tokens=9 * PAGE_SIZE, max_batch=6)
    while core.step() or len(requests) < 120:
        if len(core.scheduler.requests) < 8 and len(requests) < 120:
            start = rng.choice(requests[-4:]).tokens[:rng.choice([64, 129, 400, 400])] if requests else []
            prompt = start * (rng.random() < 0.6) + rng.choices(range(300), k=rng.choice([1, 1, 60, 63, 130]))
            requests.append(submit(core, prompt, rng.choice([1, 9, 70, 140])))
        if rng.random() < 0.03:
            rng.choice(requests[-8:]).cancel()
    for request in requests:
        assert request.done
        assert request.answer(0, request.drawn) == answer_to(request.tokens[:request.prompt_tokens], request.drawn)
    assert core.totals.preemptions > 3
    assert core.totals.reused_tokens > 10 * PAGE_SIZE
    assert held_by(core.scheduler) == 0


@pytest.mark.parametrize("policy", STEP_POLICIES)
@pytest.mark.parametrize("model", ["windows", "states", "both"])
def test_the_next_turn_starts_after_the_last_full_page(core_of, model, policy):
    core, prompt = core_of(*MODELS[model], policy, max_context=2048), prompt_of(300)
    assert reused(core, prompt, count=100) == 0
    assert reused(core, prompt + answer_to(prompt, 100) + [1, 2]) == 384
    assert reused(core, prompt[:-3] + prompt_of(90, 1)) == 256  # A template has dropped the answer's reasoning.


def test_a_prompt_that_fills_the_smallest_cache_runs_in_chunks(core_of):
    core = core_of(*MODELS["both"], step_tokens=64, cache_tokens=130)
    assert reused(core, prompt_of(129), count=1) == core.totals.preemptions == 0


def test_a_shared_start_gets_a_checkpoint_once_it_has_come_twice(core_of):
    system = prompt_of(330)
    prompts = [system + prompt_of(200, seed) for seed in range(1, 5)]
    core = core_of([FULL], [STATE], step_tokens=8192)
    assert [reused(core, prompt) for prompt in prompts] == [0, 256, 320, 320]
    assert reused(core_of([FULL], [STATE], step_tokens=8192), *prompts) == 2 * 320  # The last two wait a step for it.
    assert reused(core, prompt_of(5000, 7)) + reused(core, prompt_of(5000, 7)[:4500]) == 4096
    assert reused(core_of([FULL], [STATE], prefix_cache=False), *prompts) == 0


def test_early_checkpoints_take_only_blank_slots_and_go_first(core_of):
    core, prompts = core_of([FULL], [STATE], step_tokens=8192, max_batch=2), [prompt_of(700, seed) for seed in range(7)]
    assert core.runner.limits.states == 8
    assert sum(reused(core, prompt) for prompt in prompts) == 0
    assert [reused(core, prompt) for prompt in prompts] == [640] * 7


long_requests = pytest.mark.parametrize(
    "caches", [[windowed(1024)] * 52 + [FULL] * 10, [windowed(512)] * 22 + [FULL] * 4, [windowed(128), FULL] * 12],
    ids=["gemma-3-27b", "gemma-3-1b", "gpt-oss-20b"]
)


def need_of(caches, tokens):
    return sum(min(spec.window or tokens, tokens) * token_bytes(spec, torch.bfloat16) for spec in caches)


@long_requests
def test_a_long_request_holds_little_more_than_its_layers_need(core_of, caches):
    core, tokens = core_of(caches, step_tokens=8192, max_context=32768, max_batch=1), 32768
    request, limits = submit(core, prompt_of(tokens - 70), 70), core.runner.limits
    need, held = need_of(caches, tokens), []
    while core.step():
        held += [core.scheduler.pool.used * limits.layout.page_bytes(limits.kv_dtype)] * (request.drawn > 0)
    assert 0.99 * need < max(held) < 1.1 * need
    assert core.totals.steps == 4 + 69  # With room, chunks are whole steps.


@long_requests
def test_a_long_request_runs_in_a_cache_a_tenth_larger_than_its_layers_need(core_of, caches):
    need = need_of(caches, 32768)
    core = core_of(caches, step_tokens=8192, free=int(1.09 * need / 0.8))  # A context gets that share of the memory.
    limits = core.runner.limits
    assert limits.context >= 32768
    assert (limits.pages + 1) * limits.layout.page_bytes(limits.kv_dtype) < 1.1 * need
    assert reused(core, prompt_of(32768 - 70), count=70) == core.totals.preemptions == 0
    alone = [step.shape.tokens for step in core.scheduler.plan_alone(prompt_of(limits.context - 1))]
    assert len(alone) == -(-(limits.context - 1) // limits.chunk_tokens)


def test_states_have_a_quarter_of_the_memory():
    def sizes(**arguments):
        limits = EngineArgs(**arguments).limits(decoder_of([FULL] * 10, [STATE] * 30), 6 * GIB)
        return limits.policy.max_batch, limits.states

    assert [sizes(), sizes(prefix_cache=False),
            sizes(max_batch=1), sizes(max_batch=40)] == [(16, 24), (23, 24), (1, 5), (40, 42)]


@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
def test_layers_of_several_shapes_share_pages_but_no_entry(kv_dtype):
    caches = [CacheSpec(2, 32, 8), CacheSpec(1, 32, None)] * 4 + [CacheSpec(1, 48, None, latent_dim=32)] * 2
    limits = EngineArgs(kv_dtype, max_context=64, max_batch=1).limits(decoder := decoder_of(caches))
    assert (limits.layout.windows, limits.layout.columns) == ((None, None, 8, 8), 2)
    made, _ = allocate_caches(decoder, limits)
    assert made[-1].values.shape[-1] == 32
    assert made[-1].values.data_ptr() == made[-1].keys.data_ptr()
    parts = [  # A group takes the page of its own number.
        tensor[place.group] for spec, place, cache in zip(caches, limits.layout.places, made, strict=True)
        for tensor in cache[::2 if spec.latent_dim else 1] if tensor is not None
    ]
    for index, part in enumerate(parts):
        part.view(torch.uint8 if part.itemsize == 1 else part.dtype).fill_(index)
    assert all(
        (part.view(torch.uint8 if part.itemsize == 1 else part.dtype) == index).all()
        for index, part in enumerate(parts)
    )
    assert not any(cache.values[limits.null_page].float().any() for cache in made)
    assert CacheLayout.of([CacheSpec(1, 576, None, 512)] * 3, 64).page_bytes(torch.bfloat16) == 3 * PAGE_SIZE * 576 * 2
