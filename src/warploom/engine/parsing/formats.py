"""The formats of reasoning and of tool calls. One value serves to parse a format, to write it and to enforce it."""
# ruff: noqa: RUF001 (DeepSeek's marks have full-width bars)

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

# What templates and clients call a message's reasoning.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class Tags(NamedTuple):
    """Arguments that are written one by one: `before_key KEY before_value VALUE after_value`.

    A string stands there as it is, and any other value as JSON.
    """

    before_key: str
    before_value: str
    after_value: str
    padding: str = ""  # On both sides of a value.


class CallFormat(NamedTuple):
    """`start CALL (between CALL)* end`. Where there is no `between`, each call has a `start` and an `end` of its own.

    A call is `NAME after_name ARGUMENTS`; or, where there is no `after_name`, a JSON object that holds both.
    White space in these strings is what the model usually writes, and none is required of it.
    """

    name: str
    start: str
    end: str = ""
    between: str | None = None
    after_name: str | None = None
    tags: Tags | None = None  # Without them, the arguments are a JSON object.
    arguments_key: str = "arguments"
    bare_start: str | None = None  # Takes the place of `start` at the answer's beginning, if a tool's name follows.
    before_id: str | None = None  # An id may follow the name.
    id_length: int | None = None  # The template takes only ids of so many letters and digits.
    is_parallel: bool = True
    hint: str | None = None  # Tells the format by the source of a template that writes no calls.

    @property
    def literals(self) -> list[str]:
        around = self.start, self.end, self.between, self.after_name, self.before_id
        return [text for text in (*around, *(self.tags or ())) if text]

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """Calls with their names and arguments, as the model would write them."""
        between = f"{self.end}\n{self.start}" if self.between is None else self.between
        return self.start + between.join(self._write_call(*call) for call in calls) + self.end

    def _write_call(self, name: str, arguments: Any) -> str:
        if self.after_name is None:
            return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": {as_text(arguments)}}}'
        if self.tags is None or not isinstance(arguments, Mapping):
            return name + self.after_name + as_text(arguments)
        before_key, before_value, after_value, padding = self.tags
        return name + self.after_name + "".join(
            f"{before_key}{key}{before_value}{padding}{as_text(value)}{padding}{after_value}"
            for key, value in arguments.items()
        )


class ReasoningFormat(NamedTuple):
    start: str
    end: str
    answer_start: str = ""  # Some models also wrap their answer.
    answer_end: str = ""


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


# gpt-oss writes messages, each with a header that names its channel and its recipient: see `harmony`.
HARMONY_REASONING = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
HARMONY_CALLS = CallFormat(
    "Harmony", "<|channel|>commentary to=functions.", after_name=" <|constrain|>json<|message|>", is_parallel=False
)
HARMONY_ANSWER = "<|channel|>final<|message|>"

_DEEPSEEK = CallFormat(
    "DeepSeek-V3.1", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>", "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>", "<｜tool▁sep｜>"
)
_FENCE, _END_FENCE = "\n```json\n", "\n```"


def call_formats(rendered: str) -> list[CallFormat]:
    """All but Harmony, the more particular first. Hy3's marks have a suffix, which is taken from `rendered`."""
    hy = found[1] if (found := re.search(r"<tool_sep(:\w+)>", rendered)) else ""
    return [
        CallFormat(
            "Hy3", f"<tool_calls{hy}>\n<tool_call{hy}>", f"</tool_call{hy}>\n</tool_calls{hy}>",
            f"</tool_call{hy}>\n<tool_call{hy}>", f"<tool_sep{hy}>\n",
            Tags(f"<arg_key{hy}>", f"</arg_key{hy}>\n<arg_value{hy}>", f"</arg_value{hy}>\n")
        ),
        CallFormat(
            "Hunyuan", "<tool_calls>\n<tool_call>", f"{_END_FENCE}</tool_call>\n</tool_calls>",
            f"{_END_FENCE}</tool_call>\n<tool_call>", _FENCE, hint="<tool_call>function_name"
        ),
        CallFormat(
            "Qwen3-Coder", "<tool_call>\n<function=", "</function>\n</tool_call>", after_name=">\n",
            tags=Tags("<parameter=", ">", "</parameter>\n", padding="\n")
        ),
        CallFormat(
            "GLM", "<tool_call>", "</tool_call>", after_name="\n",
            tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")
        ),
        CallFormat("Hermes", "<tool_call>\n", "\n</tool_call>", hint="<args-json-object>"),
        CallFormat("Mistral", "[TOOL_CALLS]", after_name="[ARGS]", before_id="[CALL_ID]", id_length=9),
        CallFormat("Mistral's list", "[TOOL_CALLS] [", "]", ", ", id_length=9),
        _DEEPSEEK._replace(
            name="DeepSeek-V3", start=f"{_DEEPSEEK.start}function<｜tool▁sep｜>", end=_END_FENCE + _DEEPSEEK.end,
            between=f"{_END_FENCE}<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>", after_name=_FENCE
        ),
        _DEEPSEEK,
        CallFormat("Phi-4-mini", "<|tool_call|>[", "]<|/tool_call|>", ", ", bare_start="[", hint="<|/tool|>"),
        CallFormat("Granite 3", "<|tool_call|>[", "]", ", ", bare_start="[", hint="<|tool_call|>"),
        CallFormat(
            "Llama 3", "<|python_tag|>", between="; ", arguments_key="parameters", bare_start="", is_parallel=False
        ),
    ]


def find_call_format(source: str, header: str, turn: str, call: tuple[str, Any], id: str) -> CallFormat | None:
    """After a question, the template writes `header` to open the answer, and `turn` if the answer is `call`."""
    if find_reasoning_format(source) is HARMONY_REASONING:
        return HARMONY_CALLS
    formats = call_formats(turn)
    if call[0] not in turn:
        return next((each for each in formats if each.hint and each.hint in source), None)
    shown = re.sub(rf'\[CALL_ID\]{id}|,"id":"{id}"', "", _without_space(turn))
    for each in formats:
        written = each.write([call])
        if each.bare_start == "":  # Nothing but its place tells it from other formats.
            written = header + written.removeprefix(each.start)
        if _without_space(written) in shown:
            return each
    return None


def find_reasoning_format(template: str) -> ReasoningFormat | None:
    """`template` is its source, and what it renders."""
    if "<|channel|>" in template and "<|message|>" in template:
        return HARMONY_REASONING
    if "[/THINK]" in template:
        return ReasoningFormat("[THINK]", "[/THINK]")
    if not (found := re.search(r"</?(think(?::\w+)?)>", template)):
        return None
    wrapper = re.search(r"<(answer|response)>", template)
    around_answer = (wrapper[0], f"</{wrapper[1]}>") if wrapper else ()
    return ReasoningFormat(f"<{found[1]}>", f"</{found[1]}>", *around_answer)


def _without_space(text: str) -> str:
    return "".join(text.split())
