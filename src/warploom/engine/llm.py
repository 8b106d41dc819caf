"""`LLM`: text or ids in, text and ids out."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from warploom.engine.core import EngineCore
from warploom.engine.frontend import Frontend, FrontendArgs, Prompt, checked_params
from warploom.engine.grammar import Grammar
from warploom.engine.limits import EngineArgs
from warploom.engine.model_runner import ModelRunner
from warploom.engine.outputs import Completion, OutputProcessor
from warploom.engine.parallel.leader import Leader, lead
from warploom.engine.parallel.place import Place
from warploom.engine.parallel.rank import RankArgs
from warploom.engine.params import SamplingParams
from warploom.engine.request import Inbox, as_python, checked_ids
from warploom.engine.speculation.draft_model import draft_limits, drafter_of, open_draft
from warploom.engine.text.chat_options import ChatOptions, Tools
from warploom.engine.text.messages import Message
from warploom.models.checkpoints import open_checkpoint
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.loading import load_decoder, resolve_dtype
from warploom.runtime.checks import whole_number
from warploom.runtime.device import resolve_device
from warploom.runtime.errors import InputError
from warploom.runtime.memory import needs_host_memory


class LLM(Frontend):
    """A model on a device, with its KV cache. Threads and open streams may share one.

    Args:
        model: A hub name or a folder in transformers' layout; or XingLing's `.pth` or export.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        dtype: "bfloat16", "float16" or "float32". By default, or as "auto", the checkpoint's own.
        tokenizer: A hub name, a folder or a transformers tokenizer. By default the model's own, and Qwen3's for
            XingLing. It loads when it is first needed.
        quantize: "int8", "int4", "mxfp4" or "fp8" stores the weights so. By default they stay as they are. int4 has
            groups of 32, or larger ones as "int4-g64" and "int4-g128".
        kv_dtype: "fp8" halves the cache, and "int4" nearly quarters it. By default it has the model's dtype.
        max_context: The most tokens that a prompt and its answer may have together. By default the model's limit, or as
            much of it as fits in memory.
        max_batch: The most requests in a step. Others wait. By default 256, or 64 on the CPU.
        cache_tokens: The most tokens that the cache holds for all requests together. By default what fits in half of
            the free memory.
        prefix_cache: Whether a prompt reuses what was computed for an earlier one with its start.
        tensor_parallel: How many processes share the model, each on a GPU of its own from `device` on. They are started
            here, unless torchrun has started them.
        revision: A branch, tag or commit of a hub model, and of its own tokenizer.
        draft: Where the tokens come from that a step verifies beside the next one. They change no answer.
            "lookup" copies them from the request's own prompt and answer. A smaller model with the same vocabulary
            draws them, and takes `dtype` and `quantize` too. None turns drafts off.
    """
    @needs_host_memory("loading the model")
    def __init__(
        self, model: str | os.PathLike[str] | Checkpoint, device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None, tokenizer: Any = None, quantize: str | None = None,
        kv_dtype: str | torch.dtype | None = None, max_context: int | None = None, *, max_batch: int | None = None,
        cache_tokens: int | None = None, prefix_cache: bool = True, tensor_parallel: int = 1,
        revision: str | None = None, draft: str | os.PathLike[str] | Checkpoint | None = "lookup"
    ) -> None:
        self.device, wanted_dtype = resolve_device(device), resolve_dtype(dtype)
        engine_args = EngineArgs(
            None if kv_dtype == "auto" else kv_dtype, max_context, max_batch, cache_tokens, prefix_cache,
            drafter_of(draft)
        )
        whole_number("tensor_parallel", tensor_parallel, 1)
        checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model, revision)
        smaller = None
        # Only the first rank has it. It loads first, so that the cache leaves room for it.
        if engine_args.drafter == "model" and not Place.is_follower(int(tensor_parallel)):
            smaller = load_decoder(
                open_draft(draft, checkpoint, revision, int(tensor_parallel)), self.device, wanted_dtype, quantize
            )
        if tensor_parallel == 1:
            decoder = load_decoder(checkpoint, self.device, wanted_dtype, quantize)
            runner = ModelRunner(decoder, engine_args.limits(decoder))
        else:
            order = RankArgs(model, revision, self.device, wanted_dtype, quantize, engine_args)
            runner = lead(order, checkpoint, int(tensor_parallel))
        if runner.limits.drafter:
            runner.speculate(
                ModelRunner(smaller, draft_limits(smaller, runner.limits, prefix_cache)) if smaller else None
            )
        self.job = runner.job if isinstance(runner, Leader) else None
        self.core, limits = EngineCore(runner, prefix_cache), runner.limits
        self.dtype, self.cache_tokens = runner.decoder.dtype, limits.cache_tokens
        source, revision = ((checkpoint.tokenizer, revision) if tokenizer is None else (tokenizer, None))
        frontend_args = FrontendArgs(
            tokenizer=source, plain_chatml=checkpoint.plain_chatml, revision=revision, keeps_turns=prefix_cache,
            asks_tokenizer_for_eos=tokenizer is not None or checkpoint.may_have_tokenizer, stop_ids=checkpoint.stop_ids,
            vocabulary=checkpoint.config.vocabulary, sampling_defaults=dict(checkpoint.sampling_defaults),
            max_context=limits.context, max_batch=limits.policy.max_batch
        )
        super().__init__(frontend_args)

    def generate(
        self, prompts: Prompt | Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Completion]:
        """Continues one prompt or several, as they are. All are checked before any is run.

        `params` serves them all, or is a list with one for each.
        """
        prompts = as_python(prompts)
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            listed: list[Any] = [prompts]
        else:
            listed = list(prompts)
            listed = [listed] if listed and isinstance(listed[0], Integral) else listed
        each = params if isinstance(params, list | tuple) else [checked_params(params)] * len(listed)
        if len(each) != len(listed):
            raise InputError(f"params: expected one for each of {len(listed)}, got {len(each)}")
        return self._complete(self._compiled([*map(self.make_request, listed, each)]))

    def chat(
        self, messages: list[Message], params: SamplingParams | None = None, tools: Tools | None = None,
        template_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> Completion:
        """The assistant's next turn, for messages such as `{"role": "user", "content": "Hi"}`.

        Args:
            tools: Definitions in the OpenAI protocol's shape, or functions with type hints and a docstring.
            template_kwargs: Variables for the chat template, such as `enable_thinking`.
            options: `tool_choice`, `parallel_tool_calls`, `reasoning_effort` and `continue_final_message`.
        """
        prompt = self.tokenizer.encode_chat(messages, ChatOptions(tools, template_kwargs, **options))
        return self._complete([self.prepare(prompt, params)])[0]

    def stream(
        self, prompt_or_messages: Prompt | list[Message], params: SamplingParams | None = None,
        tools: Tools | None = None, template_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> Generator[Completion, None, None]:
        """A Completion for each token, holding only what is new. Closing it cancels the request."""
        prompt: Any = prompt_or_messages
        chat_options = ChatOptions(tools, template_kwargs, **options)
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = self.tokenizer.encode_chat(prompt, chat_options)
        elif chat_options != ChatOptions():
            raise InputError("tools and the other options of a chat need messages, and not a raw prompt")
        return self._stream(self.prepare(prompt, params))

    def logits(self, token_ids: list[int]) -> Tensor:
        """float32 `[tokens, vocabulary]` on the model's device: row i scores token i + 1."""
        return self.core.logits(checked_ids(token_ids, self._vocabulary, self.max_context))

    def close(self) -> None:
        """Ends the other ranks now, and not when the model is dropped. Alone, it does nothing."""
        if isinstance(self.core.runner, Leader):
            self.core.runner.close()

    def prepare(self, prompt: Prompt, params: SamplingParams | None, grammar: Grammar | None = None) -> OutputProcessor:
        """For the command line: checks a request, compiles its grammar, and runs nothing.

        `grammar` stands in for the `json_schema` or `regex` of `params`.
        """
        return self._compiled([self.make_request(prompt, params, grammar)])[0]

    def run(self, answers: list[OutputProcessor]) -> Generator[OutputProcessor, None, None]:
        """Gives each prepared answer when it has ended or failed. Closing it cancels the rest."""
        inbox: Inbox = SimpleQueue()
        unfinished = {answer.request: answer for answer in answers}
        try:
            for request in unfinished:
                request.tells_each_token = bool(unfinished[request].stops)
                self.core.submit(request, inbox)
            while unfinished:
                request = self.core.wait(inbox)
                if (answer := unfinished.get(request)) is None:
                    continue
                if answer.stops and request.error is None:
                    answer.advance()
                if request.done:
                    request.matcher = None  # It has grown to about a megabyte.
                    yield unfinished.pop(request)
        finally:
            for request in unfinished:
                request.cancel()

    def _complete(self, answers: list[OutputProcessor]) -> list[Completion]:
        with closing(self.run(answers)) as finished:
            whole = {answer: answer.whole() for answer in finished}
        return [whole[answer] for answer in answers]

    def _stream(self, answer: OutputProcessor) -> Generator[Completion, None, None]:
        inbox: Inbox = SimpleQueue()
        answer.request.streams = True
        try:
            self.core.submit(answer.request, inbox)
            while answer.finish_reason is None:
                while not answer.has_news:
                    self.core.wait(inbox)
                yield answer.take(1)
        finally:
            answer.request.cancel()

    def _compiled(self, answers: list[OutputProcessor]) -> list[OutputProcessor]:
        self.grammars.compile([answer.request.matcher for answer in answers if answer.request.matcher])
        return answers
