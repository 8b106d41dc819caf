"""Where a decode step's time goes: operator by operator and kernel by kernel, beside the least that each could take."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity

from warploom.engine.llm import LLM
from warploom.engine.params import SamplingParams
from warploom.engine.request import Inbox
from warploom.ops.attention.call import Call as Attention
from warploom.ops.attention.fused_decode.call import Step
from warploom.ops.delta_rule.call import Mixer
from warploom.ops.gemm.call import Gemm
from warploom.ops.moe.call import Call as Experts
from warploom.runtime import modes
from warploom.runtime.errors import DeviceError, InputError
from warploom.runtime.graph import between_kernels

STEPS = 9  # That are timed. Each figure is their median.
LEAST_TOKENS = STEPS + 4  # To draw, once all requests decode.


class Cost(NamedTuple):
    label: str
    bytes: float
    flops: float = 0.0  # An FP8 one counts as half.


class Line(NamedTuple):
    """All of a step's calls of one operator and shape. Times are in seconds, for one call."""

    cost: Cost
    calls: int
    kernels: list[tuple[str, float]]

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.kernels)

    def limit(self, bandwidth: float, flop_rate: float) -> float:
        return max(self.cost.bytes / bandwidth, self.cost.flops / flop_rate)


def profile_decode(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> list[Line]:
    """In the order in which they first run. Nothing else may use the engine meanwhile."""
    inbox: Inbox = SimpleQueue()
    core = llm.core
    requests, trace = [llm.prepare(prompt, params).request for prompt in prompts], _Trace(llm.device)
    try:
        for request in requests:
            core.submit(request, inbox)
        while not all(request.drawn for request in requests) and core.step():
            pass
        if any(request.limit - len(request.tokens) < LEAST_TOKENS for request in requests):
            raise InputError(
                f"a profile needs {LEAST_TOKENS} steps in which all requests decode: raise --output-tokens"
            )
        core.runner.forget_graphs()
        with modes.setting(modes.tracer, trace):
            core.step()
        (trace.time_kernels if llm.device.type == "cuda" else trace.time_operators)(core.step)
    finally:
        for request in requests:
            request.cancel()
        core.runner.forget_graphs()
    return trace.lines()


def as_table(lines: list[Line], bandwidth: float, flop_rate: float) -> str:
    """In microseconds. The limit is the time of an operator's bytes or of its arithmetic, whichever is longer."""
    whole = sum(line.calls * line.seconds for line in lines)
    least = sum(line.calls * line.limit(bandwidth, flop_rate) for line in lines)
    rows = [f"{'operator':32}{'calls':>6}{'us each':>10}{'limit':>10}{'share':>7}  kernels"]
    for line in lines:
        several = len(line.kernels) > 1
        kernels = ", ".join(name.lstrip("_") + f" {1e6 * seconds:.1f}" * several for name, seconds in line.kernels)
        times = f"{1e6 * line.seconds:10,.1f}{1e6 * line.limit(bandwidth, flop_rate):10,.1f}"
        rows.append(f"{line.cost.label:32}{line.calls:6}{times}{line.calls * line.seconds / whole:7.1%}  {kernels}")
    rows.append(f"{'step':38}{1e6 * whole:10,.1f}{1e6 * least:10,.1f}")
    return "".join(row.rstrip() + "\n" for row in rows)


@dataclass
class _Call:
    cost: Cost
    kernels: list[tuple[str, list[float]]] = field(default_factory=list)


class _Trace:
    """A `Tracer` of the step that records a graph."""
    def __init__(self, device: torch.device) -> None:
        self._on_gpu, self._calls, self._stamps = device.type == "cuda", list[_Call](), list[float]()
        self._open: _Call | None = None

    @property
    def _is_repeat(self) -> bool:
        return self._on_gpu and torch.cuda.is_current_stream_capturing()

    @contextlib.contextmanager
    def operator(self, name: str, args: tuple) -> Iterator[None]:
        if self._is_repeat:
            yield
            return
        self._calls.append(call := _Call(_cost(name, args)))
        self._open = call
        yield
        self._open = None
        if not self._on_gpu:
            call.kernels.append(("", []))
            between_kernels(self._stamp)

    def kernel(self, name: str) -> None:
        if not self._is_repeat:
            if self._open is None:
                self._calls.append(_Call(Cost("to and from the host", 0)))
            self._calls[-1].kernels.append((name, []))

    def time_kernels(self, step: Callable[[], object]) -> None:
        """Kernels overlap, so each is given the time from the end of the one before to its own.

        Gaps do not count: the profiler slows the host, which would widen them.
        """
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(STEPS):
                step()
            torch.cuda.synchronize()
        ours = [kernel for call in self._calls for kernel in call.kernels]
        names = {name for name, _ in ours}
        events = [each for each in profiler.events() if each.device_type == DeviceType.CUDA and each.name in names]
        events.sort(key=lambda each: each.time_range.end)
        if len(events) != STEPS * len(ours):
            raise DeviceError(f"torch.profiler saw {len(events):,} of {STEPS * len(ours):,} kernels")
        before = 0.0
        for (_, times), span in zip(itertools.cycle(ours), (each.time_range for each in events)):
            times.append((span.end - max(span.start, before)) / 1e6)
            before = span.end

    def time_operators(self, step: Callable[[], object]) -> None:
        """The first is given the host's work on the step too."""
        for _ in range(STEPS):
            self._stamps[:] = [time.perf_counter()]
            step()
            for call, (before, end) in zip(self._calls, itertools.pairwise(self._stamps), strict=True):
                call.kernels[0][1].append(end - before)

    def lines(self) -> list[Line]:
        alike: dict[tuple, list[_Call]] = {}
        for call in self._calls:
            alike.setdefault((call.cost.label, *(name for name, _ in call.kernels)), []).append(call)
        lines = []
        for (label, *names), calls in alike.items():
            cost = Cost(label, *map(statistics.fmean, zip(*(call.cost[1:] for call in calls), strict=True)))
            times = [
                statistics.fmean(statistics.median(call.kernels[at][1]) for call in calls) for at in range(len(names))
            ]
            lines.append(Line(cost, len(calls), list(zip(names, times, strict=True))))
        return lines

    def _stamp(self) -> None:
        self._stamps.append(time.perf_counter())


def _cost(name: str, args: tuple) -> Cost:
    """What an operator must read and write at least."""
    call = args[0]
    if isinstance(call, Gemm):
        (rows, size_k), height = call.x.shape, call.weight.shape[1]
        return Cost(f"{name} {size_k} -> {height}", _bytes(call), rows * size_k * height * min(call.x.itemsize, 2))
    if isinstance(call, Experts):
        (experts, width, _), inner = call.down.shape, call.gate_up.shape[1] // 2
        weights = _bytes((call.gate_up, call.down, call.gate_up_scale, call.down_scale))
        read = weights * len(call.topk_ids.unique()) / experts + _bytes((call.x, call.out))
        return Cost(name, read, call.topk_ids.numel() * 3 * width * inner * min(call.x.itemsize, 2))
    if isinstance(call, Step | Attention):
        call = call.attention() if isinstance(call, Step) else call
        assert call.kv_lens is not None
        keys = int(call.kv_lens.clamp(max=call.window).sum())
        cache = _bytes((call.k, call.v, call.k_scale, call.v_scale)) / (call.k.shape[0] * call.k.shape[1])
        return Cost(name, keys * cache + _bytes((call.q, call.out)))
    if isinstance(call, Mixer):
        writes = call.batch - (0 if call.defers is None else int(call.defers.sum()))
        states = (call.batch + writes) * call.state[0].nbytes + call.batch * call.conv_state[0].nbytes
        return Cost(name, states + _bytes((call.q, call.k, call.v, call.z, call.conv_weight, call.out)))
    if name in ("embed", "rope_store_kv"):  # These touch little of their tables,
        return Cost(name, 2 * args[-1].nbytes)
    return Cost(name, _bytes(args[:1] if name == "sample" else args))  # as does this.


def _bytes(values: tuple) -> int:
    return sum(value.nbytes for value in values if isinstance(value, Tensor))
