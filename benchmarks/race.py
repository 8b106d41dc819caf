"""A race of our kernels with peers that may be missing or broken, over cases that are too many for `timer.ROUNDS`.

Every result is checked before it is timed. A wrong one of ours stops the run. Any other failure is reported, and leaves
that contender out of that case.
"""

import argparse
import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from benchmarks import timer, vllm_kernels
from benchmarks.report import Report, check

# What an H200 reaches in a microsecond: bytes read, and floating-point operations.
READ, BF16_RATE, FP8_RATE = 4.5e6, 800e6, 1530e6

_ROUNDS, _REST = 5, 0.003
_MOST_COPIES, _MOST_CALLS = 32, 64
_BURST = 400  # Microseconds at the limit. Launching the graph adds about 3.


class Contender(NamedTuple):
    """A call is `function(*inputs, *copy)`, with the inputs of a case."""

    functions: Sequence[Callable]  # Ways to make the call, of which the fastest counts.
    copies: Sequence[tuple]  # Calls go round them.
    exact: Callable  # From the inputs, the float32 result for the first copy.
    limit: float  # In microseconds.


def limit(size, flops, rate=BF16_RATE):
    return max(size / READ, flops / rate)


def main(name, description, parts, contenders):
    """Reads the command line, and calls each chosen one of `parts` with a `Race`, which has its own file of results."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--only", nargs="+", choices=contenders, default=contenders, help="contenders to run")
    parser.add_argument("--without", nargs="+", choices=contenders, default=[], help="contenders to leave out")
    parser.add_argument("--warm", action="store_true", help="only compile, to fill the caches for a timed run")
    options, failures = parser.parse_known_args()[0], []
    for part in options.parts:
        report = Report(f"{name}_{part}", description, parents=[parser], peers=vllm_kernels.PACKAGES)
        race = Race(report, {*options.only} - {*options.without}, options.warm)
        with torch.no_grad():
            parts[part](race)
        failures += race.our_failures
    if failures:
        raise SystemExit(f"Warploom failed in: {'; '.join(failures)}")


class Race:
    def __init__(self, report, names, warm):
        self.report, self.device, self.our_failures = report, report.device, []
        self._names, self._warm, self._speedups = names, warm, {}

    def copies(self, size):
        """How many of so many bytes outrun the caches."""
        return 1 if self._warm else min(math.ceil(timer.COLD_BYTES / size), _MOST_COPIES)

    def prepare(self, case, makers):
        """What each function of a dict returns, for the contenders that were asked for and do not fail."""
        made = {}
        for name, make in makers.items():
            if name in self._names:
                with self._attempt(case, name):
                    made[name] = make()
        return made

    def run(self, case, span, contenders, inputs, tolerance, ours=("warploom",)):
        """Adds a row. `ours` names the contenders that the peers race, and `span` the summary that the case is in."""
        bursts, counts = {}, {}
        for name, contender in contenders.items():
            with self._attempt(case, name):
                bursts[name], counts[name] = self._fastest(case, name, contender, inputs, tolerance)
        if self._warm or not bursts:
            return
        seconds = timer.burst_seconds(bursts, self.device, _ROUNDS, _REST)
        times = {name: 1e6 * seconds[name] / counts[name] for name in bursts}
        limits = {f"{name} limit": contenders[name].limit for name in times if name not in vllm_kernels.NAMES}
        self.report.add(case, times | limits)
        peers = [times[name] for name in vllm_kernels.NAMES if name in times]
        for name in ours:
            if peers and name in times:
                summary = span if name == ours[0] else f"{span} with {name}"
                self._speedups.setdefault(summary, []).append(min(peers) / times[name])
        bursts.clear()
        torch.cuda.empty_cache()  # Each graph had memory of its own.

    def summarize(self):
        for span, speedups in self._speedups.items():
            figures = {"geometric mean": statistics.geometric_mean(speedups), "lowest": min(speedups)}
            self.report.add(f"best peer's time over ours, {span}", figures | {"cases": len(speedups)})

    def _fastest(self, case, name, contender, inputs, tolerance):
        """A burst of the contender's fastest function that is right, and its count of calls."""
        functions, copies, exact, least = contender
        if self._warm:
            functions[0](*inputs, *copies[0])
            self._synchronize()
            return None, 0
        copies = [*copies] * max(min(math.ceil(_BURST / least / len(copies)), _MOST_CALLS // len(copies)), 1)
        expected, bursts, errors = exact(*inputs), {}, []
        for function in functions:
            try:
                check(f"{case}: {name}", function(*inputs, *copies[0]), expected, tolerance)
                calls = [functools.partial(function, *inputs, *copy) for copy in copies]
                bursts[function] = timer.burst_of(calls, self.device)
            except (Exception, SystemExit) as error:
                if len(functions) == 1:
                    raise
                errors.append(repr(error))
                self._clear_error()
        if not bursts:
            raise RuntimeError(errors[0])
        if errors:
            print(f"{case}: {name} goes on without {len(errors)} of its schedules: {errors[0]:.300}", flush=True)
        # This replays even a lone burst, so that a graph that fails does so here.
        seconds = timer.burst_seconds(bursts, self.device, rounds=1, rest=0.001)
        return bursts[min(seconds, key=seconds.get)], len(copies)

    @contextlib.contextmanager
    def _attempt(self, case, name):
        is_peer = name in vllm_kernels.NAMES
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and not is_peer:  # From `check`.
                raise
            print(f"{case}: {name} is left out: {error!r:.400}", flush=True)
            self.our_failures += [] if is_peer else [f"{case}: {name}"]
            self._clear_error()

    def _clear_error(self):
        """After a launch that failed, torch's next one would raise that error."""
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self.device)
            self._synchronize()

    def _synchronize(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
