"""Real text for `benchmarks.drafts`: conversations for which any chat model can write the next turn."""

import bisect
import colorsys
import inspect
import json
from pathlib import Path
from typing import NamedTuple


class Workload(NamedTuple):
    conversations: list
    settings: dict  # Of `SamplingParams`.


def _turns(*contents, system=None):
    roles = [("user", "assistant")[index % 2] for index in range(len(contents))]
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


def _source(*functions):
    return "\n".join(map(inspect.getsource, functions))


_COLOURS = _source(colorsys.rgb_to_hsv, colorsys.hsv_to_rgb)
_SEARCH = "\n".join(inspect.getsource(bisect).split("\n\n\n")[1:3])


def _edits():
    changes = {_COLOURS: "Rename `maxc` to `largest` and `minc` to `smallest`", _SEARCH: "Rename `mid` to `middle`"}
    return [
        _turns(f"```python\n{code}\n```\n{change} in this file. Answer with the whole file, and change nothing else.")
        for code, change in changes.items()
    ]


_CALL = {
    "type": "object", "additionalProperties": False, "required": ["tool", "path", "old", "new"], "properties": {
        "tool": {"enum": ["read_file", "replace", "run_tests"]}, "path": {"type": "string"}, "old": {"type": "string"},
        "new": {"type": "string"}
    }
}


def _tool_loop():
    """Each turn of one transcript, so that every engine gets the same prompts."""
    def call(tool, path, old="", new=""):
        return json.dumps({"tool": tool, "path": path, "old": old, "new": new})

    system = (
        "You fix code by calling one tool a turn, as JSON with the keys tool, path, old and new. read_file gives a "
        "file. replace puts `new` in the place of the whole lines in `old`. run_tests runs the tests in a file."
    )
    path, tests = "src/graphics/colour_spaces.py", "tests/graphics/test_colour_spaces.py"
    right, wrong = "q = v*(1.0 - s*f)", "q = v*(1.0 + s*f)"
    transcript = [
        f"In {path}, hsv_to_rgb gives values above 1, since q has a wrong sign. Fix it, and then run {tests}.",
        call("read_file", path),
        _COLOURS.replace(right, wrong),
        call("replace", path, wrong, right), "Replaced 1 line.",
        call("run_tests", tests),
        "12 passed. Now have rgb_to_hsv round the three lines that compute rc, gc and bc to 6 digits, in one call."
    ]
    return [_turns(*transcript[:end], system=system) for end in range(1, len(transcript) + 1, 2)]


_QUESTIONS = "What must I do if I redistribute the Work?", "When do my patent licenses end?", "What is a Contributor?"


def _questions():
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().partition("END OF TERMS")[0].split())
    return [_turns(f"{text}\n\nAnswer from this document. {question}") for question in _QUESTIONS]


_CHATS = (
    "Why is the sky blue, and why are sunsets red?", "Write a short story about a lighthouse keeper.",
    "I have a free weekend and little money. What could I do?"
)


def workloads():
    return {
        "code edit": Workload(_edits(), {"temperature": 0, "max_tokens": 640}),
        "tool loop": Workload(_tool_loop(), {"temperature": 0, "max_tokens": 200, "json_schema": _CALL}),
        "document": Workload(_questions(), {"temperature": 0, "max_tokens": 200}),
        "open chat": Workload([*map(_turns, _CHATS)], {"temperature": 0.7, "top_p": 0.9, "seed": 0, "max_tokens": 256}),
    }
