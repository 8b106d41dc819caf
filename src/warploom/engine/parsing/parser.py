"""Takes an answer apart while it is drawn: into reasoning, text, and calls with their arguments."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from warploom.engine.parsing import values
from warploom.engine.parsing.formats import CallFormat, ReasoningFormat, Tags
from warploom.engine.parsing.marks import Marks, is_mark, words
from warploom.engine.parsing.scanner import Scanner, Step, discard
from warploom.engine.parsing.tools import NAME, Tool

# Where the prompt has left off. At the start, the model chooses whether to reason.
Phase = Literal["start", "reasoning", "answer"]


class Delta(NamedTuple):
    """A "call" has the tool's name for its text, and the "arguments" after it are that call's."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


class Parser:
    """It is fed the answer's text, with `signs` in place of those tokens. What it has understood is in `deltas`."""
    def __init__(self, signs: Mapping[int, str]) -> None:
        self.signs, self.deltas = signs, list[Delta]()

    def feed(self, text: str) -> None:
        raise NotImplementedError

    def end(self, is_cut: bool) -> None:
        """`is_cut`: the model had more to say."""
        raise NotImplementedError

    def _reasoning(self, text: str) -> None:
        self.deltas.append(Delta("reasoning", text))

    def _text(self, text: str) -> None:
        self.deltas.append(Delta("text", text))

    def _call(self, name: str) -> None:
        self.deltas.append(Delta("call", name))

    def _arguments(self, text: str) -> None:
        self.deltas.append(Delta("arguments", text))


class ScanningParser(Parser):
    def __init__(self, marks: Marks, phase: Phase, tools: Mapping[str, Tool]) -> None:
        super().__init__(marks.signs)
        self._scan, self._phase, self._tools, self._is_cut = Scanner(marks), phase, tools, False
        self._steps = self._parse()

    def feed(self, text: str) -> None:
        self._scan.rest += text
        next(self._steps, None)

    def end(self, is_cut: bool) -> None:
        self._scan.has_ended, self._is_cut = True, is_cut
        next(self._steps, None)

    def _parse(self) -> Step[None]:
        raise NotImplementedError


class FormatParser(ScanningParser):
    """Reasoning can only come first, and holds no calls. What starts as a call but names no tool stays text."""
    def __init__(
        self, marks: Marks, phase: Phase, tools: Mapping[str, Tool], reasoning: ReasoningFormat | None,
        calls: CallFormat | None
    ) -> None:
        super().__init__(marks, phase, tools)
        self._reasoning_format, self._format = reasoning, calls if tools else None

    def _parse(self) -> Step[None]:
        scan, form, ends = self._scan, self._format, []
        if reasoning := self._reasoning_format:
            yield from self._read_reasoning(reasoning)
            if reasoning.answer_start and (yield from scan.accept(reasoning.answer_start)):
                yield from scan.run(r"\s")
                ends.append(reasoning.answer_end)
        if form and form.bare_start is not None:
            yield from self._read_calls(form, (form.bare_start,), is_bare=True)
        start = words(form.start) if form else ()
        while found := (yield from scan.until([*ends, *start[:1]], self._text)):
            if form and found == start[0]:
                yield from self._read_calls(form, start)
            else:
                yield from scan.accept(found)
                yield from scan.run(r"\s")

    def _read_reasoning(self, form: ReasoningFormat) -> Step[None]:
        scan = self._scan
        if self._phase != "answer" and ((yield from scan.accept(form.start)) or self._phase == "reasoning"):
            yield from scan.run(r"\n")
            yield from scan.until([form.end], self._reasoning)
            yield from scan.accept(form.end)
            yield from scan.run(r"\s")

    def _read_calls(self, form: CallFormat, start: tuple[str, ...], is_bare: bool = False) -> Step[None]:
        scan = self._scan
        scan.taken = taken = list[str]()
        is_call = (yield from scan.accept(start[0])) and (yield from scan.accept("".join(start[1:])))
        if not (is_call and (yield from self._read_call(form, is_bare))):
            scan.taken = None
            if scan.has_ended and self._is_cut and not is_bare:
                scan.take(len(scan.rest))
            elif text := "".join(taken):
                self._text(text)
            return
        while form.between and (yield from scan.accept(form.between)):
            yield from self._read_call(form)
        if not (yield from scan.accept(form.end)) and is_mark(last := words(form.end)[-1]):
            yield from scan.until([last, words(form.start)[0]], discard)  # Such as a brace too many.
            yield from scan.accept(last)
        yield from scan.run(r"\s")

    def _begin(self, name: str) -> None:
        self._scan.taken = None
        self._call(name)

    def _read_call(self, form: CallFormat, is_bare: bool = False) -> Step[bool]:
        """False if no name was found."""
        scan = self._scan
        if form.after_name is None:
            return (yield from self._read_object(is_bare))
        yield from scan.run(r"\s")
        name = yield from scan.run(r"A-Za-z0-9_.\-")
        if form.before_id and (yield from scan.accept(form.before_id)):
            yield from scan.run(r"\w")
        if not name or (scan.has_ended and not scan.rest) or not (yield from scan.accept(form.after_name)):
            return False
        self._begin(name)
        if form.tags:
            yield from self._read_tags(form.tags, self._tools[name].parameters if name in self._tools else {})
        else:
            yield from scan.json_value(self._arguments)
        return True

    def _read_object(self, is_bare: bool) -> Step[bool]:
        """Its keys may come in any order. The arguments are streamed if they follow the name."""
        scan, name, held = self._scan, None, "{}"
        more = yield from scan.accept("{")
        while more:
            key = _string((yield from scan.json_text()))
            is_arguments = key in ("arguments", "parameters")
            if is_bare and name is None and not (is_arguments or key in ("name", "type")):
                return False
            if not (yield from scan.accept(":")):
                break
            yield from scan.run(r"\s")
            if is_arguments and name and held and scan.rest.startswith("{"):
                held = ""
                yield from scan.json_value(self._arguments)
            else:
                value = yield from scan.json_text()
                if is_arguments and held and value != "null":
                    held = _string(value) or value  # Some models write the object into a string.
                elif key == "name" and name is None:
                    name = _string(value)
                    if not (name and (name in self._tools if is_bare else NAME.fullmatch(name))):
                        return False
                    self._begin(name)
            more = yield from scan.accept(",")
        if name and ((yield from scan.accept("}")) or not self._is_cut) and held:
            self._arguments(held)
        return name is not None

    def _read_tags(self, tags: Tags, parameters: Mapping[str, Any]) -> Step[None]:
        """Gives them as a JSON object. A value that can only be a string is streamed."""
        scan, before = self._scan, "{"
        properties = found if isinstance(found := parameters.get("properties"), Mapping) else {}
        end = words(tags.after_value)[0]
        ends = [tags.padding + end, end]
        while (yield from scan.accept(tags.before_key)):
            key = yield from scan.text_until(words(tags.before_value)[:1])
            if key is None or not (yield from scan.accept(tags.before_value)):
                break
            while not (scan.rest or scan.has_ended):
                yield
            scan.take(len(tags.padding) * scan.rest.startswith(tags.padding))
            self._arguments(f"{before}{json.dumps(key.strip(), ensure_ascii=False)}: ")
            before, choices = ", ", values.alternatives(properties.get(key.strip(), True), parameters)
            if all(map(values.is_any_string, choices)):
                self._arguments('"')
                yield from scan.until(ends, self._string_part, trims=False)
                last = '"'
            else:
                pieces: list[str] = []
                yield from scan.until(ends, pieces.append, trims=False)
                last = values.as_json("".join(pieces), choices)
            if not (yield from scan.accept(end)):  # A stop string may have cut it.
                return
            self._arguments(last)
        if not self._is_cut:  # Or the arguments would look whole.
            self._arguments("{}" if before == "{" else "}")

    def _string_part(self, text: str) -> None:
        self._arguments(json.dumps(text, ensure_ascii=False)[1:-1])


def _string(text: str) -> str | None:
    """None unless the text is a JSON string."""
    if text.startswith('"'):
        with contextlib.suppress(ValueError):  # Also for half a surrogate pair.
            return json.loads(text).encode().decode()
    return None
