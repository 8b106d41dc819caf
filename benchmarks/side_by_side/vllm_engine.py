"""vLLM 0.36, as `worker` drives it. Its core stays in a process of its own, which is its default and is faster."""

import itertools

import vllm
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from benchmarks.side_by_side.step_trace import StepTrace


class Engine:
    def __init__(self, path, **options):
        self._numbers = itertools.count()
        self._llm = LLM(path, skip_tokenizer_init=True, worker_extension_cls=f"{__name__}.Tracing", **options)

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


class Tracing:
    """vLLM mixes this into its worker."""
    def start_step_trace(self, steps):
        trace = self._step_trace = StepTrace(steps)

        def execute_model(scheduler_output, *args, **options):
            if tokens := scheduler_output.total_num_scheduled_tokens:
                trace.before_step(tokens)
            return type(self).execute_model(self, scheduler_output, *args, **options)

        self.execute_model = execute_model

    def step_trace_result(self):
        return self._step_trace.result()


def _prompt(ids):
    return {"prompt_token_ids": ids}


def _greedy(tokens, **options):
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **options)


def _values(logprobs):
    return logprobs and [{token: each.logprob for token, each in best.items()} for best in logprobs]
