"""Warploom's engine against vLLM's, on one GPU and the same random checkpoints: greedy, with no prefix cache.

Decode is timed over 64 steps in which every request of the batch decodes. A slow host holds an engine back, so the
device's time for a step is taken too, and the lead is the smaller of the two. Prefill is the better of two calls for
one token. Before it is timed, each engine gives log-probabilities, and Warploom's must agree with vLLM's or, where
vLLM does not run, with the reference backend's.

`--models qwen3.5 gpt-oss deepseek`, or some of those, writes `engines_families` and leaves `engines` as it is.

`--engines vllm vllm-plugin` races Warploom's plugin against stock vLLM, with which it must agree, and writes
`plugin_engines`, or with --shared-prefix `plugin_engines_shared`.

With --online, the servers of `benchmarks.online` start at the same time, and take their turns too.
"""

import argparse
import dataclasses
import re
from typing import NamedTuple

from benchmarks import online
from benchmarks.report import Report
from benchmarks.side_by_side import agreement, schedule
from benchmarks.side_by_side.models import MODELS
from benchmarks.side_by_side.processes import CallError, WorkerProcess
from benchmarks.side_by_side.vllm_settings import PLUGINS
from warploom.engine.cache_layout import PAGE_SIZE, pages_for  # vLLM's pages are as large.

# Tokens that a request may draw. The first ones decode while the last prompts run, and Warploom, whose steps are
# smaller, takes more steps over those.
ANSWER_TOKENS = {"warploom": 256, "vllm": 128}
CASE_SECONDS = {"cuda": 40, "cpu": 600}


class Case(NamedTuple):
    phase: str
    batch: int
    length: int

    @classmethod
    def parse(cls, text):
        if not (match := re.fullmatch(r"(decode|prefill):([1-9]\d*)x([1-9]\d*)", text)):
            raise argparse.ArgumentTypeError(f"expected a case like decode:4x256 or prefill:1x16384, got {text!r}")
        return cls(match[1], int(match[2]), int(match[3]))

    def __str__(self):
        return f"{self.phase} {self.batch} x {self.length}"


CASES = [
    *(Case("decode", batch, 256) for batch in (1, 4, 16, 64, 128)),
    Case("prefill", 128, 256),
    Case("prefill", 1, 16384)
]
UNTUNED = [*(Case("decode", batch, 256) for batch in (3, 24, 200)), Case("decode", 8, 4096), Case("decode", 1, 32768)]

FAMILIES = ["qwen3.5", "gpt-oss", "deepseek"]  # They fill a GPU, so they run apart from the default models.
FAMILY_CASES = [*(Case("decode", batch, 256) for batch in (1, 16, 128)), Case("prefill", 16, 1024)]


class Scores:
    """One model's results, as its engines give them."""
    def __init__(self, name, report):
        self._name, self.report, self._answers = name, report, {}

    @property
    def has_peer(self):
        return bool(self._answers.keys() - {"warploom", *PLUGINS})

    def add(self, case, figures):
        self.report.add(f"{self._name}: {case}", figures)

    def add_answers(self, source, answers):
        """Gives the names of those that this shows to disagree with Warploom, or its plugin with stock vLLM."""
        self._answers[source], wrong = answers, []
        peers = [name for name in self._answers if name not in ("warploom", *PLUGINS)]
        checks = [(peer, ("warploom", peer), f"check against {peer}") for peer in peers]
        checks += [(plugin, (plugin, "vllm"), f"check of {plugin} against vllm") for plugin in PLUGINS]
        for name, pair, case in checks:
            if source in pair and self._answers.keys() >= {*pair}:
                figures = agreement.compare(*map(self._answers.get, pair), MODELS[self._name].tolerance)
                self.add(case, figures)
                wrong += [] if figures["agrees"] else [name]
        return wrong


@dataclasses.dataclass(eq=False)
class Engine(schedule.Job):
    cases: list
    scores: Scores | None
    shared_prefix: int = 0

    @property
    def family(self):
        return self.engine.partition("-")[0]

    @property
    def context(self):
        return self.shared_prefix + max(512, *(case.length + self._tokens(case) + 1 for case in self.cases))

    @property
    def cache_tokens(self):
        """No request is ever pre-empted."""
        needs = (case.batch * pages_for(case.length + self._tokens(case)) * PAGE_SIZE for case in self.cases)
        return self.shared_prefix + max(4096, *needs) + 256

    @property
    def requests(self):
        return self._batches[-1]

    @property
    def _batches(self):
        return sorted({len(agreement.PROMPT_LENGTHS), *(case.batch for case in self.cases)})

    def prepare(self):
        module = f"benchmarks.side_by_side.{self.family}_engine"
        self.process = WorkerProcess(self.python, module, self.log, self.environment)

    def rehearsal(self):
        return dataclasses.replace(super().rehearsal(), scores=None)

    def start(self, is_warm):
        if self.process is None:
            self.prepare()
        seconds, facts = self._starting("start", self.model.shape.vocab_size, self._settings(), self.shared_prefix)
        self._answers = self._starting("answers")
        for case in [] if is_warm else self.cases:
            try:
                self._starting("warm_up", case.batch, case.length, self._tokens(case))
            except CallError as error:
                print(f"{self} did not warm up for {case}: {str(error).splitlines()[-1]}", flush=True)
        if self.scores:
            how = {"rehearsed": is_warm} if self.is_ours else {"short warm-up": True}
            self.scores.add("start", {self.engine: seconds} | how)
            if "version" in facts:
                self.scores.report.add_version(self.family, facts["version"])

    def measure(self):
        wrong = self.scores.add_answers(self.engine, self._answers)
        if self.is_ours and not self.scores.has_peer:
            wrong = self._check_alone()
        decodes = [case for case in self.cases if case.phase == "decode"]
        for case in decodes:
            self._time(case, self.engine, case.batch, "decode", self._tokens(case))
        for case in self.cases:
            if case.phase == "prefill":
                self._time(case, self.engine, case.batch * case.length, "prefill")
        for case in decodes if self.device == "cuda" else []:
            self._time(case, f"{self.engine}, device", case.batch, "trace", self._tokens(case))
        if wrong:
            self.has_failed = True
            print(f"{self.model_name} FAILED its check against {', '.join(wrong)}", flush=True)

    def _check_alone(self):
        try:
            answers = self.process.call("answers", True, seconds=CASE_SECONDS[self.device])
        except CallError as error:
            self.fail(error)
            return ["reference"]
        return self.scores.add_answers("reference", answers)

    def _time(self, case, name, tokens, method, *args):
        try:
            seconds = self.process.call(method, case.batch, case.length, *args, seconds=CASE_SECONDS[self.device])
        except CallError as error:
            if self.has_failed:  # Its log has been shown.
                print(f"{self} FAILED in {case}: {str(error).splitlines()[-1]}", flush=True)
            else:
                self.fail(f"{case}: {error}")
        else:
            self.scores.add(case, {name: tokens / seconds})

    def _starting(self, method, *args):
        return self.process.call(method, *args, seconds=schedule.LONGEST_START)

    def _tokens(self, case):
        return 1 if case.phase == "prefill" else ANSWER_TOKENS[self.family]

    def _settings(self):
        if self.is_ours:
            return {
                "path": self.path, "device": self.device, "quantize": self.model.quantize, "context": self.context,
                "batches": self._batches, "cache_tokens": self.cache_tokens
            }
        # A graph for just each batch: none is padded, and it starts sooner.
        graphs = {"cudagraph_capture_sizes": sorted({1, *self._batches})}
        return self.vllm_options() | {
            "path": self.path, "max_model_len": self.context, "max_num_seqs": self.requests,
            "enable_prefix_caching": self.shared_prefix > 0, "compilation_config": graphs
        }


def jobs(options, report, shared_prefix=0):
    found = []
    usual = [] if options.cases else {*options.models} - {*FAMILIES}
    untuned = usual if options.untuned is None else options.untuned
    for name in dict.fromkeys(options.models):
        cases = options.cases or (FAMILY_CASES if name in FAMILIES else CASES)
        cases, scores = [*dict.fromkeys(cases + UNTUNED * (name in untuned))], Scores(name, report)
        engines = sorted(schedule.engines_for(MODELS[name], options), key="warploom".__eq__)
        found += [
            Engine(engine, name, MODELS[name], options, report.device, cases, scores, shared_prefix)
            for engine in engines
        ]
    return found


def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["8b", "8b-fp8", "8b-gptq", "moe"])
    parser.add_argument("--cases", nargs="+", type=Case.parse, help="Such as decode:4x256 and prefill:1x16384")
    parser.add_argument(
        "--untuned", nargs="*", choices=MODELS, help="The models that also run the cases for which nothing was tuned. "
        f"Default: all but {', '.join(FAMILIES)}, unless --cases is given"
    )
    parser.add_argument("--online", action="store_true", help="Run `benchmarks.online` too")
    parser.add_argument(
        "--shared-prefix", type=int, default=0, metavar="TOKENS",
        help="For the plugin's race, in decode: all prompts start with so many more tokens, from vLLM's prefix cache"
    )
    schedule.add_options(parser)
    online.add_options(parser)
    options = parser.parse_known_args()[0]
    decodes = all(case.phase == "decode" for case in options.cases or CASES)
    if options.shared_prefix and not (decodes and PLUGINS.keys() & options.engines
                                      and "warploom" not in options.engines):
        parser.error("--shared-prefix needs --cases that decode, and --engines with a plugin and without warploom")
    name = "engines_families" if {*options.models} <= {*FAMILIES} else "engines"
    name += "_shared" * bool(options.shared_prefix)
    report = Report(schedule.report_name(name, options), __doc__, "tokens a second", [parser])
    servers = online.jobs(options, online.report_for(parser)) if options.online else []
    schedule.run(jobs(options, report, options.shared_prefix) + servers, options, report.device)


if __name__ == "__main__":
    main()
