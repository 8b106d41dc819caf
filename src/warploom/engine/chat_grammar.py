"""The grammar of a whole answer: free reasoning, and then calls that fit their schemas, or text that fits its own."""

import json
from collections.abc import Mapping
from typing import Any

from warploom.engine.grammar import Grammar, GrammarCompiler
from warploom.engine.grammar_rules import answer_rule, json_rule
from warploom.engine.params import SamplingParams
from warploom.engine.parsing import values
from warploom.engine.parsing.formats import HARMONY_ANSWER, HARMONY_REASONING, CallFormat, ReasoningFormat, Tags
from warploom.engine.parsing.marks import words
from warploom.engine.parsing.parser import Phase
from warploom.engine.parsing.reply_format import ReplyFormat
from warploom.engine.parsing.tools import Schema, Tool, ToolUse
from warploom.runtime.errors import InputError

_MOST_CHARACTERS = 2**21
_DEFINITIONS = ("$defs", "definitions")
_TAGGED_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *values.ANNOTATIONS}


def chat_grammar(form: ReplyFormat, params: SamplingParams, compiler: GrammarCompiler) -> Grammar | None:
    """None if the answer is free. Tools that are not strict are held to their schemas too, if those compile."""
    plain, tools = Grammar.of(params), form.use.tools
    if plain is None and not (form.syntax.calls and form.use.needs_grammar):
        return None
    if plain is not None:
        if tools and form.syntax.calls is None:
            raise InputError(f"{plain.name}: not supported together with tools, in this model's format")
        if form.is_plain:
            return plain
        compiler.check(plain)  # Its faults go by its own name.
    name, answer = "tools" if tools or plain is None else plain.name, answer_rule(params)

    def compiled(enforces_all: bool) -> str:
        compiler.check(Grammar(lark := _Rules(form, enforces_all).lark(answer), name))
        return lark

    if answer not in form.larks:
        try:
            form.larks[answer] = compiled(enforces_all=True)
        except InputError:
            if all(tool.strict for tool in tools.values()):
                raise
            form.larks[answer] = compiled(enforces_all=False)
    return Grammar(form.larks[answer], name)


class _Rules:
    def __init__(self, form: ReplyFormat, enforces_all: bool) -> None:
        self._form, self._marks, self._enforces_all = form, form.syntax.marks, enforces_all
        self._names: dict[str, str] = {}  # Of the rules, by what follows the name.
        self._room = _MOST_CHARACTERS

    def lark(self, answer: str | None) -> str:
        """`answer` is the rule for the text. None leaves that free."""
        (reasoning, calls, *_), phase, use = self._form.syntax, self._form.phase, self._form.use
        is_harmony = reasoning is HARMONY_REASONING and phase != "answer"
        choices = []
        if use.mode != "required":
            text = self._rule(answer) if answer else "TEXT?"
            if calls and calls.bare_start is not None and use.tools and not answer:
                text = "NO_JSON?"  # Or a call could pass for text, and escape its schema.
            choices.append(f"{self._literal(HARMONY_ANSWER)} {text}" if is_harmony else text)
        if calls and use.tools:
            may_talk = use.mode == "auto" and not (answer or is_harmony or calls.bare_start is not None)
            choices.append(self._calls(calls, use, may_talk))
        opening = self._reasoning(reasoning, phase) if reasoning and phase != "answer" else ""
        return "\n".join(
            [
                f"start: {opening} ({' | '.join(choices)})",
                *(f"{name}{body}" for body, name in self._names.items()),
                r"TEXT: /(?s:.+)/",
                r"NO_JSON: /\s*[^\s\[{](?s:.*)/",
                r"SPACE: /[ \n]{1,4}/",
            ]
        )

    def _rule(self, body: str, options: str = "") -> str:
        self._room -= len(body)
        if self._room < 0:  # In tags, each property brings all of its schema's definitions.
            raise InputError(f"tools: too large: their grammar may have {_MOST_CHARACTERS:,} characters")
        return self._names.setdefault(f"{options}: {body}", f"rule_{len(self._names)}")

    def _literal(self, literal: str) -> str:
        def part(word: str) -> str:
            if word in self._marks.ids:
                return f"<[{self._marks.ids[word]}]>"
            return "SPACE?" if "\n" in word else _quoted(word) + "?" * (word == " " and "[" in literal)

        return " ".join(map(part, words(literal)))

    def _until(self, literal: str) -> str:
        """Any text, and then this."""
        first, *others = words(literal)
        if first in self._marks.ids:
            return f"TEXT? {self._literal(literal)}"
        return f"{self._rule(f'TEXT? {_quoted(first)}', '[lazy]')} {self._literal(''.join(others))}"

    def _reasoning(self, form: ReasoningFormat, phase: Phase) -> str:
        space = "" if form is HARMONY_REASONING else "SPACE?"
        if phase == "reasoning":
            return f"{self._until(form.end)} {space}"
        if words(form.start)[0] in self._marks.ids:
            return f"({space} {self._literal(form.start)} {self._until(form.end)} {space})?"
        # As one lexeme. The lexer takes the longest match, so free text would swallow a start that stood alone.
        return f"({self._rule(f'{space} {_quoted(form.start)} TEXT? {_quoted(form.end)}', '[lazy]')} {space})?"

    def _calls(self, form: CallFormat, use: ToolUse, may_talk: bool) -> str:
        tools = [use.tools[use.only]] if use.only else use.tools.values()
        call = self._rule(" | ".join(self._call(form, tool) for tool in tools))
        start, end = self._literal(form.start), self._literal(form.end)
        between = f"{end} SPACE? {start}" if form.between is None else self._literal(form.between)
        first = self._until(form.start) if may_talk else f"SPACE? {start}"
        if form.bare_start is not None:
            first = f"({start} | {self._literal(form.bare_start)})" if form.bare_start else f"({start})?"
        return f"{first} {call} {f'({between} {call})*' if use.parallel and form.is_parallel else ''} {end}"

    def _call(self, form: CallFormat, tool: Tool) -> str:
        where = f"{tool.where}.parameters"
        schema = {**tool.parameters, "type": "object"} if tool.strict or self._enforces_all else {"type": "object"}
        arguments = self._tagged(form.tags, schema, where) if form.tags else self._rule(json_rule(schema, where))
        if form.after_name is None:
            return f"""{_quoted(f'{{"name": "{tool.name}", "{form.arguments_key}": ')} {arguments} "}}\""""
        return f"{_quoted(tool.name)} {self._literal(form.after_name)} {arguments}"

    def _tagged(self, tags: Tags, schema: Schema, where: str) -> str:
        """The properties in their order, or any if the schema lists none."""
        json_rule(schema, where)  # Checks its size.
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if unknown := sorted(schema.keys() - _TAGGED_KEYWORDS):
            raise InputError(f"{where}: {unknown[0]!r:.40} is not supported at the top, in this model's format")
        if not (isinstance(properties, Mapping) and isinstance(required, list)):
            raise InputError(f"{where}: expected an object for 'properties', and a list for 'required'")
        if missing := [key for key in required if not isinstance(key, str) or key not in properties]:
            raise InputError(f"{where}: {missing[0]!r:.40} is required, but is not among the properties")

        def pair(key: str, value: Any) -> str:
            before = f"{self._literal(tags.before_key)} {key} {self._literal(tags.before_value)}"
            return f"({before} {self._value(tags, value, schema, where)})"

        if not properties and (others := schema.get("additionalProperties", True)) is not False:
            return pair(r"/[A-Za-z0-9_.-]+/", others if others is not True else {"type": "string"}) + "*"
        return " ".join(pair(_quoted(key), value) + "?" * (key not in required) for key, value in properties.items())

    def _value(self, tags: Tags, schema: Any, root: Schema, where: str) -> str:
        """With the tag that ends it. A string with a pattern, a format or a length is forced into JSON's quotes."""
        choices, padding = values.alternatives(schema, root), _quoted(tags.padding)
        if any(map(values.is_any_string, choices)):
            return f"{padding} {self._until(tags.after_value)}"
        parts, definitions = [], {key: root[key] for key in _DEFINITIONS if key in root}
        for choice in choices:
            if strings := values.listed_strings(choice):
                parts += [_quoted(string) or '""' for string in strings]
            else:
                part = {**definitions, **choice} if isinstance(choice, Mapping) and "$ref" in repr(choice) else choice
                if "'$ref': '#'" in repr(part):  # It would now mean this part.
                    raise InputError(f"{where}: a $ref to '#' is not supported in this model's format: use $defs")
                parts.append(self._rule(json_rule(part, where)))
        return f"{padding} ({' | '.join(parts)}) {padding} {self._literal(tags.after_value)}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
