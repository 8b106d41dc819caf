"""Sends `warploom serve` many mixed requests, and fails unless it loses none, leaks no page and keeps memory flat.

They have tools, schemas, regular expressions, drafts, several choices and shared prefixes; some are refused, and 15% of
the clients disconnect. The model is tiny and random, and its cache of 48 pages is far too small for its batch of 64.
They come in rounds, from few clients or from many. After each, the server must be idle and hold no page. Memory is flat
if neither the processes nor their tensors on the GPU grow by more than 8 MiB over the second half of the rounds.
"""

import argparse
import collections
import dataclasses
import itertools
import random
import time
from pathlib import Path

import psutil

from benchmarks import soak_requests
from benchmarks.report import Report
from benchmarks.side_by_side import chat_models, schedule, servers
from benchmarks.side_by_side.models import MODELS
from benchmarks.stream_client import post_all

CLIENTS = 96, 8, 32, 16  # Of the rounds in turn. Only small batches take drafts.
MOST_GROWTH = 8  # MiB.
_MIB = 2**20
_EXERCISED = "steps", "preemptions", "reused_tokens", "drafted_tokens", "accepted_tokens"


def add_options(parser):
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)


@dataclasses.dataclass(eq=False)
class Soak(servers.Server):
    context, cache_tokens, requests = soak_requests.CONTEXT, 3072, 64

    @property
    def path(self):
        return str(self.options.checkpoints / "chat" / "soak")

    def own_options(self):
        return {"max_batch": self.requests, "http_process": True}

    def start(self, is_warm):
        tokenizer = chat_models.small_tokenizer(self.model.shape.vocab_size)
        chat_models.link(self.options.checkpoints / self.model.checkpoint, tokenizer, Path(self.path))
        super().start(is_warm)

    def warm_up(self):
        return time.time()  # The first rounds do it.

    def measure(self):
        options, began = self.options, time.monotonic()
        mix = soak_requests.Mix(random.Random(options.seed), self.model.shape.vocab_size)
        kinds, faults, memory = collections.Counter(), [], [self._memory(self.metrics())]
        for number, clients in zip(range(options.rounds), itertools.cycle(CLIENTS)):
            cases = [mix.case() for _ in range(number, options.requests, options.rounds)]
            kinds.update(case.kind for case in cases)
            faults += self._run(cases, clients)
            memory.append(self._memory(metrics := self._when_idle()))
            so_far = {"requests": kinds.total(), "seconds": time.monotonic() - began, "faults": len(faults)}
            self.add(f"round {number + 1}", {"clients": clients, **so_far, **memory[-1]})

        growth = {name: value - memory[len(memory) // 2][name] for name, value in memory[-1].items()}
        counters = {name.replace("_", " "): metrics[f"{name}_total"] for name in _EXERCISED}
        faults += self._miscounted(metrics, kinds)
        faults += [f"the run had no {name}" for name, count in counters.items() if not count]
        faults += [f"{name} grew by {value:.1f}" for name, value in growth.items() if value > MOST_GROWTH]
        faults += ["the server logged an exception"] * ("Traceback" in self.log.read_text(errors="replace"))
        self.add("mix", kinds)
        self.add(
            "soak", counters | {f"growth, {name}": value
                                for name, value in growth.items()} | {"faults": len(faults)}
        )
        if faults:
            raise RuntimeError("\n".join([f"{len(faults)} faults. The first:", *faults[:20]]))

    def _run(self, cases, clients):
        sessions = [cases[first::clients] for first in range(min(clients, len(cases)))]
        replies = post_all(self.port, [[case.post for case in session] for session in sessions])
        for case, (_, reads) in zip(itertools.chain(*sessions), itertools.chain(*replies), strict=True):
            try:
                if case.check:
                    case.check(soak_requests.Reply.of(reads))
            except soak_requests.Fault as fault:
                yield f"{case.kind}: {fault}"

    def _when_idle(self):
        """The metrics. Requests whose clients have just left take a moment to go."""
        names, deadline = ("requests_running", "requests_waiting", "cache_pages_used"), time.monotonic() + 20
        before = None
        while (metrics := self.metrics()) != before or any(metrics[name] for name in names):
            if time.monotonic() > deadline:
                raise RuntimeError(f"with no client it has {', '.join(f'{name} {metrics[name]:g}' for name in names)}")
            before = metrics
            time.sleep(0.05)
        return metrics

    def _memory(self, metrics):
        engine = psutil.Process(self.process.pid)
        used = [process.memory_info() for process in (engine, *engine.children())]
        own = sum(each.rss - getattr(each, "shared", 0) for each in used)  # Libraries' pages could hide a leak.
        return {"process MiB": own / _MIB, "GPU MiB": metrics["gpu_memory_bytes"] / _MIB}

    @staticmethod
    def _miscounted(metrics, kinds):
        """A client that leaves may have its answer by then, or may be gone before its call is read."""
        ended = {name.split('"')[1]: value for name, value in metrics.items() if name.startswith("calls_total")}
        stayed = kinds.total() - kinds["disconnect"]
        is_right = stayed <= ended["answered"] + ended["refused"] and sum(ended.values()) <= kinds.total()
        if ended["failed"] or not ended["abandoned"] or not is_right:
            yield f"of {kinds.total()} calls, {stayed} of which were waited for, the server counts {ended}"


def jobs(options, report):
    return [Soak("warploom", "tiny", MODELS["tiny"], options, report.device, report)]


def main():
    parser = argparse.ArgumentParser(add_help=False)
    schedule.add_options(parser)
    add_options(parser)
    report, options = Report("soak", __doc__, "requests", [parser]), parser.parse_known_args()[0]
    if not 2 <= options.rounds <= options.requests:
        parser.error("expected at least two rounds, and a request for each")
    schedule.run(jobs(options, report), options, report.device)


if __name__ == "__main__":
    main()
