"""The code in the docs: programs run, fragments make real calls, and shell lines real commands."""

import ast
import builtins
import importlib.util
import inspect
import re
import shlex
import textwrap
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import warploom
from tests.conftest import SMOLLM2
from tests.engine import test_examples
from tests.engine.helpers import byte_tokenizer, save_talker
from warploom.cli import app
from warploom.integrations import hpc

ROOT = Path(__file__).parents[1]
PAGES = {str(path.relative_to(ROOT)): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
PUBLIC = {"warploom": warploom, "hpc": hpc, "LLM": warploom.LLM}


def blocks(page, language):
    found = re.findall(rf"(?s)```{language}\n(.*?)```", PAGES[page].read_text("utf-8"))
    return [textwrap.dedent(block) for block in found]


def program_of(page):
    """Those of a page's blocks that use no name which they, or those before, do not define."""
    program, known = "", set(dir(builtins))
    for block in blocks(page, "python"):
        nodes = [*ast.walk(ast.parse(block))]
        names = [node for node in nodes if isinstance(node, ast.Name)]
        defined = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        defined |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
        if {name.id for name in names} <= known | defined:
            program, known = program + block, known | defined
    return program


PROGRAMS = {page: program for page in PAGES if (program := program_of(page))}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Takes SmolLM2's place. It has no stop id, and ends with its short context."""
    folder = save_talker(tmp_path_factory.mktemp("docs"), max_position_embeddings=64)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_the_pages_that_open_with_a_program_still_do():
    pages = {f"docs/{name}.md" for name in ("README", "attention", "engine", "server", "transformers")}
    assert {"README.md", *pages} <= {*PROGRAMS}


# `test_docs.py` runs the README with the real model.
@pytest.mark.parametrize("page", sorted(PROGRAMS.keys() - {"README.md", "docs/server.md"}))
def test_a_page_s_program_runs(page, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(PROGRAMS[page].replace(SMOLLM2, model), {})
    assert bool(capsys.readouterr().out.strip()) == ("print(" in PROGRAMS[page])


def test_the_server_s_client_prints_only_the_answer(model, monkeypatch, capsys):
    from tests.server.helpers import KEY, NAME, serving

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    program = PROGRAMS["docs/server.md"]
    with serving(model) as (_, endpoint):
        for theirs, ours in (("127.0.0.1:8000", f"127.0.0.1:{endpoint.port}"), ('"none"', repr(KEY)), ('"smol"',
                                                                                                       repr(NAME))):
            assert theirs in program
            program = program.replace(theirs, ours)
        exec(program, {})
    answer = capsys.readouterr().out
    assert answer
    assert "None" not in answer


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_calls_fit_their_signatures(page):
    """Also in the fragments, which leave their tensors to the reader."""
    for node in ast.walk(ast.parse("".join(blocks(page, "python")))):
        is_name = isinstance(node, ast.Call) and re.fullmatch(r"[\w.]+", ast.unparse(node.func))
        if is_name and is_name[0].partition(".")[0] in PUBLIC:
            keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            signature = inspect.signature(eval(is_name[0], dict(PUBLIC)))
            unpacks = len(keywords) < len(node.keywords) or "*" in ast.unparse(node)
            (signature.bind_partial if unpacks else signature.bind)(*node.args, **keywords)


def shell_lines():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in _lines(block)]
    lines += re.findall(r"`((?:make|pip|python|warploom) [^`]*)`", PAGES["README.md"].read_text())
    lines += re.findall(r"\$\(BIN\)/(warploom .*)", (ROOT / "Makefile").read_text())
    return [line for line in lines if re.search(r"^(make|pip|warploom) |-m (warp|bench|tut)", line)]


def _lines(block):
    return [line.partition(" #")[0].strip() for line in block.replace("\\\n", "").splitlines()]


@pytest.mark.parametrize("line", sorted({*shell_lines()}))
def test_a_shell_line_names_real_targets_and_options(line):
    if module := re.search(r"-m ([\w.]+)(.*)", line):
        line = f"{module[1]}{module[2]}"
    if line.startswith("make "):
        targets = re.findall(r"(?m)^(\w+):", (ROOT / "Makefile").read_text())
        assert {*line.split()[1:]} <= {*targets}
    elif line.startswith("pip "):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        extras = re.findall(r"\w+", line.partition("[")[2])
        assert {*extras} <= {*project["optional-dependencies"]}
    elif line.startswith("warploom "):  # An unknown option is refused before help is shown.
        result = CliRunner().invoke(app, [*shlex.split(line)[1:], "--help"])
        assert result.exit_code == 0, result.output
    else:
        shared = (ROOT / f"benchmarks/{name}.py" for name in ("report", "graphs", "side_by_side/schedule"))
        sources = (importlib.util.find_spec(module[1]).origin, *shared)
        text = "".join(Path(source).read_text("utf-8") for source in sources)
        assert all(f'"{option}"' in text for option in re.findall(r"--[\w-]+", line))


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_every_example_has_a_test(name):
    assert f'run_example(monkeypatch, "{name}"' in inspect.getsource(test_examples)
