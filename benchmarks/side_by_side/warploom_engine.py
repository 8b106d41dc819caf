"""Warploom, as `worker` drives it."""

import logging
from queue import SimpleQueue

import warploom
from benchmarks.side_by_side.step_trace import StepTrace
from warploom import LLM
from warploom.runtime.notices import compile_log


class Batch:
    """Requests that are run a step at a time."""
    def __init__(self, llm):
        self._llm, self._trace = llm, None

    def submit(self, prompts, tokens):
        self._inbox = SimpleQueue()
        self._requests = [self._llm.prepare(prompt, _greedy(tokens)).request for prompt in prompts]
        for request in self._requests:
            self._llm.core.submit(request, self._inbox)

    def advance(self):
        if self._trace:
            self._trace.before_step(sum(not request.done for request in self._requests))
        self._llm.core.step()
        while not self._inbox.empty():
            self._inbox.get()
        return self._requests[-1].drawn, any(request.done for request in self._requests)

    def cancel(self):
        self._trace = None
        for request in self._requests:
            request.cancel()
        while self._llm.core.step():
            pass

    def start_trace(self, steps):
        self._trace = StepTrace(steps)

    def trace_result(self):
        return self._trace.result()


class Engine(Batch):
    def __init__(self, path, device, quantize, context, batches, cache_tokens):
        self._compiled = []
        compile_log.setLevel(logging.INFO)
        compile_log.addFilter(self._compiled.append)
        llm = LLM(
            path, device, quantize=quantize, max_context=context, max_batch=max(batches), cache_tokens=cache_tokens,
            prefix_cache=False, draft=None
        )
        super().__init__(llm)

    def facts(self):
        return {"kernels compiled": len(self._compiled)}

    def generate(self, prompts, tokens, logprobs=None):
        return [(each.token_ids, each.logprobs) for each in self._llm.generate(prompts, _greedy(tokens, logprobs))]

    def reference(self, prompts, tokens, logprobs):
        """What `generate` should say of its own tokens, by one pass of the reference backend for each prompt."""
        answers = []
        for prompt, (drawn, _) in zip(prompts, self.generate(prompts, tokens, logprobs), strict=True):
            with warploom.backend("reference"):
                values, ids = self._llm.logits(prompt + drawn[:-1])[-tokens:].log_softmax(1).topk(logprobs)
            answers.append(
                (drawn, [dict(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)])
            )
        return answers


def _greedy(tokens, logprobs=None):
    return warploom.SamplingParams(
        max_tokens=tokens, temperature=0, repetition_penalty=1, ignore_eos=True, logprobs=logprobs
    )
