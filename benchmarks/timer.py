"""The one timer. Contenders take turns, so that heat and neighbours hit them all alike."""

import functools
import statistics
import time

import torch

ROUNDS = 11
COLD_BYTES = 200 * 2**20  # Four times a Hopper's L2.
_HEAD_START = 500_000  # GPU cycles before a burst, in which the host launches its graph.


def seconds(contenders, device, rounds=ROUNDS, rest=0.0, head_start=0):
    """The median time of each function in a dict. On a GPU that is the time between two events."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, function in contenders.items():
            time.sleep(rest)
            times[name].append(_once(function, device, head_start))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def _once(function, device, head_start):
    if device == "cpu":
        start = time.perf_counter()
        function()
        return time.perf_counter() - start
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(head_start)
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def cold_inputs(make, most=64):
    """Enough results of `make()`, a dict of arguments, that going round them outruns the caches."""
    first = make()
    size = sum(value.nbytes for value in first.values() if isinstance(value, torch.Tensor))
    return [first, *(make() for _ in range(min(most, -(-COLD_BYTES // size)) - 1))]


def microseconds(contenders, inputs, device):
    """The time of one call of each function, going round `inputs`.

    On a GPU the calls are captured back to back in a CUDA graph, which leaves the host out. A
    burst lasts about a millisecond and a rest follows it, so that the card holds its clock.
    """
    def burst(function, laps):
        def calls():
            for arguments in inputs * laps:
                function(**arguments)

        return calls if device == "cpu" else _captured(calls)

    rough = seconds({name: burst(f, 1) for name, f in contenders.items()}, device, rounds=1)
    laps = {name: max(1, min(int(1e-3 / lap), 256 // len(inputs))) for name, lap in rough.items()}
    bursts = {name: burst(function, laps[name]) for name, function in contenders.items()}
    times = burst_seconds(bursts, device, ROUNDS, rest=0.005)
    return {name: 1e6 * times[name] / (laps[name] * len(inputs)) for name in contenders}


def burst_of(calls, device):
    """A function that makes these calls, which have run before.

    Unlike `torch.cuda.graph`, this leaves the allocator's cache alone, which counts when there are thousands of bursts.
    """
    def run():
        for call in calls:
            call()

    if device == "cpu":
        return run
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        try:
            run()
        finally:
            graph.capture_end()
    return graph.replay


def burst_seconds(bursts, device, rounds, rest):
    return seconds(bursts, device, rounds, rest, _HEAD_START)


@functools.cache
def _capture_stream():
    return torch.cuda.Stream()


def _captured(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay
