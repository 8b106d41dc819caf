"""A conversation's ids: those of transformers' template, except that no message opens a turn."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warploom.engine.parsing import response_template
from warploom.engine.parsing.formats import HARMONY_REASONING, find_reasoning_format
from warploom.engine.parsing.marks import Marks, is_mark
from warploom.engine.parsing.parser import Phase
from warploom.engine.parsing.reply_format import ReplyFormat, Syntax
from warploom.engine.parsing.tools import read_tools
from warploom.engine.text.chat_options import ChatOptions
from warploom.engine.text.control_tokens import ControlTokens, pattern_of
from warploom.engine.text.messages import Message, check_turns_are_kept, read_messages
from warploom.engine.text.tool_template import ToolTemplate
from warploom.engine.text.turn_encoder import TurnEncoder
from warploom.runtime.errors import CheckpointError, InputError

_CHATML = ("<|im_start|>", "<|im_end|>")
_USER, _ASSISTANT = "9041726358", "8530617249"  # Contents that no template has of its own.


class ChatTemplate:
    """Control tokens are the special ones, and the others that the template puts around turns, reasoning and calls.

    Their names stay text in a message or a tool. The exception is what models write themselves, such as `<think>` or
    `<tool_call>`: in the content of an assistant's message that is the token again, and the template can find it.
    """
    def __init__(self, tokenizer: Any, name: str, plain_chatml: bool, keeps_turns: bool) -> None:
        self._tokenizer, self._name, self._plain_chatml = tokenizer, name, plain_chatml
        self._source = "" if plain_chatml else _source_of(tokenizer, name)
        self._tool_source = "" if plain_chatml else _source_of(tokenizer, name, tools=[])
        opening, dialogue = self._probe("system", "user"), self._probe("user", "assistant", "user")
        self._tools = ToolTemplate(self._tool_source, self._render)
        added = tokenizer.added_tokens_decoder
        self._syntax = self._find_syntax(added, self._source + dialogue)
        _, _, marks, described = self._syntax
        own = {*marks.ids, *(described[1].values() if described else ())}
        control = {
            id: token
            for id, token in added.items()
            if token.special or token.content in own or (token.content.strip() and token.content in opening + dialogue)
            or (is_mark(token.content) and token.content in self._tools.sample)
        }
        self._control = ControlTokens(tokenizer, control, TurnEncoder(tokenizer, keeps_turns))

        before_others = opening.rpartition(_USER)[0] + dialogue.partition(_USER)[0]
        before_others += dialogue.partition(_ASSISTANT)[2].partition(_USER)[0]
        reasoning = {name for t in control.values() if self._ends_reasoning(name := t.content)}
        reasoning |= {name.replace("/", "") for name in reasoning}
        # Harmony's marks open messages, and so belong to the template.
        own = reasoning | (set() if self._syntax.reasoning is HARMONY_REASONING else own)
        self._barred_to_assistant = pattern_of(
            name for t in control.values() if (name := t.content) in before_others or
            (name not in own and (t.special or name in self._tools.after_call))
        )

    def encode(self, given: Sequence[Message], options: ChatOptions,
               check_text: Callable[[str], None]) -> tuple[list[int], ReplyFormat]:
        use = read_tools(options.tools, options.tool_choice, options.parallel_tool_calls)
        source, continues = self._tool_source if use.tools else self._source, options.continue_final_message
        messages, variables = read_messages(given, source), options.variables(source)
        self._tools.check(use, has_parser=self._syntax.response_template is not None)
        if continues and (messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls")):
            raise InputError("continue_final_message: expected the last message to be the assistant's, with no calls")
        if self._plain_chatml:
            check_text("".join(f"{m['role']}\n{m['content']}\n" for m in messages))
            return self._encode_chatml(messages, continues), ReplyFormat(self._syntax, "answer", use, continues)

        def render(messages: list[Message], variables: dict[str, Any] = variables) -> str:
            return self._render(*self._tools.adapt(messages, variables), continues)

        variables |= {"tools": use.definitions} if use.tools else {}
        try:
            messages = self._tools.read_calls(messages)
            check_text(text := render(messages))
            one_tool = variables | {
                "tools": use.definitions[:1]
            } if use.tools else variables  # More would only take time.
            check_turns_are_kept(messages, source, functools.partial(render, variables=one_tool))
            if lost := [tool for tool in use.tools.values() if tool.name not in text]:
                raise InputError(f"{lost[0].where}: the model's chat template leaves it out of this conversation")
            escaped = [*map(self._escaped, messages)], _with_strings(self._control.escape, variables)
            if escaped != (messages, variables):
                text = render(*escaped)
        except RecursionError:
            raise InputError("a message or a tool is nested too deeply") from None
        phase = self._phase(text, escaped[0][-1]["content"] if continues else None)
        return self._control.encode(text), ReplyFormat(self._syntax, phase, use, continues, text)

    def _find_syntax(self, added: Mapping[int, Any], template: str) -> Syntax:
        reasoning, calls = find_reasoning_format(template), self._tools.format
        marks = Marks([*(reasoning or ()), *(calls.literals if calls else ())], added)
        described = None if calls else response_template.template_of(self._tokenizer)
        return Syntax(
            reasoning, calls, marks, (described, response_template.marks_of(described, added)) if described else None
        )

    def _phase(self, prompt: str, begun: str | None) -> Phase:
        """`begun` is the content that the answer continues, if any."""
        if (reasoning := self._syntax.reasoning) is None:
            return "answer"
        if reasoning is HARMONY_REASONING:
            return "start" if begun is None else "answer"
        # Only the last turn counts: the mark that the template may have put there, its newlines, and that content.
        tail = prompt.rstrip()[-(len(reasoning.start) + (len(begun) + 2 if begun else 0)):]
        if tail.rfind(reasoning.start) > tail.rfind(reasoning.end):
            return "reasoning"
        return "answer" if begun or prompt.rstrip().endswith(reasoning.end) else "start"

    def _escaped(self, message: Message) -> Message:
        escaped = _with_strings(self._control.escape, message)
        if message["role"] == "assistant":
            escaped["content"] = self._control.escape(message["content"], self._barred_to_assistant)
        return escaped

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any], continues: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._tool_source if "tools" in variables else self._source, tokenize=False,
                add_generation_prompt=not continues, continue_final_message=continues, **variables
            )
        except Exception as error:  # A template is a program, and a key may hold anything.
            raise InputError(f"the model's chat template refuses the messages: {error!s:.400}") from error

    def _probe(self, *roles: str, answer: str = _ASSISTANT) -> str:
        """What the template makes of these turns; nothing if it refuses them."""
        turns = [{"role": r, "content": answer if r == "assistant" else _USER} for r in roles]
        with contextlib.suppress(InputError):
            return self._render(turns, {}) if self._source else ""
        return ""

    def _ends_reasoning(self, name: str) -> bool:
        """Whether the template drops what an earlier answer has before this name."""
        if name not in self._source:
            return False
        answer = f"{_ASSISTANT}0{name}{_ASSISTANT}1"
        text = self._probe("user", "assistant", "user", answer=answer)
        return f"{_ASSISTANT}1" in text and f"{_ASSISTANT}0" not in text

    def _encode_chatml(self, messages: Sequence[Message], continues: bool) -> list[int]:
        """XingLing was trained on turns whose parts were encoded one by one."""
        start, end, newline = map(self._control.encode, (*_CHATML, "\n"))
        if len(start) != 1 or len(end) != 1:
            raise CheckpointError(f"the tokenizer {self._name} lacks {' or '.join(_CHATML)}")
        ids = []
        for message in messages:
            role, content = (self._control.encode_as_text(message[k]) for k in ("role", "content"))
            ids += [*start, *role, *newline, *content, *end, *newline]
        return ids[:-len(end + newline)] if continues else [*ids, *start, *self._control.encode("assistant"), *newline]


def _source_of(tokenizer: Any, name: str, tools: list[Any] | None = None) -> str:
    """A tokenizer may have a second template for tools."""
    try:
        return tokenizer.get_chat_template(tools=tools).removeprefix("\ufeff")
    except (ValueError, AttributeError) as error:  # Several and no default, or not a string.
        raise CheckpointError(f"the tokenizer {name} has no usable chat template") from error


def _with_strings(change: Callable[[str], str], value: Any) -> Any:
    """`value`, with every string in it changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_with_strings(change, item) for item in value]
    if isinstance(value, Mapping):
        return {change(k) if isinstance(k, str) else k: _with_strings(change, item) for k, item in value.items()}
    return value
