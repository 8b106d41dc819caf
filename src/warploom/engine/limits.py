"""How large an engine is: its context, its cache and its steps."""

import bisect
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from warploom.engine.cache_layout import PAGE_SIZE, CacheLayout, pages_for, state_bytes, token_bytes
from warploom.engine.step_cost import StepCost, layer_matrices
from warploom.models.decoder import Decoder
from warploom.ops.attention.call import MAX_DRAFT
from warploom.quant import kv
from warploom.runtime import device
from warploom.runtime.checks import FP8, whole_number
from warploom.runtime.errors import InputError

# Shares of the memory that is free once the weights are loaded.
_FOR_ONE_CONTEXT, _FOR_THE_CACHE, _FOR_SAMPLING, _FOR_ACTIVATIONS = 0.8, 0.5, 0.075, 0.1
_FOR_STATES = 0.25  # A third of it for checkpoints, unless a batch needs less.
_SAMPLING_BYTES = 25  # For each logit: itself, `sample`'s scratch, `seen`, a count and a bias.
_ACTIVATION_COPIES = 4  # Of the widest product's: its neighbours take as much, and graphs have a pool of their own.
SHARED_BYTES = 100e6  # That a layer must save by reading shared pages once, to pay for its further launches.
_DECODE_QUERIES = 64  # A KV head's, in one block of a GPU's decode attention. With more, it may not split the keys.
_STEP_GRAIN = 512  # Tokens. Short memory shrinks a step by so many at a time, and never below.

# Under a ulimit, what has yet to load needs room too: the tokenizer, the compiler, their threads.
_YET_TO_LOAD, _FOR_A_THREAD = 768 * 2**20, 80 * 2**20

# The rotation of every position is computed at the start, however little memory a token takes.
_LONGEST_DEFAULT_CONTEXT = 2**20


class StepPolicy(NamedTuple):
    """How steps are best run on a kind of device."""

    step_tokens: int  # Bounds the memory of activations, and how long a prompt holds up answers.
    stream_seconds: float | None  # While a stream is decoding, prompts lengthen a step only to this, by `StepCost`.
    max_batch: int
    idle_pages: float  # With more prefixes kept than this, they go before untouched pages do.
    idle_states: float  # The same for checkpoints of recurrent states.
    pads: bool  # Steps are padded to a few shapes, each with a graph.
    overlaps: bool  # A step is launched before the tokens of the one before are read.
    shared_pages: float = math.inf  # From so many pages that requests share, attention reads each only once.
    # Decode writes a recurrent state after every so many tokens, and keeps their updates until then. It divides a page,
    # so that a checkpoint has none.
    state_period: int = 1
    widths: tuple[int, ...] = ()  # The tokens that each row may have in a step that verifies drafts, the fewest first.
    verified_tokens: int = 0  # The most in such a step.
    packed_draws: int = 0  # The most in a step whose drafts are packed: each of its own length, and beside prompts too.

    @property
    def draws(self) -> int:
        """The most that a step makes."""
        return max(self.max_batch, self.verified_tokens, self.packed_draws)


STEP_POLICIES = {
    "cpu": StepPolicy(
        288, stream_seconds=None, max_batch=64, idle_pages=32, idle_states=8, pads=False, overlaps=False,
        widths=(2, 4, 8, 16), verified_tokens=32
    ),
    "cuda": StepPolicy(
        8192, stream_seconds=0.017, max_batch=256, idle_pages=math.inf, idle_states=math.inf, pads=True, overlaps=True,
        state_period=8, widths=(4, 8, 16), verified_tokens=128, packed_draws=256
    ),
}

Drafter = Literal["lookup", "model"]


@dataclass(frozen=True)
class Limits:
    context: int
    pages: int
    kv_dtype: torch.dtype
    vocabulary: int
    policy: StepPolicy
    cost: StepCost
    layout: CacheLayout
    states: int  # Slots. 0 if no layer is recurrent.
    drafter: Drafter | None = None

    @property
    def cache_tokens(self) -> int:
        """How many fit if no window gives a page back. One context always does."""
        return max(self.pages // self.layout.groups, pages_for(self.context)) * PAGE_SIZE

    @property
    def chunk_tokens(self) -> int:
        """The largest chunks, up to a step's, in which a whole context fits the cache."""
        def pages(tokens: int) -> int:
            return self.layout.most_pages(self.context, tokens)

        return bisect.bisect_right(range(1, self.policy.step_tokens + 1), self.pages, key=pages)

    def shared_tokens(self, repeats: int) -> int:
        """Those that attention need not read again, if pages have so many users after their first."""
        return repeats * PAGE_SIZE // self.layout.windows.count(None) if repeats >= self.policy.shared_pages else 0

    @property
    def null_page(self) -> int:
        """A page of zeros, in place of those behind a window. A kernel's tile may reach them, and 0 * NaN is NaN."""
        return self.pages


def _activation_bytes(decoder: Decoder) -> int:
    """For each token of a step. Every rank has room for all of a token's experts."""
    def features(shape: tuple[int, ...], reach: float) -> float:
        experts = shape[0] * decoder.shard.ranks * reach if len(shape) == 3 else 1
        return experts * sum(shape[-2:])

    widest = max((features(each.shape, each.reach) for each in layer_matrices(decoder)), default=decoder.config.width)
    return int(_ACTIVATION_COPIES * widest * decoder.dtype.itemsize)


def _most_draws(vocabulary: int, free: int) -> int:
    return int(_FOR_SAMPLING * free) // (_SAMPLING_BYTES * vocabulary)


def _with_drafts(policy: StepPolicy, drafter: Drafter | None, decoder: Decoder, free: int) -> StepPolicy:
    """Leaves the widths that attention decodes well, and that the sampler has memory for.

    A recurrent state is committed by rows of one width. A latent layer takes a longer packed row for a prompt's.
    """
    if drafter is None:
        return policy._replace(widths=(), verified_tokens=0, packed_draws=0)
    queries, (least, *others) = decoder.config.heads.queries // decoder.shard.ranks, policy.widths
    draws = min(policy.step_tokens, max(_most_draws(decoder.config.vocabulary, free), least))
    widest = min(policy.verified_tokens, draws)
    for spec in decoder.caches if decoder.device.type == "cuda" else ():
        widest = min(widest, MAX_DRAFT if spec.latent_dim else _DECODE_QUERIES * spec.kv_heads // queries)
    widths = (least, *(width for width in others if width <= widest))
    draws = min(draws, policy.max_batch * widths[-1])
    packs = drafter == "lookup" and not decoder.states and not any(spec.latent_dim for spec in decoder.caches)
    return policy._replace(
        widths=widths, verified_tokens=min(policy.verified_tokens, draws),
        packed_draws=min(policy.packed_draws, draws) if packs and policy.max_batch > 2 else 0
    )


@dataclass(frozen=True)
class EngineArgs:
    """What the user asked for. It is checked before a model is loaded; None leaves it to the engine."""

    kv_dtype: str | torch.dtype | None = None
    max_context: int | None = None
    max_batch: int | None = None
    cache_tokens: int | None = None
    prefix_cache: bool = True
    drafter: Drafter | None = None

    def __post_init__(self) -> None:
        if self.kv_dtype not in (None, "fp8", FP8, "int4"):
            raise InputError(f"kv_dtype: expected 'fp8', 'int4' or None, got {self.kv_dtype!r}")
        for name, least in (("max_context", 2), ("max_batch", 1), ("cache_tokens", 2)):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least)
        if self.cache_tokens and self.cache_tokens < (self.max_context or 0):
            raise InputError(
                f"cache_tokens: expected at least max_context's {self.max_context:,}, "
                f"got {self.cache_tokens:,}"
            )

    def limits(self, decoder: Decoder, free: int | None = None) -> Limits:
        """`free` is the memory to plan with, by default all that the device has."""
        config, policy = decoder.config, STEP_POLICIES[decoder.device.type]
        if (self.max_context or 0) > config.context:
            raise InputError(
                f"max_context: expected at most the model's {config.context:,} tokens, "
                f"got {self.max_context:,}"
            )
        kv_dtype = self._kv_dtype(decoder)
        free = device.free_memory(decoder.device) if free is None else free
        if decoder.device.type == "cpu":
            kept = _YET_TO_LOAD + _FOR_A_THREAD * torch.get_num_threads()
            room = device.room_under_ulimits()
            free = min(free, max(room - kept, room // 16))

        one_state = sum(state_bytes(spec, decoder.dtype, policy.state_period - 1) for spec in decoder.states)
        batch, states = self._batch_and_states(policy, config.vocabulary, one_state, free)
        tokens = policy.step_tokens
        if policy.pads:  # Each size up to it has graphs, which keep their memory.
            grains = int(_FOR_ACTIVATIONS * free) // (_STEP_GRAIN * _activation_bytes(decoder))
            tokens = min(tokens, max(grains, 1) * _STEP_GRAIN)

        # Beyond its short context, LongRoPE changes the results of short texts too.
        default = min(config.context, config.rope.full.short_context or _LONGEST_DEFAULT_CONTEXT)
        longest = self.max_context or min(default, self.cache_tokens or default)
        layout = CacheLayout.of(decoder.caches, longest)
        page_bytes, most_tokens = layout.page_bytes(kv_dtype), max(tokens, batch)

        def context_bytes(pages: int) -> int:
            context = pages * PAGE_SIZE
            return layout.least_pages(context, most_tokens) * page_bytes + config.rope.table_bytes(context)

        room = int(_FOR_ONE_CONTEXT * free) - states * one_state
        fitting = max(bisect.bisect_right(range(1, pages_for(longest) + 1), room, key=context_bytes), 1) * PAGE_SIZE
        context = longest if self.max_context or self.cache_tokens else min(longest, fitting)

        one_context = layout.most_pages(context, most_tokens)
        pages = layout.groups * pages_for(self.cache_tokens or 0) or min(int(_FOR_THE_CACHE * free), room) // page_bytes
        least = max(layout.least_pages(context, most_tokens), min(one_context, room // page_bytes))
        pages = min(max(pages, least), batch * one_context)

        tokens = min(tokens, pages // layout.groups * PAGE_SIZE) if policy.pads else tokens
        policy = policy._replace(max_batch=batch, step_tokens=max(tokens, batch))
        sharing = [token_bytes(spec, kv_dtype) for spec in decoder.caches if not (spec.window or spec.latent_dim)]
        if sharing and self.prefix_cache and policy.pads:
            policy = policy._replace(shared_pages=layout.windows.count(None) * SHARED_BYTES / (PAGE_SIZE * sharing[0]))
        cost = StepCost.of(decoder, [token_bytes(spec, kv_dtype) for spec in decoder.caches], policy.step_tokens)
        drafter = self._drafter(decoder)
        policy = _with_drafts(policy, drafter, decoder, free)
        return Limits(context, pages, kv_dtype, config.vocabulary, policy, cost, layout, states, drafter)

    def _drafter(self, decoder: Decoder) -> Drafter | None:
        """Only the first rank learns which tokens were accepted, and each would have to commit its recurrent states."""
        return None if decoder.states and decoder.shard.ranks > 1 else self.drafter

    def _kv_dtype(self, decoder: Decoder) -> torch.dtype:
        if self.kv_dtype is None:
            return decoder.dtype
        name, dtype = ("int4", kv.INT4) if self.kv_dtype == "int4" else ("FP8", FP8)
        if decoder.dtype == torch.float32:
            raise InputError(f"dtype: expected bfloat16 or float16 beside an {name} cache, got float32")
        for spec in decoder.caches if dtype == kv.INT4 else ():
            if spec.latent_dim:
                raise InputError("kv_dtype: expected 'fp8' or None for a model with latent attention, got 'int4'")
            if spec.head_dim not in kv.HEAD_DIMS:
                raise InputError(
                    f"kv_dtype: expected 'fp8' or None for heads of {spec.head_dim}, "
                    f"got 'int4', which needs a head dim out of {kv.HEAD_DIMS}"
                )
        return dtype

    def _batch_and_states(self, policy: StepPolicy, vocabulary: int, one_state: int, free: int) -> tuple[int, int]:
        """Beside a batch's states there are spare ones: for checkpoints, and for `LLM.logits`."""
        most = min(policy.max_batch, _most_draws(vocabulary, free))
        if not one_state:
            return self.max_batch or max(most, 1), 0
        fitting = int(_FOR_STATES * free) // one_state
        batch = self.max_batch or max(min(most, fitting * 2 // 3 if self.prefix_cache else fitting - 1), 1)
        spare = max(int(min(fitting - batch, 2 * batch + 2, policy.idle_states)), 2) if self.prefix_cache else 1
        return batch, batch + spare
