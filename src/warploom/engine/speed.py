"""Times whole `generate` calls, and says how near they come to what memory allows."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from warploom.engine.limits import token_bytes
from warploom.engine.llm import LLM
from warploom.engine.params import NEUTRAL, SamplingParams
from warploom.ops.linear import linear
from warploom.runtime.device import free_memory

_PROBE_BYTES = {"cpu": 2**29, "cuda": 2**32}  # Far beyond any cache.
_PROBE_WIDTH = 4096


def median_seconds(run: Callable[[], object], rounds: int) -> float:
    """`run` must wait for the device. A first call, which compiles and captures, is left out."""
    times = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def generate_seconds(llm: LLM, batch: int, prompt: int, output: int, rounds: int) -> float:
    """Of one call on random prompts, with top-p sampling. The prefix cache should be off."""
    vocabulary = llm.batcher.runner.limits.vocabulary
    prompts = np.random.default_rng(0).integers(vocabulary, size=(batch, prompt)).tolist()
    params = SamplingParams(max_tokens=output, temperature=0.7, top_p=0.9, ignore_eos=True)
    params = params.with_defaults(NEUTRAL)  # Not the checkpoint's.
    return median_seconds(lambda: llm.generate(prompts, params), rounds)


def decode_bytes(llm: LLM, batch: int, length: float) -> float:
    """What a decode step must read: weights, and the keys and values of requests of this length.

    Of experts, those count that tokens routed at random would reach.
    """
    decoder, limits = llm.batcher.runner.decoder, llm.batcher.runner.limits
    config, sizes = decoder.config, {name: w.nbytes for name, w in decoder.weights.items()}
    if "head" in sizes:
        del sizes["embedding"]
    idle = (1 - config.experts.per_token / config.experts.count) ** batch if config.experts else 0
    weights = sum(size * (1 - idle * ("experts_" in name)) for name, size in sizes.items())
    keys = statistics.mean(min(length, window or length) for window in config.windows)
    return weights + batch * keys * token_bytes(decoder, limits.kv_dtype)


def read_bandwidth(device: torch.device, dtype: torch.dtype) -> float:
    """Bytes a second, by the faster of torch's sum and our matrix-vector product."""
    size = min(_PROBE_BYTES[device.type], free_memory(device) // 2)
    rows = max(size // (_PROBE_WIDTH * dtype.itemsize), 1)
    matrix = torch.ones((rows, _PROBE_WIDTH), dtype=dtype, device=device)
    reads = (
        lambda: linear(matrix[:1], matrix)[0, 0].item(),
        lambda: matrix.view(torch.float32).sum().item(),
    )
    return matrix.nbytes / min(median_seconds(read, rounds=9) for read in reads)
