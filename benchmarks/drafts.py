"""Speculative decoding against `draft=None`, and against vLLM's n-gram and suffix drafts where vLLM is installed.

text: real weights answer real text, one request at a time: a code edit, a tool loop under a grammar, questions on a
document, and open chat. Prompts come from the prefix cache, and decode is the time of whole answers less that of first
tokens. "128 requests" runs all of those at once, or as many as a batch holds.

cost: what a step with a draft takes, in plain steps. On a GPU that is Llama-3.1-8B's shape with random weights, whose
drafts are nearly all rejected. On the CPU it is the first model. "0 drafted" is a step that only looks a draft up.

Both first check that drafts leave the log-probabilities as they were, up to rounding.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import importlib.util
import itertools
import statistics
from unittest import mock

from transformers import AutoConfig

from benchmarks import engine, timer
from benchmarks.draft_workloads import workloads
from benchmarks.report import Report
from benchmarks.shapes import LLAMA_8B
from benchmarks.side_by_side import vllm_settings
from warploom import LLM, SamplingParams
from warploom.engine import benchmark
from warploom.engine.params import NEUTRAL
from warploom.engine.speculation.acceptance import LookupAcceptance
from warploom.engine.speculation.choice import Choice, DraftChooser
from warploom.engine.text.chat_options import ChatOptions

SMALL, LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM3-3B"
DRAFT_MODELS = {SMALL: engine.SMOLLM2}
CONTEXT, MANY = 4096, 128
DRAFTED = (0, 3, 4, 7, 15)
_TOLERANCE = 0.15  # Of the RMS difference in the best tokens' log-probabilities, in 16 bits.
# For one request, the longest drafts are best. Its n-gram lookup runs on the GPU, so its steps overlap too.
VLLM_DRAFTS = {name: settings | {"num_speculative_tokens": 15} for name, settings in vllm_settings.DRAFTS.items()}


def check(what, answers, expected):
    """As far as their tokens are the same, and at the draw at which they part."""
    gaps = []
    for answer, plain in zip(answers, expected, strict=True):
        same = [*itertools.takewhile(bool, map(int.__eq__, answer.token_ids, plain.token_ids))]
        for own, theirs in zip(answer.logprobs[:len(same) + 1], plain.logprobs, strict=False):
            gaps += [own[token] - theirs[token] if token in own else 9.0 for token in [max(theirs, key=theirs.get)]]
    if not (error := statistics.fmean(gap**2 for gap in gaps)**0.5) <= _TOLERANCE:
        raise SystemExit(f"{what} is wrong: log-probabilities are off by {error:.3g}")


def ours(llm, prompts, params, together=False):
    """Returns the tokens that were drawn."""
    calls = [(prompts, params)] if together else zip(prompts, params, strict=True)
    return sum(len(answer.token_ids) for call in calls for answer in llm.generate(*call))


def theirs(model, speculative_config):
    import vllm
    from vllm.sampling_params import StructuredOutputsParams

    llm = vllm.LLM(
        model, max_model_len=CONTEXT, max_num_seqs=MANY, gpu_memory_utilization=0.02, kv_cache_memory_bytes=8 * 2**30,
        speculative_config=dict(speculative_config),
        hf_overrides=vllm_settings.as_granite(AutoConfig.from_pretrained(model))
    )

    def converted(params):
        grammar = params.json_schema and StructuredOutputsParams(json=params.json_schema)
        settings = {name: getattr(params, name) for name in ("temperature", "top_p", "seed", "max_tokens")}
        return vllm.SamplingParams(structured_outputs=grammar, detokenize=False, **settings)

    def run(prompts, params, together=False):
        prompts, params = [{"prompt_token_ids": ids} for ids in prompts], [*map(converted, params)]
        calls = [(prompts, params)] if together else zip(prompts, params, strict=True)
        return sum(len(each.outputs[0].token_ids) for call in calls for each in llm.generate(*call, use_tqdm=False))

    return run


def rates(engines, prompts, params, together, rounds):
    """Tokens a second in decode, by engine."""
    drawn, firsts = {}, [dataclasses.replace(each, max_tokens=1) for each in params]

    def call(key, settings):
        drawn[key] = engines[key[0]](prompts, settings, together)

    calls = {(name, whole): params if whole else firsts for name in engines for whole in (False, True)}
    times = timer.seconds({key: functools.partial(call, key, each) for key, each in calls.items()}, "cpu", rounds)
    return {name: (drawn[name, True] - len(prompts)) / (times[name, True] - times[name, False]) for name in engines}


def cases_for(tokenizer, many):
    """The prompts and the settings of each."""
    cases, chat = {}, ChatOptions(template_kwargs={"enable_thinking": False})
    for name, (conversations, settings) in workloads().items():
        prompts = [[*tokenizer.encode_chat(messages, chat)] for messages in conversations]
        cases[name] = prompts, [SamplingParams(**settings).with_defaults(NEUTRAL)] * len(prompts)
    everything = ([item for each in column for item in each] for column in zip(*cases.values(), strict=True))
    return cases | {f"{many} requests": [(column * many)[:many] for column in everything]}


def text(report, model, options):
    sizes = {"max_context": CONTEXT, "cache_tokens": 24 * CONTEXT, "quantize": options.quantize}
    drafts = {"none": None, "lookup": "lookup"} | ({"model": DRAFT_MODELS[model]} if model in DRAFT_MODELS else {})
    llms = {name: LLM(model, report.device, draft=draft, **sizes) for name, draft in drafts.items()}
    engines = {name: functools.partial(ours, llm) for name, llm in llms.items()}
    if report.device == "cuda" and importlib.util.find_spec("vllm") and not options.quantize:
        engines |= {f"vllm {name}": theirs(model, VLLM_DRAFTS[name]) for name in options.vllm_drafts}

    cases = cases_for(llms["none"].tokenizer, min(MANY, llms["none"].max_batch))
    for case, (prompts, params) in cases.items():
        if options.cases and not any(case.endswith(wanted) for wanted in options.cases):
            continue
        reported, figures = dataclasses.replace(params[0], logprobs=5, max_tokens=60), {}
        expected = llms["none"].generate(prompts[0], reported)
        for name in [*llms][1:]:
            check(f"{case}: {name}", llms[name].generate(prompts[0], reported), expected)
        before = {name: dataclasses.replace(llm.core.totals) for name, llm in llms.items()}
        found = rates(engines, prompts, params, case.endswith("requests"), options.rounds)
        for name, llm in [*llms.items()][1:]:
            drafted, accepted = (
                getattr(llm.core.totals, count) - getattr(before[name], count)
                for count in ("drafted_tokens", "accepted_tokens")
            )
            figures |= {f"{name} gain": found[name] / found["none"], f"{name} accepted": accepted / max(drafted, 1)}
        report.add(f"{model.rpartition('/')[2]}: {case}", found | figures)


@contextlib.contextmanager
def drafting(llm, tokens):
    """Every draft has so many tokens. With None the steps are those of `draft=None`."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(
            mock.patch.object(DraftChooser, "choose", lambda _, chances, *__: Choice(None, [*map(len, chances)]))
        )
        patches.enter_context(mock.patch.object(LookupAcceptance, "chances", return_value=[1.0] * (tokens or 0)))
        if tokens is None:
            patches.enter_context(mock.patch.object(llm.core.scheduler, "drafts", None))
        yield
        while llm.core.step():  # The last may be unread.
            pass


def step_seconds(llm, tokens, prompt, params, steps):
    """Of so many steps in the middle of an answer."""
    with drafting(llm, tokens), contextlib.closing(llm.stream(prompt, params)) as stream:
        next(stream)
        return timer.seconds({"steps": lambda: [llm.core.step() for _ in range(steps)]}, "cpu", 3)["steps"] / steps


def cost(report, name, llm, lengths, steps):
    for length in lengths:
        [prompt], params = benchmark.random_requests(llm, 1, length, llm.max_context - length)
        params = dataclasses.replace(params, seed=0, temperature=2, top_p=1)
        answers = {}
        for tokens in (None, *DRAFTED):
            with drafting(llm, tokens):
                answers[tokens] = llm.generate(prompt, dataclasses.replace(params, max_tokens=24, logprobs=5))
            check(f"{name}: {tokens} drafted", answers[tokens], answers[None])
        plain, *others = (step_seconds(llm, tokens, prompt, params, steps) for tokens in answers)
        figures = {f"{tokens} drafted": seconds / plain for tokens, seconds in zip(DRAFTED, others, strict=True)}
        report.add(f"{name}: a step after {length} tokens", {"none": 1 / plain} | figures)


def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--parts", nargs="+", choices=["text", "cost"], default=["text", "cost"])
    parser.add_argument("--models", nargs="+", default=[SMALL, LARGE], help="Hub names or folders")
    parser.add_argument("--cases", nargs="+", help="The last words of those to run, such as edit or requests")
    parser.add_argument("--quantize", help="Of the models that answer text")
    parser.add_argument("--vllm-drafts", nargs="*", choices=VLLM_DRAFTS, default=["ngram"], help="An engine for each")
    parser.add_argument("--rounds", type=int, default=3)
    report = Report("drafts", __doc__, "tokens a second", parents=[parser], peers=["vllm"])
    options = parser.parse_known_args()[0]
    for model in options.models if "text" in options.parts else ():
        text(report, model, options)
        gc.collect()
    sizes = {"max_batch": 1, "max_context": 2 * CONTEXT, "prefix_cache": True, "draft": "lookup"}
    for quantize in (None, "int4") if "cost" in options.parts else ():
        if report.device == "cuda":
            shape = type(LLAMA_8B)(**LLAMA_8B.to_diff_dict() | {"max_position_embeddings": 2 * CONTEXT})
            llm, name = engine.random_llm(shape, "cuda", quantize=quantize, **sizes), "8B"
        else:
            llm, name = LLM(options.models[0], "cpu", quantize=quantize, **sizes), options.models[0].rpartition("/")[2]
        on_gpu = report.device == "cuda"
        cost(report, f"{name}, {quantize or 'bf16'}", llm, (256, 4096) if on_gpu else (256, 2048), 40 if on_gpu else 5)
        del llm


if __name__ == "__main__":
    main()
