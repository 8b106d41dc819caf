"""One client replays an agent's traffic through /v1/chat/completions of `warploom serve` and `vllm serve`.

32 conversations of ten turns run at once, and share a system prompt of 8,000 tokens with ten strict tools. Of the
turns, six are short calls (a search, two reads, a command, tests and a commit), two are edits (of a line, and of a
function), and two are replies in free text. Each prompt comes from a fixed transcript, whatever the server answered
before, and is sent when that answer has ended. Answers stream, greedy, with no reasoning. The timed run starts with
nothing cached: a shorter one, on another system prompt and other files, warms the server up.

A real model writes its own answers: a call is held to the transcript's tool by `tool_choice`, and an answer may be
twice as long as the transcript's. Random weights get the same prompts, and write as many tokens as the transcript has,
with no grammar and no drafts.

The settings of vLLM, all with its prefix cache (0.36 has no cascade attention):
  defaults  As it comes. That runs SmolLM3 through its transformers backend.
  tuned     Graphs for mixed steps of up to 2,048 tokens, its front end in Rust where that is installed, and SmolLM3 as
            its native Granite, which with these settings computes the same.
  ngram     Tuned, with n-gram drafts on the GPU.
  suffix    Tuned, with suffix drafts on the GPU, which also draw on other requests' answers, and adapt their length.

Times are in ms. The first token is the first chunk with text or a call. For busy time, see `side_by_side.device_busy`.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import statistics
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import agent_traffic, stream_client
from benchmarks.report import Report
from benchmarks.side_by_side import chat_models, device_busy, schedule, servers
from benchmarks.side_by_side.models import MODELS
from benchmarks.side_by_side.vllm_settings import DRAFTS, as_granite

SETTINGS = ("defaults", "tuned", *DRAFTS)
GRAPH_TOKENS = 2048
LONGEST_RUN = {"cuda": 90, "cpu": 3600}  # Seconds.
# How far two servers' totals may differ. Greedy answers part ways where a rounding decides.
PROMPT_TOLERANCE, ANSWER_TOLERANCE = 0.01, 0.15
_ROUTE = "/v1/chat/completions"
_COUNTERS = "steps", "computed_tokens", "drafted_tokens", "accepted_tokens", "preemptions"


def add_options(parser):
    parser.add_argument(
        "--agent-models", nargs="+", choices=[*chat_models.FORMS, *MODELS], default=["real"],
        help="--real-model as it is stored, in FP8, or rounded to 4 bits; or random weights with its tokenizer"
    )
    parser.add_argument("--real-model", default="HuggingFaceTB/SmolLM3-3B", help="A folder or a hub name")
    parser.add_argument("--vllm-settings", nargs="+", choices=SETTINGS, default=SETTINGS, help="A server for each")
    parser.add_argument("--conversations", type=int, choices=range(1, 49), default=32, metavar="1..48")
    parser.add_argument("--turns", type=int, choices=range(1, agent_traffic.TURNS + 1), default=agent_traffic.TURNS)
    parser.add_argument("--system-tokens", type=int, default=8000, help="With the tools")


class Traffic:
    """The conversations of the timed run, and those that warm a server up."""
    def __init__(self, options):
        self.tokenizer, count = chat_models.load_tokenizer(options.real_model), options.conversations
        modules = [*itertools.islice(agent_traffic.modules(), count + 8)]
        system, other = (agent_traffic.system_prompt(self.tokenizer, options.system_tokens, seed) for seed in (0, 1))
        self.timed = [agent_traffic.conversation(system, each)[:options.turns] for each in modules[:count]]
        # As many at once as later, and between them every kind of turn.
        others = [agent_traffic.conversation(other, each)[:options.turns] for each in modules[count:]]
        self.warming = [others[at % len(others)][at % options.turns:][:2] for at in range(count)]

    def bodies(self, conversations, is_real):
        return [[self._body(turn, is_real) for turn in turns] for turns in conversations]

    @functools.cached_property
    def lengths(self):
        """The tokens that all share, and the most that each conversation may reach, timed or not."""
        def reach(turns):
            prompt = agent_traffic.prompt_tokens(self.tokenizer, turns[-1].messages)
            return prompt + max(self._body(turn, is_real=True)["max_tokens"] for turn in turns)

        shared = agent_traffic.prompt_tokens(self.tokenizer, self.timed[0][0].messages[:1])
        return shared, [*map(reach, self.timed)], [*map(reach, self.warming)]

    def _body(self, turn, is_real):
        tokens = len(self.tokenizer.encode(turn.answer, add_special_tokens=False)) + 1
        body = {
            "model": servers.NAME, "messages": turn.messages, "temperature": 0,
            **stream_client.STREAMING, "chat_template_kwargs": {"enable_thinking": False}
        }
        if not is_real:
            tools = [tool | {"function": tool["function"] | {"strict": False}} for tool in agent_traffic.TOOLS]
            return body | {"tools": tools, "max_tokens": tokens, "ignore_eos": True}
        choice = {"type": "function", "function": {"name": turn.tool}} if turn.tool else "auto"
        return body | {"tools": agent_traffic.TOOLS, "tool_choice": choice, "max_tokens": max(2 * tokens, 128)}


class Answer(NamedTuple):
    sent: float
    first: float
    ended: float
    text: str
    calls: list  # Pairs of a name and its arguments.
    is_cut: bool
    prompt_tokens: int
    cached_tokens: int
    tokens: int

    @classmethod
    def of(cls, body, reply):
        chunks, ended = stream_client.chunks_of(reply)
        choices = [(at, choice) for at, chunk in chunks for choice in chunk["choices"]]
        text, calls = stream_client.message_of(choice["delta"] for _, choice in choices)
        times = (at for at, choice in choices if choice["delta"].get("content") or choice["delta"].get("tool_calls"))
        usage = chunks[-1][1]["usage"]
        cached, tokens = (usage.get("prompt_tokens_details")
                          or {}).get("cached_tokens") or 0, usage["completion_tokens"]
        is_cut = tokens >= body["max_tokens"]  # vLLM gives the reason "tool_calls" even then.
        return cls(reply[0], next(times, ended), ended, text, calls, is_cut, usage["prompt_tokens"], cached, tokens)


def faults(turns, answers, is_real):
    for turn, answer in zip(turns, answers, strict=True):
        if not is_real and not answer.is_cut:
            yield f"an answer of a fixed length ended after {answer.tokens} tokens"
        elif not answer.is_cut:
            if turn.tool and [name for name, _ in answer.calls] != [turn.tool]:
                yield f"expected a call of {turn.tool}, got {answer.calls or answer.text!r:.200}"
            yield from filter(None, itertools.starmap(agent_traffic.fault_of, answer.calls))


def figures(turns, answers):
    seconds = max(each.ended for each in answers) - min(each.sent for each in answers)
    tokens, prompts = sum(each.tokens for each in answers), sum(each.prompt_tokens for each in answers)
    found = {
        "seconds": seconds, "turns a second": len(answers) / seconds, "tokens a second": tokens / seconds,
        "tokens": tokens, "prompt tokens": prompts, "cached": sum(each.cached_tokens for each in answers) / prompts,
        "calls": sum(len(each.calls) for each in answers), "at their limit": sum(each.is_cut for each in answers)
    }
    for kind in dict.fromkeys(turn.kind for turn in turns):
        found[f"{kind} tokens"] = sum(a.tokens for turn, a in zip(turns, answers, strict=True) if turn.kind == kind)
    waits = {"TTFT": [a.first - a.sent for a in answers], "turn": [a.ended - a.sent for a in answers]}
    return found | {f"{name} p{p}": 1e3 * np.percentile(waits[name], p) for name in waits for p in (50, 99)}


def compare(ours, theirs):
    """Whether two servers did the same work. A call's arguments count as the same whatever their spacing."""
    def said(answer):
        return "".join("".join([answer.text, *itertools.chain(*answer.calls)]).split())

    prompts = sum(each.prompt_tokens for each in ours) / sum(each.prompt_tokens for each in theirs)
    tokens = sum(each.tokens for each in ours) / sum(each.tokens for each in theirs)
    return {
        "prompt tokens": prompts, "tokens": tokens,
        "same answers": statistics.mean(said(a) == said(b) for a, b in zip(ours, theirs, strict=True)),
        "agrees": abs(np.log(prompts)) <= PROMPT_TOLERANCE and abs(np.log(tokens)) <= ANSWER_TOLERANCE
    }


@dataclasses.dataclass(eq=False)
class Server(servers.Server):
    traffic: Traffic
    settings: str | None = None  # vLLM's.

    @property
    def is_real(self):
        return self.model_name in chat_models.FORMS

    @property
    def requests(self):
        return self.options.conversations

    @property
    def context(self):
        _, timed, warming = self.traffic.lengths
        return max(timed + warming) + 512

    @property
    def cache_tokens(self):
        """Room for every conversation, so that no server loses a prefix."""
        shared, timed, _ = self.traffic.lengths
        return max(shared + sum(each - shared + 256 for each in timed), self.context) + self.context

    @property
    def path(self):
        return str(self.options.checkpoints / "chat" / self.log.stem)

    @property
    def environment(self):
        return super().environment | ({"VLLM_USE_RUST_FRONTEND": "0"} if self.settings == "defaults" else {})

    def rehearsal(self):
        """None of a real model, which has no copy of its first layers."""
        return None if self.is_real else super().rehearsal()

    def write_checkpoint(self):
        if not self.is_real:
            super().write_checkpoint()
        elif self.model.scheme:
            chat_models.write_gptq(chat_models.folder_of(self.options.real_model), self._weights, self.device)

    def start(self, is_warm):
        chat_models.link(self._weights, self.traffic.tokenizer, Path(self.path))
        super().start(is_warm)

    def own_options(self):
        if self.is_ours:
            return {"draft": None if self.is_real else "none"}
        options = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "enable_prompt_tokens_details": True}
        if self.settings == "defaults":
            return options
        return options | {
            "max_num_seqs": self.requests, "compilation_config": {"max_prefill_cudagraph_capture_tokens": GRAPH_TOKENS},
            "hf_overrides": as_granite(self.model.shape), "speculative_config": DRAFTS.get(self.settings)
        }

    def warm_up(self):
        began, answers = time.time(), self._replay(self.traffic.warming, schedule.LONGEST_START)
        self._check(self.traffic.warming, answers)
        return began + min(each.ended for each in answers)

    def measure(self):
        before = self.metrics() if self.is_ours else None
        with device_busy.measuring(self.device) as busy:
            answers = self._replay(self.traffic.timed, LONGEST_RUN[self.device])
        wrong = self._check(self.traffic.timed, answers)
        found = figures([*itertools.chain(*self.traffic.timed)], answers) | busy | {"faults": wrong}
        if before:
            after = self.metrics()
            found |= {name.replace("_", " "): after[f"{name}_total"] - before[f"{name}_total"] for name in _COUNTERS}
        self.add("agents", found)
        if unlike := self._compare_with_others(answers):
            raise RuntimeError(f"its prompts or its answers are not as long as those of {', '.join(unlike)}")
        if wrong:
            raise RuntimeError(f"its answers have {wrong} faults, so its figures do not count")

    @property
    def _weights(self):
        if self.is_real and not self.model.scheme:
            return chat_models.folder_of(self.options.real_model)
        return self.options.checkpoints / self.model.checkpoint

    def _replay(self, conversations, timeout):
        sessions = self.traffic.bodies(conversations, self.is_real)
        posts = [[stream_client.Post(_ROUTE, body) for body in bodies] for bodies in sessions]
        replies = stream_client.post_all(self.port, posts, timeout=timeout)
        return [Answer.of(*each) for each in zip(itertools.chain(*sessions), itertools.chain(*replies), strict=True)]

    def _check(self, conversations, answers):
        """Prints the first faults, and gives their count."""
        found = [*faults([*itertools.chain(*conversations)], answers, self.is_real)]
        for fault in found[:5]:
            print(f"{self}: {fault}", flush=True)
        return len(found)

    def _compare_with_others(self, answers):
        """Leaves the answers beside the logs, and gives the servers that left others there for the same traffic."""
        work = zlib.crc32(json.dumps([self.model.checkpoint, self.traffic.timed]).encode())
        start, unlike = f"answers_{self.model_name}_{work:08x}_", []
        (self.log.parent / f"{start}{self.engine}.json").write_text(json.dumps(answers, indent=1))
        for file in sorted(self.log.parent.glob(f"{start}*.json")):
            if (other := file.stem.removeprefix(start)) != self.engine and "warploom" in (other, self.engine):
                theirs = [Answer(*each) for each in json.loads(file.read_text())]
                peer, pair = (other, (answers, theirs)) if self.is_ours else (self.engine, (theirs, answers))
                self.report.add(f"{self.model_name}: check against {peer}", found := compare(*pair))
                unlike += [] if found["agrees"] else [other]
        return unlike


def jobs(options, report):
    traffic, found = Traffic(options), []
    for name in dict.fromkeys(options.agent_models):
        is_real = name in chat_models.FORMS
        model = chat_models.released(options.real_model, name) if is_real else MODELS[name]
        if not is_real and model.shape.vocab_size != len(traffic.tokenizer):
            raise SystemExit(
                f"{name} has {model.shape.vocab_size:,} tokens, and the tokenizer of --real-model "
                f"{len(traffic.tokenizer):,}"
            )
        suited = [each for each in dict.fromkeys(options.vllm_settings) if is_real or each not in DRAFTS]
        for engine in schedule.engines_for(model, options):
            for settings in [None] if engine == "warploom" else suited:
                label = f"{engine}+{settings}" if settings else engine
                found.append(Server(label, name, model, options, report.device, report, traffic, settings))
    return found


def main():
    parser = argparse.ArgumentParser(add_help=False)
    schedule.add_options(parser)
    add_options(parser)
    options = parser.parse_known_args()[0]
    report = Report(schedule.report_name("agents", options), __doc__, "ms", [parser])
    schedule.run(jobs(options, report), options, report.device)


if __name__ == "__main__":
    main()
