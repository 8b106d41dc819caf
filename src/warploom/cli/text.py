"""`warploom generate` and `warploom chat`."""

import sys
from typing import Annotated

import typer

from warploom.cli import options
from warploom.cli.progress import note, show_answer, warm_up
from warploom.engine.llm import LLM
from warploom.engine.params import SamplingParams
from warploom.engine.tokenizer import Message
from warploom.runtime.errors import InputError


def generate(
    prompt: Annotated[str, typer.Argument(help="A question, or with --raw a text to continue.")],
    raw: Annotated[bool, typer.Option("--raw", help="Skip the model's chat template.")] = False,
    system: options.System = None,
    model: options.Model = options.DEFAULT_MODEL,
    tokenizer: options.TokenizerName = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    max_context: options.MaxContext = None,
    max_tokens: options.MaxTokens = 256,
    temperature: options.Temperature = 0.7,
    top_p: options.TopP = 0.9,
    top_k: options.TopK = 0,
    repetition_penalty: options.Penalty = 1.0,
    stop: options.Stop = None,
    seed: options.Seed = None,
    ignore_eos: options.IgnoreEos = False,
) -> None:
    """Answers a prompt. A model that has no chat template continues it."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k,
        repetition_penalty=repetition_penalty, stop=stop, seed=seed, ignore_eos=ignore_eos,
    )  # fmt: skip
    if not prompt:
        raise InputError("the prompt is empty")
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw skips")
    llm = _load(model, tokenizer, device, dtype, max_context)
    as_chat = not raw and (system is not None or llm.can_chat)
    messages = [*_opening(system), {"role": "user", "content": prompt}]
    stream = llm.stream(messages if as_chat else prompt, params)  # Checks the prompt, runs nothing.
    warm_up(llm)
    show_answer(stream)


def chat(
    system: options.System = None,
    model: options.Model = options.DEFAULT_MODEL,
    tokenizer: options.TokenizerName = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    max_context: options.MaxContext = None,
    max_tokens: options.MaxTokens = 512,
    temperature: options.Temperature = 0.7,
    top_p: options.TopP = 0.9,
    top_k: options.TopK = 0,
    repetition_penalty: options.Penalty = 1.0,
    stop: options.Stop = None,
    seed: options.Seed = None,
) -> None:
    """Holds a conversation, a line a turn."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k,
        repetition_penalty=repetition_penalty, stop=stop, seed=seed,
    )  # fmt: skip
    llm = _load(model, tokenizer, device, dtype, max_context)
    if not llm.can_chat:
        raise InputError(f"{tokenizer or model} has no chat template: use `warploom generate`")
    warm_up(llm)
    note("Ctrl-C cancels an answer, /clear starts over, and /exit or Ctrl-D leaves.")
    history = _opening(system)
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/clear":
            history = _opening(system)
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = show_answer(llm.stream(asked, params))
                history = [*asked, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:
                note("\nCancelled. That turn is forgotten.")
            except InputError as error:
                note(f"error: {error}. That turn is forgotten; /clear forgets the earlier ones.")


def _load(
    model: str, tokenizer: str | None, device: str | None, dtype: str | None, context: int | None
) -> LLM:
    note(f"Loading {model}")
    llm = LLM(model, device, dtype, tokenizer, max_context=context)
    dtype = str(llm.dtype).removeprefix("torch.")
    note(f"Running on {llm.device} in {dtype}, with a context of {llm.max_context:,} tokens")
    return llm


def _opening(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": system}]


def _read_line() -> str | None:
    """None at the end of the input."""
    note("\n> ", end="")
    try:
        line = sys.stdin.readline()
    except UnicodeDecodeError as error:
        raise InputError(f"the input is not {error.encoding} text") from error
    return line.strip() if line else None
