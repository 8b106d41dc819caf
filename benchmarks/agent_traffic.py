"""Transcripts of a coding agent at work on Python's standard library, for `benchmarks.agents`.

Each conversation has a module of its own. Tools' results are what those tools would give, and the assistant's earlier
turns are written by rule. A seed decides everything, given the version of Python and the tokenizer.
"""

import ast
import difflib
import json
import random
import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from warploom.engine.parsing.formats import call_formats

TURNS = 10
_FUNCTION_CHARACTERS, _READ_LINES, _MATCHES = range(180, 520), (50, 110), 8
_HERMES = next(each for each in call_formats("") if each.name == "Hermes")

_PARAMETERS = {
    "path": ("string", "A path from the root of the repository."),
    "pattern": ("string", "A regular expression."),
    "start_line": ("integer", "The first line, counted from 1."),
    "end_line": ("integer", "The last line, which is included."),
    "old_string": ("string", "The exact text to replace, with its indentation. It must occur once in the file."),
    "new_string": ("string", "The text that takes its place."),
    "content": ("string", "All that the file is to hold."),
    "command": ("string", "A command line for bash."),
    "message": ("string", "One line that says what changed."),
    "query": ("string", "A few keywords."),
    "question": ("string", "One question, in a sentence."),
    "recursive": ("boolean", "Whether to include the folders within."),
}
_TOOLS = {
    "grep": ("Searches a file or a folder, and gives the matching lines with their numbers.", "pattern", "path"),
    "read_file": ("Gives a range of a file's lines. Read a file before you edit it.", "path", "start_line", "end_line"),
    "edit_file": ("Replaces one passage of a file by another.", "path", "old_string", "new_string"),
    "write_file": (
        "Creates a file, or replaces all of one. Prefer edit_file for a file that exists.", "path", "content"
    ),
    "list_files": ("Lists the files in a folder, without those that git ignores.", "path", "recursive"),
    "run_tests": ("Runs the tests in a file, and gives the outcome of each.", "path"),
    "run_shell": ("Runs a command in the repository's root, and gives its output.", "command"),
    "git_commit": ("Commits all changes in the working tree.", "message"),
    "search_docs": ("Searches the documentation, and gives the best passages.", "query"),
    "ask_user": ("Asks the user, when a choice is theirs to make, and waits for the answer.", "question"),
}
TOOLS = [
    {
        "type": "function", "function": {
            "name": name, "description": description, "parameters": {
                "type": "object",
                "properties": {key: dict(zip(("type", "description"), _PARAMETERS[key], strict=True))
                               for key in keys}, "required": keys, "additionalProperties": False
            }, "strict": True
        }
    } for name, (description, *keys) in _TOOLS.items()
]
_INSTRUCTIONS = (
    "You are a coding agent in a checkout of CPython. Use the tools to search, read, edit and test its code, one call "
    "at a time. Change only what was asked for, and keep the style of the code around it. When you are asked a "
    "question, answer it in a few sentences, with no call. The language reference below is the project's guide."
)


class Turn(NamedTuple):
    kind: str  # "call", "edit" or "reply".
    messages: list  # All before the answer.
    tool: str | None  # That the answer calls.
    answer: str  # As the transcript goes on.


class _Function(NamedTuple):
    name: str
    start: int
    end: int
    source: str
    docstring: str | None
    variables: list


class _Module(NamedTuple):
    name: str
    lines: list
    documented: _Function
    plain: _Function  # It has a variable to rename.

    @property
    def path(self):
        return f"Lib/{self.name}.py"


def system_prompt(tokenizer, tokens, seed):
    """With the tools and the template's own words it has about so many tokens. Seeds differ from its first word on."""
    opening = f"Workspace {seed}. {_INSTRUCTIONS}\n\n"
    guide = "\n".join(random.Random(seed).sample(sorted(topics.values()), len(topics)))
    room = max(tokens - prompt_tokens(tokenizer, [{"role": "system", "content": opening}]), 0)
    ids = tokenizer.encode(guide[:8 * room], add_special_tokens=False)[:room]
    return opening + tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def prompt_tokens(tokenizer, messages):
    return len(tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, return_dict=False))


def modules():
    """Those that have functions to work on, in a fixed random order. They are read as they are needed."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = "asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "urllib", "xml/dom"
    files = sorted(file for folder in (".", *packages) for file in (root / folder).glob("[a-z]*.py"))
    for file in random.Random(0).sample(files, len(files)):
        name, draw = file.relative_to(root).with_suffix("").as_posix(), random.Random(file.name)
        lines = file.read_text(encoding="utf-8").split("\n")
        functions = [each for each in _functions(lines) if len(each.source) in _FUNCTION_CHARACTERS]
        documented = [each for each in functions if each.docstring]
        plain = [each for each in functions if each.variables and not each.docstring]
        if documented and plain:
            yield _Module(name, lines, draw.choice(documented), draw.choice(plain))


def _functions(lines):
    for node in ast.walk(ast.parse("\n".join(lines))):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("__"):
            stored = (each for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store)
            yield _Function(
                node.name, node.lineno, node.end_lineno, "\n".join(lines[node.lineno - 1:node.end_lineno]),
                ast.get_docstring(node), sorted({each.id
                                                 for each in stored} - {"_"})
            )


def conversation(system, module):
    """Two tasks in either order, a commit and a summary."""
    draw = random.Random(module.name)
    script = _Script(system, module, draw)
    for task in draw.sample([script.explain_and_comment, script.rename], 2):
        task()
    script.finish()
    return script.turns


class _Script:
    """Earlier calls stand in the assistant's content, as it wrote them: some templates leave `tool_calls` out."""
    def __init__(self, system, module, draw):
        self.turns, self._module, self._draw = [], module, draw
        self._messages, self._done = [{"role": "system", "content": system}], []

    def explain_and_comment(self):
        module, function = self._module, self._module.documented
        self._ask(f"Where is `{function.name}` defined and used in {module.path}? Search for it, and then read it.")
        found = [f"{module.path}:{at}:{line}" for at, line in enumerate(module.lines, 1) if function.name in line]
        self._call("grep", "\n".join(found[:_MATCHES]), pattern=function.name, path=module.path)
        self._read(function)
        self._ask(f"Explain in three sentences what `{function.name}` does, and what could go wrong in it.")
        self._reply(
            f"`{function.name}` takes up lines {function.start} to {function.end} of {module.path}. Its docstring "
            f"says: {' '.join(function.docstring.split())} It trusts its arguments, so a caller that passes a value "
            "of the wrong type gets an error from deep inside it, which does not say what was expected."
        )
        self._ask(f"Add a one-line TODO comment about that above `def {function.name}`.")
        head = function.source.partition("\n")[0]
        comment = f"{head[:len(head) - len(head.lstrip())]}# TODO: check the arguments, and say what was expected."
        self._edit(head, f"{comment}\n{head}")
        self._ask("Show me the diff.")
        changed = [*module.lines[:function.start - 1], comment, *module.lines[function.start - 1:]]
        diff = difflib.unified_diff(module.lines, changed, f"a/{module.path}", f"b/{module.path}", lineterm="")
        self._call("run_shell", "\n".join(diff), command=f"git diff {module.path}")
        self._done.append(f"added a TODO above `{function.name}`, since it does not check its arguments")

    def rename(self):
        module, function = self._module, self._module.plain
        old, tests = self._draw.choice(function.variables), f"Lib/test/test_{module.name.replace('/', '_')}.py"
        new = f"{self._draw.choice(['current', 'local', 'the', 'new'])}_{old.strip('_')}"
        self._ask(f"Read `{function.name}`, near line {function.start} of {module.path}.")
        self._read(function)
        self._ask(
            f"In `{function.name}`, rename the variable `{old}` to `{new}`. Replace the whole function in one edit."
        )
        self._edit(function.source, re.sub(rf"(?<![\w.]){old}\b", new, function.source))
        self._ask(f"Run {tests}.")
        names = [*dict.fromkeys(each.name.strip("_") for each in _functions(module.lines))][:self._draw.randint(6, 16)]
        outcomes = [f"{tests}::test_{name} PASSED" for name in names]
        self._call(
            "run_tests", "\n".join([*outcomes, f"{len(names)} passed in {self._draw.random():.2f}s"]), path=tests
        )
        self._done.append(f"renamed `{old}` to `{new}` in `{function.name}`, after which all of {tests} passed")

    def finish(self):
        self._ask("Commit this.")
        message = f"Tidy {self._module.plain.name} and {self._module.documented.name} in {self._module.name}"
        result = f"[main {self._draw.getrandbits(28):07x}] {message}\n 1 file changed"
        self._call("git_commit", result, message=message)
        self._ask("Sum up what you did, in a short paragraph for the pull request.")
        self._reply(
            f"This change tidies {self._module.path}. I {self._done[0]}. Then I {self._done[1]}. Neither edit changes "
            "what the module does, and both are in one commit."
        )

    def _read(self, function):
        lines, count = self._module.lines, self._draw.randint(*_READ_LINES)
        start = max(function.start - self._draw.randint(0, count // 2), 1)
        end = min(max(start + count, function.end), len(lines))
        self._call("read_file", "\n".join(lines[start - 1:end]), path=self._module.path, start_line=start, end_line=end)

    def _edit(self, old, new):
        self._call("edit_file", f"Edited {self._module.path}.", path=self._module.path, old_string=old, new_string=new)

    def _ask(self, text):
        self._messages.append({"role": "user", "content": text})

    def _reply(self, text, kind="reply", tool=None):
        self.turns.append(Turn(kind, [*self._messages], tool, text))
        self._messages.append({"role": "assistant", "content": text})

    def _call(self, tool, result, **arguments):
        self._reply(_HERMES.write([(tool, arguments)]), "edit" if tool == "edit_file" else "call", tool)
        self._messages.append({"role": "tool", "tool_call_id": f"call_{len(self.turns)}", "content": result})


def fault_of(name, arguments, tools=TOOLS):
    """Why a call does not fit its tool's schema, or None. `arguments` is JSON text."""
    schema = next((tool["function"]["parameters"] for tool in tools if tool["function"]["name"] == name), None)
    if schema is None:
        return f"no tool is named {name!r}"
    try:
        given = json.loads(arguments)
    except ValueError as error:
        return f"the arguments of {name} are no JSON ({error}): {arguments!r:.200}"
    kinds = {str: "string", int: "integer", bool: "boolean"}
    found = isinstance(given, dict) and {key: kinds.get(type(value)) for key, value in given.items()}
    if found != {key: each["type"] for key, each in schema["properties"].items()}:
        return f"the arguments of {name} do not fit its schema: {arguments!r:.200}"
    return None
