"""Whole `generate` calls. Name the parts to run; by default all that the device has.

peer: one sequence against transformers. On the CPU, SmolLM2-135M in bf16 against float32. On a GPU,
XingLing's shape against transformers compiled, with a static cache, in a CUDA graph. Ours samples
with a penalty, a temperature and top-p; the peer only takes the best token.

The others need a GPU, and have random weights. xingling: that shape's decode, and its prefill of
768 tokens. 8b, 8b-int8, 8b-int4, 8b-fp8: decode at Llama-3.1-8B's shape. batch: that shape with 256
requests of 512 tokens in and 256 out.

profile: a decode step of that shape in FP8, operator by operator, as `warploom bench --profile` has it.

start: the seconds from the launch of a process to its first answer, from a checkpoint on disk: with
an empty cache of kernels, and again with the cache that this left. It runs on the CPU too, if named.

Decode is the time of a request for many tokens less that of a request for one, after a prompt of
256. "whole call" counts the prompt's time too.
"""

import argparse
import functools
import gc
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

import warploom
from benchmarks import timer
from benchmarks.report import Report, check
from benchmarks.shapes import LLAMA_8B, XINGLING
from benchmarks.side_by_side import models
from benchmarks.side_by_side.processes import WorkerProcess
from warploom.engine import benchmark
from warploom.engine.benchmark import random_checkpoint
from warploom.engine.profile import profile_decode

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, STEPS = list(range(1000, 1256)), 128
PARTS = ("peer", "xingling", "8b", "batch", "8b-int8", "8b-int4", "8b-fp8", "profile", "start")


def ours(llm):
    def request(steps):
        params = warploom.SamplingParams(
            max_tokens=1 + steps, temperature=0.7, top_p=0.9, repetition_penalty=1.1, ignore_eos=True
        )
        llm.generate([PROMPT], params)

    return request


def next_token(model, ids, cache):
    return model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)


def eager(model):
    def request(steps):
        ids, cache = torch.tensor([PROMPT]), DynamicCache()
        for _ in range(1 + steps):
            ids = next_token(model, ids, cache)

    return request


def compiled(model):
    prompt, cache = torch.tensor([PROMPT], device="cuda"), StaticCache(model.config, 768)
    token, step = next_token(model, prompt, cache), torch.compile(next_token, fullgraph=True)
    step(model, token, cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        token.copy_(step(model, token, cache))

    def request(steps):
        cache.reset()
        token.copy_(next_token(model, prompt, cache))
        for _ in range(steps):
            graph.replay()

    return request


def speeds(report, requests, note=""):
    runs = {
        (name, steps): lambda request=request, steps=steps: request(steps)
        for name, request in requests.items()
        for steps in (0, STEPS)
    }
    times = timer.seconds(runs, report.device, rounds=5, rest=0.05)
    report.add(f"prefill{note}", {name: len(PROMPT) / times[name, 0] for name in requests})
    report.add(f"decode{note}", {name: STEPS / (times[name, STEPS] - times[name, 0]) for name in requests})


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def on_cpu(report):
    warploom.silu_mul(torch.zeros(1, 2))  # Imports Numba and LLVM.
    before = resident()
    llm = warploom.LLM(SMOLLM2, "cpu", prefix_cache=False, draft=None)
    ours(llm)(STEPS)
    grown = resident() - before

    peer = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    config = peer.config
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2
    beyond_cache = grown - (len(PROMPT) + STEPS) * token_bytes
    expected = peer(torch.tensor([PROMPT])).logits[0]
    check("LLM.logits", llm.logits(PROMPT).softmax(-1).sqrt(), expected.softmax(-1).sqrt(), 0.15)
    speeds(report, {"warploom": ours(llm), "transformers": eager(peer)})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            speeds(report, {"warploom": ours(llm)}, ", beside a busy process")
        finally:
            neighbour.kill()
    report.add("resident memory / weights", {"warploom": beyond_cache / peer.num_parameters() / 2})


def on_gpu(report):
    with torch.device("cuda"):
        peer = AutoModelForCausalLM.from_config(XINGLING, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        llm = warploom.LLM(folder, "cuda", prefix_cache=False, draft=None)
    expected = peer(torch.tensor([PROMPT], device="cuda")).logits[0]
    check("LLM.logits", llm.logits(PROMPT), expected, 0.05)
    speeds(report, {"warploom": ours(llm), "transformers": compiled(peer)})


def random_llm(config, device, **options):
    gc.collect()  # The model before may still hold its memory.
    checkpoint = random_checkpoint(config.to_dict(), torch.device(device), "random weights")
    return warploom.LLM(checkpoint, device, **{"prefix_cache": False, "draft": None} | options)


def check_steps(llm, batch=1):
    """What prefill and decode find likeliest, against one pass of the reference backend."""
    prompts = [PROMPT[at:] for at in range(batch)]
    answer = llm.generate(prompts, warploom.SamplingParams(max_tokens=4, logprobs=8))[-1]
    with warploom.backend("reference"):
        rows = llm.logits(prompts[-1] + answer.token_ids[:-1])[-4:].log_softmax(1).cpu()
    for report, row in zip(answer.logprobs, rows, strict=True):
        even = -math.log(len(row))
        check("generate", torch.tensor([*report.values()]) - even, row[[*report]] - even, 0.1)


@functools.cache
def read_ceiling():
    """Bytes a second."""
    from benchmarks import ceiling

    halves = torch.ones((2, 2**29), dtype=torch.uint8, device="cuda")
    times = timer.microseconds({"read": ceiling.read}, [{"a": halves[0], "b": halves[1]}], "cuda")
    return 1e6 * halves.nbytes / times["read"]


def decode(report, llm, output=256):
    check_steps(llm)
    first, whole = (benchmark.generate_seconds(llm, 1, len(PROMPT), n, 3) for n in (1, output))
    most = read_ceiling() / benchmark.decode_bytes(llm, 1, len(PROMPT) + output / 2)
    rates = {"decode": (output - 1) / (whole - first), "whole call": output / whole}
    for case, rate in rates.items():
        report.add(case, {"warploom": rate, "read ceiling": most, "share": rate / most})


def profile(report):
    """A row has all of a step's calls of one operator, or of any product of one shape."""
    llm = random_llm(LLAMA_8B, report.device, quantize="fp8", max_batch=128, cache_tokens=128 * 384)
    check_steps(llm, batch=6)
    rates = read_ceiling(), benchmark.flop_rate(llm.device, llm.dtype)
    for batch in (1, 4, 16, 64, 128):
        prompts, _ = benchmark.random_requests(llm, batch, len(PROMPT), 1)
        rows, whole = {}, Counter()
        for line in profile_decode(llm, prompts, warploom.SamplingParams(max_tokens=64, temperature=0,
                                                                         ignore_eos=True)):
            figures = {"warploom": 1e6 * line.calls * line.seconds, "limit": 1e6 * line.calls * line.limit(*rates)}
            rows.setdefault(re.sub(r"^\w+ (?=\d+ ->)", "", line.cost.label), Counter()).update(figures)
            whole.update(figures)
        for label, figures in (rows | {"step": whole}).items():
            report.add(f"{label}: {batch}", figures)


def start(report, name, folder):
    model = models.MODELS[name]
    models.write(model, folder, report.device)
    settings = {
        "path": str(folder / model.checkpoint), "device": report.device, "quantize": model.quantize, "context": 1024,
        "batches": [16], "cache_tokens": 16 * 1024
    }
    with tempfile.TemporaryDirectory() as cache:
        environment = {"TRITON_CACHE_DIR": cache, "NUMBA_CACHE_DIR": cache}
        for case in ("cold", "warm"):
            log = Path(cache, "log")
            process = WorkerProcess(sys.executable, "benchmarks.side_by_side.warploom_engine", log, environment)
            try:
                seconds, facts = process.call("start", model.shape.vocab_size, settings, seconds=600)
            except (RuntimeError, TimeoutError) as error:
                raise SystemExit(f"the {case} start failed: {error}\n{process.tail()}") from None
            finally:
                process.stop()
            report.add(f"{name}: {case}", {"seconds": seconds, **facts})


def run(part, report, options):
    if part == "start":
        start(report, options.start_model, options.checkpoints)
    elif part == "profile":
        profile(report)
    elif part == "peer":
        (on_cpu if report.device == "cpu" else on_gpu)(report)
    elif part == "xingling":
        decode(report, llm := random_llm(XINGLING, report.device, max_batch=1))
        report.add("prefill, 768 tokens", {"warploom": 768 / benchmark.generate_seconds(llm, 1, 768, 1, 9)})
    elif part == "batch":
        llm = random_llm(LLAMA_8B, report.device, max_batch=256, cache_tokens=256 * 768)
        check_steps(llm, batch=6)
        seconds = benchmark.generate_seconds(llm, 256, 512, 256, rounds=1)
        report.add("256 x 512 in, 256 out: output", {"warploom": 256 * 256 / seconds})
    else:
        quantize = part.partition("-")[2] or None
        decode(report, random_llm(LLAMA_8B, report.device, quantize=quantize, max_batch=1))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS)
    parser.add_argument("--start-model", choices=models.MODELS, default="8b-fp8")
    parser.add_argument("--checkpoints", type=Path, default=models.FOLDER, help="Where `start` keeps its checkpoint")
    options = parser.parse_known_args()[0]
    asked = options.parts
    for part in asked or PARTS:
        unit = {"start": "seconds", "profile": "us"}.get(part, "tokens a second")
        report = Report("engine" if part == "peer" else f"engine_{part}", __doc__, unit, [parser])
        if report.device == "cpu" and part not in ("peer", "start"):
            raise SystemExit(f"{part} needs a GPU")
        run(part, report, options)
        if report.device == "cpu" and not asked:
            break


if __name__ == "__main__":
    main()
