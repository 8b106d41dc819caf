"""Starts engines and servers at once, because starting is the cost, and then gives each the machine to itself.

Where they do not all fit the GPU's memory, vLLM's go first. Meanwhile Warploom's rehearse on two layers of their
models, which fills the cache of kernels, so that they start quickly when vLLM's have gone.
"""

import argparse
import contextlib
import dataclasses
import re
import shlex
import signal
import sys
import time
from concurrent import futures
from pathlib import Path

import torch

from benchmarks.side_by_side import models, vllm_settings
from benchmarks.side_by_side.processes import Process

GIB = 2**30
LONGEST_START = 900  # Seconds.
_SPARE = 2 * GIB


def add_options(parser):
    parser.add_argument(
        "--engines", nargs="+", choices=("warploom", *vllm_settings.VARIANTS),
        default=("warploom", *vllm_settings.PEERS),
        help="A variant of vLLM runs only the models that it suits: Humming GPTQ and MXFP4, DeepGEMM blockwise FP8, "
        "and ReplaySSM recurrent layers"
    )
    parser.add_argument("--checkpoints", type=Path, default=models.FOLDER, help="They are kept here for later runs")
    parser.add_argument("--logs", type=Path, help="A folder for the engines' logs. Default: beside the checkpoints")
    parser.add_argument("--vllm-python", default=sys.executable, help="An interpreter that has vLLM")
    parser.add_argument("--vllm-env", nargs="+", type=_variable, default=[], metavar="NAME=VALUE")
    parser.add_argument("--vllm-serve-args", type=shlex.split, default=[], help="More for `vllm serve`, as one string")
    parser.add_argument(
        "--start-seconds", type=float, default=600,
        help="After this time, if half of those that started together are ready, the others are left out"
    )
    parser.add_argument("--memory", type=float, help="GiB to plan with. Default: what the GPU has free")


def _variable(text):
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return text.split("=", 1)


@dataclasses.dataclass(eq=False)
class Job:
    """An engine or a server with its model.

    A subclass has `start(is_warm)`, `measure()`, and the `cache_tokens` and `requests` that it must hold.
    """

    engine: str  # Its name in the results.
    model_name: str
    model: models.Model
    options: argparse.Namespace
    device: str
    process: Process | None = dataclasses.field(default=None, init=False)
    has_failed: bool = dataclasses.field(default=False, init=False)

    def __str__(self):
        return f"{type(self).__name__} {self.engine} {self.model_name}"

    @property
    def is_ours(self):
        return self.engine == "warploom"

    @property
    def memory(self):
        working = (2 if self.is_ours else 3) * GIB  # A CUDA context, graphs and activations.
        return self.model.weight_bytes + self._cache_bytes + working + self.model.wide_activation_bytes

    @property
    def path(self):
        return str(self.options.checkpoints / self.model.checkpoint)

    @property
    def log(self):
        return (self.options.logs or self.options.checkpoints / "logs") / f"{self}.log".lower().replace(" ", "_")

    @property
    def python(self):
        return sys.executable if self.is_ours else self.options.vllm_python

    @property
    def environment(self):
        common = {"TEARDOWN_CUPTI": "0"}  # Attaching it again is not safe beside CUDA graphs.
        if self.device == "cpu":
            common["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        if self.is_ours:
            return common
        return common | vllm_settings.environment(self._variant, self.model) | dict(self.options.vllm_env)

    def vllm_options(self):
        return vllm_settings.options(self._variant, self.model, self._cache_bytes)

    @property
    def _variant(self):
        """A server's name ends with its tokens a step, or its settings."""
        return re.sub(r"(-\d+|\+\w+)$", "", self.engine)

    @property
    def _cache_bytes(self):
        if self.is_ours:
            return self.cache_tokens * self.model.token_bytes + (self.requests + 1) * self.model.state_bytes
        return vllm_settings.cache_bytes(self.model, self.cache_tokens, self.requests)

    def prepare(self):
        """Whatever needs neither the checkpoint nor the device."""

    def write_checkpoint(self):
        models.write(self.model, self.options.checkpoints, self.device)

    def rehearsal(self):
        return dataclasses.replace(self, model_name=f"{self.model_name} rehearsal", model=self.model.shallow())

    def fail(self, error):
        self.has_failed = True
        print(f"{self} FAILED: {error}", self.process.tail() if self.process else "", sep="\n", flush=True)

    def stop(self):
        if self.process:
            self.process.stop()


def report_name(name, options):
    """A race with the plugin leaves the engine's results as they are."""
    return f"plugin_{name}" if vllm_settings.PLUGINS.keys() & options.engines else name


def engines_for(model, options):
    variants = vllm_settings.VARIANTS
    return [name for name in dict.fromkeys(options.engines) if name not in variants or variants[name].suits(model)]


def plan(jobs, memory):
    """Groups of jobs that fit in the memory together."""
    if sum(job.memory for job in jobs) <= memory:
        return [jobs]
    groups = []
    for job in sorted(jobs, key=lambda job: job.is_ours):
        last = groups[-1] if groups else []
        if last and last[0].is_ours == job.is_ours and sum(each.memory for each in [*last, job]) <= memory:
            last.append(job)
        else:
            groups.append([job])
    return groups


def run(jobs, options, device):
    """A job that fails says so, and the others go on. The exit status then tells."""
    if not jobs:
        raise SystemExit("none of these engines runs these models")
    free = torch.cuda.mem_get_info()[0] - _SPARE if device == "cuda" else float("inf")
    with contextlib.ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
        stack.callback(signal.signal, signal.SIGTERM, previous)
        _Run(stack, options, device).all(jobs, options.memory * GIB if options.memory else free)
    if failed := [str(job) for job in jobs if job.has_failed]:
        raise SystemExit(f"failed: {', '.join(failed)}")


class _Run:
    def __init__(self, stack, options, device):
        self._stack, self._options, self._device, self._began = stack, options, device, time.monotonic()
        self._written, self._ready = {}, set()

    def all(self, jobs, memory):
        first, *later = groups = plan(jobs, memory)
        for group in groups:
            self._say(f"{sum(job.memory for job in group) / GIB:.0f} GiB together: {', '.join(map(str, group))}")
        rehearsals = {job: each for group in later for job in group if job.is_ours and (each := job.rehearsal())}
        room = memory - sum(job.memory for job in first)
        at_once = int(room // max(each.memory for each in rehearsals.values())) if rehearsals else 0
        rehearsals = rehearsals if at_once > 0 else {}
        writer, starters, stage = map(self._threads, (1, len(jobs), max(at_once, 1)))
        for job in [*jobs, *rehearsals.values()]:
            self._stack.callback(job.stop)

        for job in first:
            job.prepare()
        # Servers come last, and their checkpoint first: they cannot import while it is written.
        for name, job in {job.model.checkpoint: job for job in reversed(jobs)}.items():
            self._written[name] = writer.submit(self._write, job)
        prepared = [writer.submit(job.prepare) for group in later for job in group]
        starts = {job: stage.submit(self._rehearse, job) for job in rehearsals.values()}
        for group in groups:
            starts |= {job: starters.submit(self._start, job, rehearsals.get(job) in self._ready) for job in group}
            self._wait(group, starts)
            futures.wait(prepared)
            for job in group:
                self._take_turn(job)
        self._say("done")

    def _wait(self, group, starts):
        deadline = time.monotonic() + self._options.start_seconds
        while futures.wait(starts.values(), timeout=0.5).not_done:
            if time.monotonic() > deadline and 2 * len(self._ready.intersection(group)) >= len(group):
                for job in [job for job, start in starts.items() if not (start.done() or start.cancel())]:
                    self._say(f"{job} is late")
                    job.stop()

    def _write(self, job):
        job.write_checkpoint()
        torch.cuda.empty_cache()
        self._say(f"checkpoint {job.model.checkpoint} is written")

    def _start(self, job, is_warm=False):
        try:
            self._written[job.model.checkpoint.partition("/")[0]].result()
            job.start(is_warm)
        except Exception as error:
            job.fail(error)
            job.stop()
        else:
            self._ready.add(job)
            self._say(f"{job} is ready{self._memory_left()}")

    def _rehearse(self, job):
        self._start(job)
        job.stop()

    def _take_turn(self, job):
        if not job.has_failed:
            self._say(f"{job} has its turn")
            try:
                job.measure()
            except Exception as error:
                job.fail(error)
        job.stop()

    def _threads(self, count):
        threads = futures.ThreadPoolExecutor(count)
        self._stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        return threads

    def _memory_left(self):
        return f", and {torch.cuda.mem_get_info()[0] / GIB:.0f} GiB are free" if self._device == "cuda" else ""

    def _say(self, text):
        print(f"[{time.monotonic() - self._began:4.0f} s] {text}", flush=True)
