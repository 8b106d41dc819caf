"""Times whole `generate` calls, on real or random weights, and says how near they come to what memory allows."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warploom.engine.cache_layout import state_bytes, token_bytes
from warploom.engine.llm import LLM
from warploom.engine.params import NEUTRAL, SamplingParams
from warploom.layers.parameter import StoredTensor
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.checkpoints.config_json import decoder_config
from warploom.models.loading import declare
from warploom.ops.gemm import linear
from warploom.runtime.device import free_memory

_PROBE_BYTES = {"cpu": 2**29, "cuda": 2**32}  # Far beyond any cache.
_PROBE_WIDTH = 4096
_PROBE_SIDES = {"cpu": 1024, "cuda": 8192}
# Means and standard deviations. Recurrent heads remember for 3 to 300 tokens, and no expert is preferred by much.
_MOMENTS = {"A_log": (1.0, 0.5), "dt_bias": (-5.0, 1.0), "sinks": (1.0, 1.0), "e_score_correction_bias": (0.0, 0.01)}


def median_seconds(run: Callable[[], object], rounds: int) -> float:
    """`run` must wait for the device. A first call, which compiles and captures, is left out."""
    times = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def random_requests(llm: LLM, batch: int, prompt: int, output: int) -> tuple[list[list[int]], SamplingParams]:
    """With top-p sampling, and none of the checkpoint's settings."""
    prompts = np.random.default_rng(0).integers(llm.core.runner.limits.vocabulary, size=(batch, prompt)).tolist()
    params = SamplingParams(max_tokens=output, temperature=0.7, top_p=0.9, ignore_eos=True)
    return prompts, params.with_defaults(NEUTRAL)


def generate_seconds(llm: LLM, batch: int, prompt: int, output: int, rounds: int) -> float:
    """Of one call on `random_requests`. The prefix cache should be off."""
    prompts, params = random_requests(llm, batch, prompt, output)
    return median_seconds(lambda: llm.generate(prompts, params), rounds)


def decode_bytes(llm: LLM, batch: int, length: float) -> float:
    """What a decode step must read: weights, and the keys and values of requests of this length.

    Of experts, those count that tokens routed at random would reach. Recurrent states are also written, once a period.
    """
    decoder, limits = llm.core.runner.decoder, llm.core.runner.limits
    weights = sum(t.nbytes * (1 - (1 - each.reach)**batch) for each in decoder.parameters for t in each.tensors)
    keys = sum(min(length, spec.window or length) * token_bytes(spec, limits.kv_dtype) for spec in decoder.caches)
    states = sum(state_bytes(spec, decoder.dtype) for spec in decoder.states) * (1 + 1 / limits.policy.state_period)
    return weights + batch * (keys + states)


def read_bandwidth(device: torch.device, dtype: torch.dtype) -> float:
    """Bytes a second, by the faster of torch's sum and our GEMV."""
    size = min(_PROBE_BYTES[device.type], free_memory(device) // 2)
    rows = max(size // (_PROBE_WIDTH * dtype.itemsize), 1)
    matrix = torch.ones((rows, _PROBE_WIDTH), dtype=dtype, device=device)
    reads = (
        lambda: linear(matrix[:1], matrix)[0, 0].item(),
        lambda: matrix.view(torch.float32).sum().item(),
    )
    return matrix.nbytes / min(median_seconds(read, rounds=9) for read in reads)


def flop_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of our GEMM on large matrices."""
    side = _PROBE_SIDES[device.type]
    matrix = torch.randn((side, side), dtype=dtype, device=device)
    return 2 * side**3 / median_seconds(lambda: linear(matrix, matrix)[0, 0].item(), rounds=5)


def random_checkpoint(settings: dict[str, Any], device: torch.device, source: str) -> Checkpoint:
    """A model's shape with no download. `settings` is a config.json. Each bfloat16 tensor is made as it is read."""
    empty = Checkpoint(source, *decoder_config(settings), {}, frozenset(), tokenizer=source)
    parts = [
        (name, part.whole, each.offset) for each in declare(empty)[0].parameters for name, part in each.parts.items()
    ]
    tensors = {
        name: StoredTensor(shape, torch.bfloat16, functools.partial(_make, name, shape, offset, device, at))
        for at, (name, shape, offset) in enumerate(parts)
    }
    return dataclasses.replace(empty, tensors=tensors)


def _make(name: str, shape: tuple[int, ...], offset: float, device: torch.device, seed: int) -> Tensor:
    """Scaled so that activations stay near 1, however deep the model is. Loading will add `offset`."""
    mean, deviation = _MOMENTS.get(name.rpartition(".")[2], (float("norm" in name), shape[-1]**-0.5))
    tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
    return tensor.normal_(mean - offset, deviation, generator=torch.Generator(device).manual_seed(seed))
