"""What the answer to one conversation will look like, from which come its parser and its grammar."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warploom.engine.parsing.formats import HARMONY_REASONING, CallFormat, ReasoningFormat
from warploom.engine.parsing.harmony import HarmonyParser
from warploom.engine.parsing.marks import Marks
from warploom.engine.parsing.parser import FormatParser, Parser, Phase
from warploom.engine.parsing.response_template import ResponseTemplateParser
from warploom.engine.parsing.tools import ToolUse


class Syntax(NamedTuple):
    """A model's formats. It has a response template, with that one's marks, only where its calls are not known."""

    reasoning: ReasoningFormat | None
    calls: CallFormat | None
    marks: Marks
    response_template: tuple[dict[str, Any], Mapping[int, str]] | None = None


@dataclass(frozen=True)
class ReplyFormat:
    syntax: Syntax
    phase: Phase
    use: ToolUse
    continues: bool  # The last message, so the answer starts no text of its own.
    prompt: str = ""  # For a response template.
    # The Lark text of its grammars, by the rule for the answer's text. A call's choices share them.
    larks: dict[str | None, str] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        """The answer can only be text."""
        reasoning = self.syntax.reasoning
        has_marks = reasoning and (self.phase != "answer" or reasoning.answer_start or reasoning is HARMONY_REASONING)
        return not (self.use.tools or has_marks)

    def parser(self) -> Parser | None:
        (reasoning, calls, marks, response_template), tools = self.syntax, self.use.tools
        if self.is_plain:
            return None
        if reasoning is HARMONY_REASONING:
            return HarmonyParser(marks, self.phase, tools)
        if tools and response_template:
            return ResponseTemplateParser(*response_template, self.prompt, self.use)
        return FormatParser(marks, self.phase, tools, reasoning, calls)
