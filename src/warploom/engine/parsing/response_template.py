"""For a format that is not in `formats`: transformers' parser, on the `response_template` of a tokenizer that has one.

It gives a call only once that is whole, and says too little of the format for a grammar.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from warploom.engine.parsing.formats import REASONING_KEYS, as_text
from warploom.engine.parsing.parser import Parser
from warploom.engine.parsing.tools import ToolUse, function_of
from warploom.runtime.errors import CheckpointError


def template_of(tokenizer: Any) -> dict[str, Any] | None:
    """None unless it describes calls."""
    template = getattr(tokenizer, "response_template", None)
    return template if isinstance(template, dict) and "tool_calls" in template.get("fields", ()) else None


def marks_of(template: Mapping[str, Any], added_tokens: Mapping[int, Any]) -> dict[int, str]:
    """The tokens that it names, also within its regexes."""
    text = json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
    return {id: token.content for id, token in added_tokens.items() if token.content.strip() and token.content in text}


class ResponseTemplateParser(Parser):
    def __init__(self, template: dict[str, Any], marks: Mapping[int, str], prompt: str, use: ToolUse) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        super().__init__(marks)
        with _blaming_the_template():
            self._parser = ResponseParser(template, prompt, tools=[*map(dict, use.definitions)])

    def feed(self, text: str) -> None:
        with _blaming_the_template():
            self._translate(self._parser.feed(text))

    def end(self, is_cut: bool) -> None:
        with contextlib.suppress(*[CheckpointError] * is_cut), _blaming_the_template():  # Half a call is no JSON.
            self._translate(self._parser.finalize()[1])

    def _translate(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_chunk" and field in ("content", *REASONING_KEYS):
                (self._text if field == "content" else self._reasoning)(event["text"])
            elif kind == "region_close" and field == "tool_calls":
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    function = function_of(call) or {}
                    self._call(as_text(function["name"]))
                    self._arguments(as_text(function.get("arguments", {})))


@contextlib.contextmanager
def _blaming_the_template() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"the tokenizer's response_template cannot read the answer: {error!s:.200}") from error
