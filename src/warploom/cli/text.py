"""`warploom generate` and `warploom chat`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from warploom.cli import options
from warploom.cli.progress import blaming, follow_if_told, load, note, show_answer, warm_up
from warploom.cli.prompt_file import answer_lines, read_lines
from warploom.engine.text.chat_options import ChatOptions
from warploom.engine.text.messages import Message
from warploom.runtime.checks import whole_number
from warploom.runtime.errors import InputError


@options.takes(*options.MODEL, *options.SAMPLING)
def generate(
    prompt: Annotated[str | None, typer.Argument(help="A question, or with --raw a text to continue.")] = None,
    file: Annotated[Path | None, typer.Option("--input", help="A JSON Lines file of prompts; - is stdin.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the model's chat template.")] = False,
    system: options.System = None,
    reasoning_effort: options.Effort = None,
    **given: Any,
) -> None:
    """Answers a prompt, or a file of them. A model that has no chat template continues it."""
    params, chat_options = options.pop_sampling(given), ChatOptions(reasoning_effort=reasoning_effort)
    if (prompt is None) == (file is None):
        raise typer.BadParameter("expected either PROMPT or --input FILE")
    if prompt == "":
        raise InputError("the prompt is empty")
    if raw and (system is not None or reasoning_effort):
        raise InputError(
            f"--{'reasoning-effort' if system is None else 'system'} needs the chat template, which --raw skips"
        )
    if given["max_batch"] is not None:  # With one prompt, the engine does not see it.
        whole_number("max_batch", given["max_batch"], 1)
    follow_if_told(given)
    lines = [] if file is None else read_lines(file)
    llm = load(**given if prompt is None else given | {"max_batch": 1})
    params = params.with_defaults(options.DEFAULT_SAMPLING | llm.sampling_defaults)
    as_chat = not raw and (system is not None or llm.can_chat)

    def encode(text: str) -> list[int]:
        messages = [*_opening(system), {"role": "user", "content": text}]
        return llm.tokenizer.encode_chat(messages, chat_options) if as_chat else llm.tokenizer.encode(text)

    if prompt is None:
        answer_lines(llm, lines, encode, params, chat_options)
    else:
        stream = llm.stream(ids := encode(_without_bom(prompt)), params)  # Checks the prompt, runs nothing.
        warm_up(llm, len(ids))
        show_answer(stream)


@options.takes(
    *options.MODEL, *options.SAMPLING, without=("max_batch", "cache_tokens", "tensor_parallel", "ignore_eos"),
    max_tokens=512
)
def chat(system: options.System = None, reasoning_effort: options.Effort = None, **given: Any) -> None:
    """Holds a conversation, a line a turn."""
    params, chat_options = options.pop_sampling(given), ChatOptions(reasoning_effort=reasoning_effort)
    with blaming({r"\(max_context, cache_tokens\)": "(--max-context)"}):
        llm = load(**given, max_batch=1)
    params = params.with_defaults(options.DEFAULT_SAMPLING | llm.sampling_defaults)
    if not llm.can_chat:
        raise InputError(f"{given['tokenizer'] or given['model']} has no chat template: use `warploom generate`")
    warm_up(llm)
    note("Ctrl-C cancels an answer, /clear starts over, and /exit or Ctrl-D leaves.")
    history = _opening(system)
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/clear":
            history = _opening(system)
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = show_answer(llm.stream(llm.tokenizer.encode_chat(asked, chat_options), params))
                history = [*asked, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:
                note("\nCancelled. That turn is forgotten.")
            except InputError as error:
                note(f"error: {error}. That turn is forgotten; /clear forgets the earlier ones.")


def _opening(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": _without_bom(system)}]


def _without_bom(text: str) -> str:
    """A pipe, or `"$(cat file)"`, brings the byte-order mark that an editor has written."""
    return text.removeprefix("\ufeff")


def _read_line() -> str | None:
    """None at the end of the input."""
    note("\n> ", end="")
    try:
        line = sys.stdin.readline()
    except UnicodeDecodeError as error:
        raise InputError(f"the input is not {error.encoding} text") from error
    return _without_bom(line).strip() if line else None
