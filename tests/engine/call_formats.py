"""A small chat template for each format of calls, and what a model with that template would write."""
# ruff: noqa: RUF001 (DeepSeek's marks have full-width bars)

import json
import re
from typing import NamedTuple

from tests.engine.helpers import byte_tokenizer

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Tells the weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string"},
                "days": {"type": "array", "items": {"type": "integer"}},
                "zip": {"type": "string"},
            },
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "now", "description": "Tells the time."}}
ARGUMENTS = {"city": 'Zürich "}\\ 语\n<b>', "days": [1, 2], "zip": "8001"}


def strict(tool):
    return {**tool, "function": {**tool["function"], "strict": True}}


def template(call, before="", between="", after="", tools="{{ tools | tojson }}"):
    """`call` writes `f.name` and `f.arguments`. The newline of a literal is kept."""
    def text(literal):
        return "{{ " + json.dumps(literal, ensure_ascii=False) + " }}"

    calls = (
        "{% if m.tool_calls %}" + text(before) + "{% for c in m.tool_calls %}{% set f = c.function %}"
        "{% if not loop.first %}" + text(between) + "{% endif %}" + call + "{% endfor %}" + text(after) + "{% endif %}"
    )
    return (
        "{% if tools %}<|im_start|>system\n" + tools + "<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}{{ m.content }}{% endif %}" +
        (calls if call else "") + "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}"
        "{% if enable_thinking is true %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}"
        "{% endif %}"
    )


def _pairs(before_key, before_value, after_value):
    return (
        "{% for key, value in f.arguments.items() %}" + before_key + "{{ key }}" + before_value +
        "{{ value if value is string else value | tojson }}" + after_value + "{% endfor %}"
    )


class Case(NamedTuple):
    template: str
    answer: str  # Calls get_weather with `ARGUMENTS`, and then `now` if the format has parallel calls.
    calls: int = 2

    def tokenizer(self, has_tokens=True):
        """Marks with bars or in square brackets are special. The others are added tokens, or else plain text."""
        tokenizer, text = byte_tokenizer(self.template), self.template + self.answer
        tokenizer.add_tokens(sorted({*re.findall(r"<[|｜][^<>\s]+>|\[[A-Z_]+\]", text)}), special_tokens=True)
        if has_tokens:
            tokenizer.add_tokens(sorted({*re.findall(r"</?(?:think|tool_|arg_)[\w:]*>", text)}))
        return tokenizer


_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_FIRST, _SECOND = f'{{"name": "get_weather", "arguments": {_JSON}}}', '{"name": "now", "arguments": {}}'
_VALUES = {**ARGUMENTS, "days": "[1, 2]"}
_BEGIN, _END, _SEP = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"
_ALL_BEGIN, _ALL_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_HERMES = f"<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>"


def _written(pair):
    return "".join(pair.format(*item) for item in _VALUES.items())


CASES = {
    "hermes": Case(template(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"), _HERMES),
    "smollm3": Case(template("", tools="{{ tools | tojson }} <tool_call><args-json-object></tool_call>"), _HERMES),
    "qwen3-coder": Case(
        template(
            "<tool_call>\n<function={{ f.name }}>\n" + _pairs("<parameter=", ">\n", "\n</parameter>\n") +
            "</function>\n</tool_call>", between="\n"
        ),
        "<tool_call>\n<function=get_weather>\n" + _written("<parameter={}>\n{}\n</parameter>\n") +
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "glm": Case(
        template(
            "<tool_call>{{ f.name }}" + _pairs("<arg_key>", "</arg_key><arg_value>", "</arg_value>") + "</tool_call>"
        ),
        "<tool_call>get_weather\n" + _written("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n") +
        "</tool_call><tool_call>now</tool_call>",
    ),
    "hy3": Case(
        template(
            "<tool_call:x>{{ f.name }}<tool_sep:x>" +
            _pairs("<arg_key:x>", "</arg_key:x><arg_value:x>", "</arg_value:x>") + "</tool_call:x>", "<tool_calls:x>",
            "", "</tool_calls:x>"
        ),
        "<tool_calls:x>\n<tool_call:x>get_weather<tool_sep:x>\n" +
        _written("<arg_key:x>{}</arg_key:x>\n<arg_value:x>{}</arg_value:x>\n") +
        "</tool_call:x>\n<tool_call:x>now<tool_sep:x>\n</tool_call:x>\n</tool_calls:x>",
    ),
    "hunyuan": Case(
        template(
            "<tool_call>{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```</tool_call>", "<tool_calls>", "\n",
            "</tool_calls>"
        ),
        f"<tool_calls><tool_call>get_weather\n```json\n{_JSON}\n```</tool_call>\n"
        "<tool_call>now\n```json\n{}\n```</tool_call></tool_calls>",
    ),
    "mistral": Case(
        template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        f"[TOOL_CALLS]get_weather[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
    ),
    "mistral-list": Case(
        template(
            "{% if c.id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}" + _OBJECT[:-1] +
            ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", ", ", "]"
        ),
        f"[TOOL_CALLS][{_FIRST}, {_SECOND}]",
    ),
    "deepseek-v3": Case(
        template(
            _BEGIN + "function" + _SEP + "{{ f.name + '\n```json\n' + f.arguments }}\n```" + _END, _ALL_BEGIN, "\n",
            _ALL_END
        ),
        f"{_ALL_BEGIN}{_BEGIN}function{_SEP}get_weather\n```json\n{_JSON}\n```{_END}\n"
        f"{_BEGIN}function{_SEP}now\n```json\n{{}}\n```{_END}{_ALL_END}",
    ),
    "deepseek-v3.1": Case(
        template(_BEGIN + "{{ f.name }}" + _SEP + "{{ f.arguments | tojson }}" + _END, _ALL_BEGIN, "", _ALL_END),
        f"{_ALL_BEGIN}{_BEGIN}get_weather{_SEP}{_JSON}{_END}{_BEGIN}now{_SEP}{{}}{_END}{_ALL_END}",
    ),
    "granite-3": Case(template("", tools="{{ tools | tojson }} <|tool_call|>"), f"<|tool_call|>[{_FIRST}, {_SECOND}]"),
    "phi-4-mini": Case(
        template("", tools="<|tool|>{{ messages[0].tools }}<|/tool|>"),
        f"<|tool_call|>[{_FIRST}, {_SECOND}]<|/tool_call|>"
    ),
    "llama-3": Case(
        template(_OBJECT.replace('"arguments"', '"parameters"')), _FIRST.replace("arguments", "parameters"), 1
    ),
    "harmony": Case(
        "<|start|>system<|message|>{{ tools | tojson }} {{ reasoning_effort }}<|end|>{% for m in messages %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
        "<|channel|>commentary<|message|>{{ f.arguments | tojson }}"
        "{% else %}<|message|>{{ m.content }}{% endif %}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{_JSON}", 1
    ),
}
