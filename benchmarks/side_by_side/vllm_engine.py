"""vLLM 0.36, as `worker` drives it. Its core stays in a process of its own, which is its default and is faster."""

import itertools
import os

import vllm
from vllm import LLM, SamplingParams, envs
from vllm.sampling_params import RequestOutputKind

_EXTENSION = "benchmarks.side_by_side.vllm_worker.Tracing"


class Engine:
    def __init__(self, path, **options):
        self._numbers = itertools.count()
        self._llm = LLM(path, skip_tokenizer_init=True, worker_extension_cls=_EXTENSION, **options)
        if os.environ["WARPLOOM_VLLM"] != "0" and "WARPLOOM_VLLM" not in envs.environment_variables:
            raise RuntimeError("vLLM has not loaded the plugin: install Warploom for this interpreter")

    def facts(self):
        return {"version": vllm.__version__}

    def generate(self, prompts, tokens, logprobs=None):
        outputs = self._llm.generate([*map(_prompt, prompts)], _greedy(tokens, logprobs=logprobs), use_tqdm=False)
        return [([*answer.token_ids], _values(answer.logprobs)) for answer in (each.outputs[0] for each in outputs)]

    def submit(self, prompts, tokens):
        """Only the last request streams, so the front end has no more to do than in `generate`."""
        self._ids, self._drawn = [f"decode-{next(self._numbers)}" for _ in prompts], 0
        for name, prompt in zip(self._ids, prompts, strict=True):
            kind = RequestOutputKind.DELTA if name == self._ids[-1] else RequestOutputKind.FINAL_ONLY
            self._llm.llm_engine.add_request(name, _prompt(prompt), _greedy(tokens, output_kind=kind))

    def advance(self):
        outputs = self._llm.llm_engine.step()
        self._drawn += sum(len(each.outputs[0].token_ids) for each in outputs if each.request_id == self._ids[-1])
        return self._drawn, any(each.finished for each in outputs)

    def cancel(self):
        self._llm.llm_engine.abort_request(self._ids)

    def start_trace(self, steps):
        self._llm.collective_rpc("start_step_trace", args=(steps,))

    def trace_result(self):
        return self._llm.collective_rpc("step_trace_result")[0]


def _prompt(ids):
    return {"prompt_token_ids": ids}


def _greedy(tokens, **options):
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **options)


def _values(logprobs):
    return logprobs and [{token: each.logprob for token, each in best.items()} for best in logprobs]
