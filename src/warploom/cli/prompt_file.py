"""`warploom generate --input`: JSON Lines in, and JSON Lines out as each answer ends."""

import dataclasses
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from warploom.cli.progress import note, warm_up, write
from warploom.engine.llm import LLM
from warploom.engine.outputs import LOWEST_LOGPROB, OutputProcessor
from warploom.engine.params import SamplingParams
from warploom.engine.request import check_one_prompt
from warploom.engine.text.chat_options import ChatOptions
from warploom.engine.text.messages import without_nulls
from warploom.runtime.errors import InputError, WarploomError

Line = tuple[int, str]
Encode = Callable[[str], list[int]]

_SETTINGS = [field.name for field in dataclasses.fields(SamplingParams)]
_CHAT_OPTIONS = [field.name for field in dataclasses.fields(ChatOptions)]
_KEYS = ["prompt", "messages", "id", *_SETTINGS, *_CHAT_OPTIONS]
_FORMAT = "expected JSON Lines in UTF-8, with one string or object on each line"
_LEFT_OPEN = re.compile(r"^[ \t]*([\[{])(?!.*[\]}][ \t]*$)", re.MULTILINE)


def read_lines(file: Path) -> list[Line]:
    """Those that are not blank, with their numbers. A file of another kind is refused whole."""
    try:
        content = sys.stdin.buffer.read() if str(file) == "-" else file.expanduser().read_bytes()
        text = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig"))
    except (OSError, RuntimeError) as error:  # The second is for an unknown user's ~.
        raise InputError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from error
    except UnicodeDecodeError as error:
        at = len(error.object[:error.start + 1].splitlines())
        raise InputError(f"{file} is not UTF-8 text, at line {at}: save it as UTF-8") from error
    every = (line.removeprefix("\ufeff") for line in text.split("\n"))  # `cat` keeps each BOM.
    if not (lines := [(at, line) for at, line in enumerate(every, 1) if line.strip()]):
        raise InputError(f"{file} holds no prompts")
    if start := _spread_value(text):
        raise InputError(f"{file}: the JSON at line {start} spans several lines: {_FORMAT}")
    for _, line in lines:
        with suppress(InputError):
            _parse(line)
            return lines
    raise InputError(f"{file}: no line can be read, such as {lines[0][1]!r:.40}: {_FORMAT}")


def _spread_value(text: str) -> int | None:
    """Where pretty-printed JSON starts. Read by lines, some of its strings would be prompts."""
    for opening in itertools.islice(_LEFT_OPEN.finditer(text), 100):  # Each may read all the text.
        start = opening.start(1)
        with suppress(ValueError, RecursionError):
            if "\n" in text[start:json.JSONDecoder().raw_decode(text, start)[1]]:
                return text.count("\n", 0, start) + 1
    array = re.match(r"\s*\[[ \t]*\n", text)  # Even one with a stray comma.
    return array[0].count("\n") if array and text.rstrip().endswith("]") else None


def answer_lines(llm: LLM, lines: list[Line], encode: Encode, params: SamplingParams, options: ChatOptions) -> None:
    """Writes a record for every line. If any of them failed, it raises at the end."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    records, failed = dict[OutputProcessor, dict[str, Any]](), list[int]()

    def report(record: dict[str, Any], error: WarploomError | None = None) -> None:
        if error is not None:
            record["error"] = str(error)
            failed.append(record["line"])
            note(f"line {record['line']}: {error}")
        write(json.dumps(record, ensure_ascii=False) + "\n")

    for number, line in lines:
        record: dict[str, Any] = {"line": number}
        try:
            entry = _parse(line)
            record |= {"id": _checked_id(entry["id"])} if "id" in entry else {}
            records[_prepare(llm, without_nulls(entry), encode, params, options)] = record
        except InputError as error:
            report(record, error)

    warm_up(llm)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty())
    with bar, closing(llm.run(list(records))) as finished:
        for answer in bar.track(finished, len(records), description="Answering"):
            record = records.pop(answer)
            try:
                record |= _result(answer)
            except WarploomError as error:
                report(record, error)
            else:
                report(record)
    if failed:
        raise InputError(f"{len(failed)} of {len(lines)} lines failed, first line {min(failed)}")


def _parse(line: str) -> dict[str, Any]:
    try:
        entry = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')}, at column {error.colno}"
        raise InputError(f"it is not JSON: {cause} ({_FORMAT})") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"it cannot be read as JSON: {error}") from error
    if not isinstance(entry, str | dict):
        raise InputError(f"{_FORMAT}, got {entry!r:.40}")
    return {"prompt": entry} if isinstance(entry, str) else entry


def _checked_id(value: Any) -> Any:
    """Python reads NaN, Infinity and 1e999, which no JSON result can hold."""
    try:
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"id: it cannot be written as JSON: {error}") from error
    return value


def _prepare(
    llm: LLM, entry: dict[str, Any], encode: Encode, params: SamplingParams, options: ChatOptions
) -> OutputProcessor:
    if unknown := [key for key in entry if key not in _KEYS]:
        raise InputError(f"expected keys out of {', '.join(_KEYS)}, got {unknown[0]!r:.40}")
    if ("prompt" in entry) == ("messages" in entry):
        raise InputError('expected either "prompt" or "messages"')
    if isinstance(biases := entry.get("logit_bias"), dict):  # JSON's keys are strings.
        entry["logit_bias"] = {int(id) if re.fullmatch(r"[0-9]{1,9}", id) else id: biases[id] for id in biases}
    params = dataclasses.replace(params, **{key: entry[key] for key in _SETTINGS if key in entry})
    own = {key: entry[key] for key in _CHAT_OPTIONS if key in entry}
    if "messages" in entry:
        return llm.prepare(llm.tokenizer.encode_chat(entry["messages"], dataclasses.replace(options, **own)), params)
    if own:
        raise InputError(f'{next(iter(own))}: needs "messages"')
    prompt = entry["prompt"]
    check_one_prompt(prompt, 'put them under "messages"', "give each prompt its own line")
    return llm.prepare(encode(prompt) if isinstance(prompt, str) and prompt else prompt, params)


def _result(answer: OutputProcessor) -> dict[str, Any]:
    whole = answer.whole()
    result: dict[str, Any] = {
        "text": whole.text,
        **({"reasoning": whole.reasoning} if whole.reasoning else {}),
        **({"tool_calls": [call.as_dict() for call in whole.tool_calls]} if whole.tool_calls else {}),
        "finish_reason": whole.finish_reason,
        "prompt_tokens": whole.prompt_tokens,
        "completion_tokens": len(whole.token_ids),
    }
    if whole.logprobs:
        result |= {"token_ids": whole.token_ids, "logprobs": _finite(whole.logprobs)}
    return result | ({"prompt_logprobs": _finite(whole.prompt_logprobs)} if whole.prompt_logprobs else {})


def _finite(reports: Sequence[dict[int, float] | None]) -> list[dict[int, float] | None]:
    return [report and {token: max(value, LOWEST_LOGPROB) for token, value in report.items()} for report in reports]
