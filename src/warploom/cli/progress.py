"""What a command shows while it loads a model and streams an answer."""

import contextlib
import io
import logging
import re
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from warploom.engine.llm import LLM
from warploom.engine.outputs import Completion
from warploom.engine.parallel.place import Place
from warploom.engine.params import SamplingParams
from warploom.runtime.errors import DeviceError, InputError, WarploomError
from warploom.runtime.notices import compile_log, report_no_cache


def note(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)


def load(model: Any, **options: Any) -> LLM:
    """Takes what `LLM` does."""
    note(f"Loading {getattr(model, 'source', model)}")
    llm = LLM(model, **options)
    dtype = str(llm.dtype).removeprefix("torch.")
    ranks = "" if llm.job is None else f" as the first of {llm.job.link.place.ranks} ranks,"
    note(f"Running on {llm.device}{ranks} in {dtype}, with a context of {llm.max_context:,} tokens")
    return llm


@contextlib.contextmanager
def blaming(options: Mapping[str, str]) -> Iterator[None]:
    """For a command that sets `LLM`'s limits itself: errors name its options in their place.

    Each key is a pattern for how the engine names a limit.
    """
    try:
        yield
    except (InputError, DeviceError) as error:
        message = str(error)
        for limit, option in options.items():
            message = re.sub(limit, option, message)
        raise type(error)(message) from error


def follow_if_told(options: Mapping[str, Any]) -> None:
    """Under torchrun, only rank 0 returns. So the others read no input and take no port."""
    if Place.is_follower(options["tensor_parallel"]):
        LLM(**options)


class _CompileNotice(logging.Handler):
    shown = False

    def emit(self, record: logging.LogRecord) -> None:
        if not self.shown:
            note("Compiling kernels.")
        self.shown = True


def warm_up(llm: LLM, prompt_tokens: int = 2) -> None:
    """Compiles or loads the kernels now, so that an answer flows and its speed is the model's.

    On a GPU it also captures the graph for a prompt of this length.
    """
    notice, level = _CompileNotice(), compile_log.level
    compile_log.addHandler(notice)
    compile_log.setLevel(logging.INFO)
    try:
        lengths = [2, 40]  # Either side of where the CPU kernels change.
        lengths += [prompt_tokens] if llm.device.type == "cuda" else []
        prompts = [[0] * max(1, min(length, llm.max_context - 2)) for length in lengths]
        batches = [[prompt] for prompt in prompts] + ([prompts] if llm.max_batch > 1 else [])
        for batch in batches:
            llm.generate(batch, SamplingParams(max_tokens=2, ignore_eos=True, seed=0))
    finally:
        compile_log.removeHandler(notice)
        compile_log.setLevel(level)
    # Only now is it known whether they could be saved.
    if notice.shown and not report_no_cache.cache_info().currsize:
        note("Compiling is done. Later runs load the kernels from a cache.")


def show_answer(stream: Generator[Completion, None, None]) -> str:
    """Prints the text as it comes, with the reasoning on stderr, and then the speed. Returns the text."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Its encoding may lack a character.
    pieces, times, is_reasoning = [], [time.perf_counter()], False
    with contextlib.closing(stream):
        for piece in stream:
            times.append(time.perf_counter())
            pieces.append(piece)
            if piece.reasoning:
                note(piece.reasoning, end="")
                is_reasoning = True
            if is_reasoning and piece.text:
                note("\n")
                is_reasoning = False
            write(piece.text)
    write("\n")

    speeds = [_speed("prefill", pieces[0].prompt_tokens, times[1] - times[0])]
    if len(pieces) > 1:
        speeds.append(_speed("decode", len(pieces) - 1, times[-1] - times[1]))
    if pieces[-1].finish_reason == "length":
        speeds.append("stopped at the length limit")
    note(" | ".join(speeds))
    return "".join(piece.text for piece in pieces)


def write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        raise  # The reader has seen enough. typer exits quietly.
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # Or Python would try the same write again as it exits.
        raise WarploomError(f"cannot write the answer: {error.strerror}") from error


def _speed(phase: str, tokens: int, seconds: float) -> str:
    return f"{phase}: {tokens} tokens, {tokens / seconds:,.0f} tokens/s"
