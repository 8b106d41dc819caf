"""One client against `warploom serve` and `vllm serve`, over loopback, on the same random checkpoint.

Requests arrive at random times (Poisson, given their count), with lognormal lengths: prompts near 512 tokens and
answers near 128 on average. They stream, greedy, with no prefix cache. The first quarter of a load's time fills the
server, and does not count. A server holds a load if 99% of the gaps between a stream's chunks are under 25 ms and its
queue does not grow. Loads rise until the queue grows, and bisection then narrows down the highest that is held.

vLLM's max-num-batched-tokens bounds how long a prompt holds up the streams, and its steps up to that size all have
CUDA graphs. Several values may race. It has its front end in Rust, where that is installed.
"""

import argparse
import dataclasses
import itertools
import math
import random
import statistics
import time

import numpy as np

from benchmarks.publish.engines import GAP_MS
from benchmarks.report import Report
from benchmarks.shapes import WORDS
from benchmarks.side_by_side import schedule, servers
from benchmarks.side_by_side.models import MODELS
from benchmarks.stream_client import stream_all

PROMPTS, ANSWERS = (512, 0.7, 16, 2048), (128, 0.5, 8, 384)  # Mean, sigma, least, most.
MAX_BATCH, CACHE_TOKENS = 256, 112 * 1024
FILLING = 0.25  # Of a load's time.
GROWTH = 0.05  # The queue grows if the wait for a first token rises by this share of a load's time.
DRAIN_SECONDS = {"cuda": 30, "cpu": 600}


def add_options(parser):
    parser.add_argument("--online-model", choices=MODELS, default="8b-fp8")
    parser.add_argument("--loads", nargs="+", type=_positive, default=[20, 40, 60, 80, 100], help="Requests a second")
    parser.add_argument("--load-seconds", type=_positive, default=4, help="For how long each load's requests arrive")
    parser.add_argument("--bisections", type=int, default=2)
    parser.add_argument("--vllm-batched-tokens", nargs="+", type=int, default=[1024], help="A server for each")


def _positive(text):
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text}")
    return float(text)


def lengths(count, draw, mean, sigma, least, most):
    """A lognormal's quantiles in random order, so that a short run has the right mean too."""
    normal = statistics.NormalDist(math.log(mean) - sigma**2 / 2, sigma)
    found = [min(max(round(math.exp(normal.inv_cdf((at + 0.5) / count))), least), most) for at in range(count)]
    return draw.sample(found, count)


def workload(load, seconds):
    """Bodies and their times of arrival: the same for every server."""
    draw, count = random.Random(0), max(round(load * seconds), 4)
    sizes = zip(lengths(count, draw, *PROMPTS), lengths(count, draw, *ANSWERS), strict=True)
    return [_body(draw, *each) for each in sizes], sorted(draw.uniform(0, seconds) for _ in range(count))


def _body(draw, words, tokens):
    prompt = " ".join(f"w{index}" for index in draw.choices(range(len(WORDS), 4096), k=words))
    return {"model": servers.NAME, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def figures(streams, seconds):
    """Times are in ms. Gaps and throughput count while requests arrive, and each word of text is a token."""
    start = FILLING * seconds
    waits = [stream.times[0] - stream.due for stream in streams]
    counted = waits[int(FILLING * len(waits)):]
    pairs = (pair for stream in streams for pair in itertools.pairwise(stream.times))
    gaps = [after - before for before, after in pairs if start <= after and before <= seconds]
    if not gaps:
        raise RuntimeError("no stream had two chunks while requests arrived")
    pieces = (piece for stream in streams for piece in zip(stream.times, stream.texts, strict=True))
    tokens = [len(text.split()) for at, text in pieces if start <= at <= seconds]
    quarter = len(waits) // 4
    grows = statistics.median(waits[-quarter:]) - statistics.median(waits[:quarter]) > GROWTH * seconds
    found = {"tokens a second": sum(tokens) / (seconds - start), "tokens a chunk": sum(tokens) / max(len(tokens), 1)}
    for name, values in (("TTFT", counted), ("gap", gaps)):
        found |= {f"{name} p{rank}": 1e3 * np.percentile(values, rank) for rank in (50, 99)}
    found["client's delay"] = 1e3 * max(stream.sent - stream.due for stream in streams)
    return found | {"queue grows": grows, "holds": found["gap p99"] < GAP_MS and not grows}


def sweep(measure, loads, bisections):
    """The highest load that holds, as all lower ones do, or 0. And the next that was tried, or None."""
    held, failed = 0, None
    for load in sorted(set(loads)):
        found = measure(load)
        if failed is None:
            held, failed = (load, None) if found["holds"] else (held, load)
        if found["queue grows"]:
            break
    for _ in range(bisections if failed else 0):
        load = (held + failed) / 2
        held, failed = (load, failed) if measure(load)["holds"] else (held, load)
    return held, failed


@dataclasses.dataclass(eq=False)
class Server(servers.Server):
    batched_tokens: int | None = None
    cache_tokens, requests = CACHE_TOKENS, MAX_BATCH

    @property
    def context(self):
        return PROMPTS[-1] + ANSWERS[-1] + 64

    def own_options(self):
        if self.is_ours:
            return {"no_prefix_cache": True, "draft": "none", "max_batch": MAX_BATCH}
        return {
            "no_enable_prefix_caching": True, "max_num_seqs": MAX_BATCH, "max_num_batched_tokens": self.batched_tokens,
            "compilation_config": {"max_prefill_cudagraph_capture_tokens": self.batched_tokens}
        }

    def warm_up(self):
        stream_all(self.port, [_body(random.Random(0), 256, 2)], timeout=schedule.LONGEST_START)
        answered = time.time()
        self._stream(*workload(32, 0.5), schedule.LONGEST_START)
        return answered

    def measure(self):
        held, failed = sweep(self._measure_load, self.options.loads, self.options.bisections)
        self.add("load held", {"load": held} | ({"next tried": failed} if failed else {}))

    def _measure_load(self, load):
        seconds = self.options.load_seconds
        found = figures(self._stream(*workload(load, seconds), seconds + DRAIN_SECONDS[self.device]), seconds)
        self.add(f"{load:g} requests a second", {"load": load, **found})
        return found

    def _stream(self, bodies, arrivals, timeout):
        streams = stream_all(self.port, bodies, arrivals, timeout)
        for body, stream in zip(bodies, streams, strict=True):
            if (words := len("".join(stream.texts).split())) != body["max_tokens"]:
                raise RuntimeError(f"a stream of {body['max_tokens']} tokens has the text of {words}")
        return streams


def jobs(options, report):
    name, found = options.online_model, []
    for engine in schedule.engines_for(MODELS[name], options):
        for tokens in [None] if engine == "warploom" else dict.fromkeys(options.vllm_batched_tokens):
            label = f"{engine}-{tokens}" if tokens else engine
            found.append(Server(label, name, MODELS[name], options, report.device, report, tokens))
    return found


def report_for(parser):
    return Report(schedule.report_name("online", parser.parse_known_args()[0]), __doc__, "ms", [parser])


def main():
    parser = argparse.ArgumentParser(add_help=False)
    schedule.add_options(parser)
    add_options(parser)
    report, options = report_for(parser), parser.parse_known_args()[0]
    schedule.run(jobs(options, report), options, report.device)


if __name__ == "__main__":
    main()
