"""Whole `generate` calls on 1, 2, 4 and 8 ranks, as far as the host has GPUs or threads.

On GPUs the model has Llama-3.1-8B's shape, and runs with NCCL alone and with the fused all-reduce.
On the CPU it has two layers. Weights are random. Each job must first give one rank's logits.
"""

import contextlib
import gc
import os

import torch

import warploom
from benchmarks.engine import LLAMA_8B, PROMPT
from benchmarks.report import Report, check
from warploom.engine import benchmark
from warploom.engine.benchmark import random_checkpoint

SMALLER = {"num_hidden_layers": 2, "vocab_size": 32_000}
BATCHES, OUTPUT, ROUNDS = {"cuda": (1, 32), "cpu": (1,)}, 65, 3


def tokens_a_second(llm, batch):
    prefill = benchmark.generate_seconds(llm, batch, len(PROMPT), 1, ROUNDS)
    whole = benchmark.generate_seconds(llm, batch, len(PROMPT), OUTPUT, ROUNDS)
    return {
        f"prefill x{batch}": batch * len(PROMPT) / prefill,
        f"decode x{batch}": batch * (OUTPUT - 1) / (whole - prefill),
    }


def main():
    report = Report("parallel", __doc__, unit="tokens/s")
    on_gpus, batches = report.device == "cuda", BATCHES[report.device]
    settings = LLAMA_8B.to_dict() | ({} if on_gpus else SMALLER)
    model = random_checkpoint(settings, torch.device(report.device), "random weights")
    most = torch.cuda.device_count() if on_gpus else torch.get_num_threads()
    kinds = ("nccl", "fused") if on_gpus else ("gloo",)
    expected = None
    for ranks, kind in [(1, kinds[0]), *((n, k) for n in (2, 4, 8) if n <= most for k in kinds)]:
        os.environ["WARPLOOM_COLLECTIVES"] = kind
        case = f"{ranks} ranks, {kind}" if ranks > 1 else "1 rank"
        options = {"max_batch": max(batches), "prefix_cache": False, "tensor_parallel": ranks}
        with contextlib.closing(warploom.LLM(model, report.device, draft=None, **options)) as llm:
            logits = llm.logits(PROMPT[:32])  # Few enough for the fused kernel.
            expected = logits if expected is None else expected
            check(case, logits, expected, 0.1)
            report.add(case, {k: v for n in batches for k, v in tokens_a_second(llm, n).items()})
        del llm
        gc.collect()


if __name__ == "__main__":
    main()
