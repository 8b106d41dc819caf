"""The options that commands share. Each is a keyword of `LLM` or of `SamplingParams`, and is declared once."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from typer import Option

from warploom.engine.params import SamplingParams
from warploom.runtime.errors import InputError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SAMPLING = {"temperature": 0.7, "top_p": 0.9}  # Where the model states none.

System = Annotated[str | None, Option(help="A system message.")]
Effort = Annotated[str | None, Option(help="none, low, medium or high, where the chat template takes it.")]
Command = Callable[..., None]

# Each has its type, its default and its help.
MODEL = {
    "model": (str, DEFAULT_MODEL, "A hub name, a folder, or XingLing's .pth file."),
    "revision": (str | None, None, "A branch, tag or commit of a hub model."),
    "tokenizer": (str | None, None, "Default: the model's own."),
    "device": (str | None, None, "cpu, cuda or cuda:N. Default: a GPU if any."),
    "dtype": (str | None, None, "bfloat16, float16 or float32. Default: as stored."),
    "quantize": (str | None, None, "int8, int4, int4-g64, int4-g128, mxfp4 or fp8 weights. Default: as stored."),
    "kv_dtype": (str | None, None, "fp8 halves the KV cache, and int4 nearly quarters it."),
    "max_context": (int | None, None, "Most tokens of prompt and answer. Default: the model's."),
    "max_batch": (int | None, None, "Most requests at once. Default: 256, or 64 on the CPU."),
    "cache_tokens": (int | None, None, "Most tokens in the KV cache. Default: half of free memory."),
    "tensor_parallel": (int, 1, "Processes that share the model, each on its own GPU."),
    "draft": (str, "lookup", "Speculative decoding: lookup, a smaller model with the same vocabulary, or none."),
}
SAMPLING = {
    "max_tokens": (int, 256, "Most tokens of an answer."),
    "temperature": (float | None, None, "0 is greedy. Default: the model's, or 0.7."),
    "top_p": (float | None, None, "1 keeps all tokens. Default: the model's, or 0.9."),
    "top_k": (int | None, None, "0 keeps all tokens. Default: the model's, or 0."),
    "repetition_penalty": (float | None, None, "1 is none. Default: the model's, or 1."),
    "min_p": (float | None, None, "0 keeps all tokens. Default: the model's, or 0."),
    "frequency_penalty": (float | None, None, "Taken off a logit for each time that the answer has the token."),
    "presence_penalty": (float | None, None, "Taken off a logit if the answer has the token."),
    "logit_bias": (list[str] | None, None, "ID=BIAS, added to that token's logit. Repeatable."),
    "min_tokens": (int, 0, "Fewest tokens before an answer may end."),
    "stop_token_ids": (list[int] | None, None, "A token that ends an answer. Repeatable."),
    "json_schema": (str | None, None, "A JSON Schema, as text, that the answer must fit. {} is any JSON."),
    "regex": (str | None, None, "A regular expression that the whole answer must match."),
    "stop": (list[str] | None, None, "Text that ends an answer. Repeatable."),
    "seed": (int | None, None, "Makes answers repeatable."),
    "ignore_eos": (bool, False, "Go on past the end-of-text token."),
}


def takes(*names: str, without: tuple[str, ...] = (), **defaults: Any) -> Callable[[Command], Command]:
    """Gives a command these options. They arrive in its last parameter, `**given`."""
    def option(name: str) -> inspect.Parameter:
        kind, default, text = (MODEL | SAMPLING)[name]
        panel, least = "Model" if name in MODEL else "Sampling", 1 if name == "tensor_parallel" else None
        convert = _unless_none if name == "draft" else None
        flag = Option(f"--{name.replace('_', '-')}", help=text, min=least, rich_help_panel=panel, callback=convert)
        annotation = Annotated[kind, flag]  # type: ignore[valid-type]
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=defaults.get(name, default), annotation=annotation
        )

    def decorate(command: Any) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*own, *(option(name) for name in names if name not in without)])
        return command

    return decorate


def _unless_none(value: str) -> str | None:
    return None if value.lower() == "none" else value


def pop_sampling(given: dict[str, Any]) -> SamplingParams:
    settings = {name: given.pop(name) for name in SAMPLING if name in given}
    return SamplingParams(logit_bias=_biases(settings.pop("logit_bias") or ()), **settings)


def _biases(pairs: Iterable[str]) -> dict[int, float] | None:
    try:
        return {int(id): float(bias) for id, _, bias in (pair.partition("=") for pair in pairs)} or None
    except ValueError:
        raise InputError(f"--logit-bias: expected ID=BIAS, such as 42=-100, got {' '.join(pairs):.60}") from None
