"""`warploom generate --input`."""

import json

import pytest

from tests.engine.helpers import user
from warploom import LLM, SamplingParams

LINES = [
    '"Hi"',
    json.dumps({"id": "语", "prompt": "Why?\u2028", "max_tokens": 2}, ensure_ascii=False),
    json.dumps({"messages": user("Bye"), "seed": 9, "logprobs": 0}),
]


@pytest.fixture
def run(cli, model, tmp_path):
    def run(content, *options):
        (file := tmp_path / "prompts.jsonl").write_bytes(content)
        common = ["--model", model, "--max-tokens", 5, "--seed", 0]
        status, out, err = cli("generate", "--input", file, *common, *options)
        assert (file.read_bytes(), [*tmp_path.iterdir()]) == (content, [file])
        return status, [json.loads(line) for line in out.split("\n") if line], err

    return run


def test_results_are_written_as_they_finish(run, model):
    status, records, err = run("\n".join(LINES).encode())
    llm, settings = LLM(model), {"temperature": 0.7, "top_p": 0.9}
    expected = [
        llm.chat(user(text), SamplingParams(max_tokens=count, seed=seed, **settings))
        for text, count, seed in [("Why?\u2028", 2, 0), ("Hi", 5, 0), ("Bye", 5, 9)]
    ]
    assert (status, [record["line"] for record in records]) == (0, [2, 1, 3])
    assert [record["text"] for record in records] == [answer.text for answer in expected]
    assert (records[0]["id"], records[0]["completion_tokens"]) == ("语", 2)
    assert records[2]["token_ids"] == expected[2].token_ids
    assert len(records[2]["logprobs"]) == 5
    assert "3/3" in err


def test_a_file_as_an_editor_saves_it(run):
    clean = run("\n".join(LINES).encode())[1]
    status, records, _ = run(("\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig"))
    assert (status, records) == (0, [record | {"line": 2 * record["line"]} for record in clean])


def test_bad_lines_are_reported_and_the_rest_run(run):
    bad = {
        b"Hi": "not JSON: Expecting value, at column 1",
        b"{": "expected JSON Lines",
        b'{"id": NaN, "prompt": "a"}': "id: it cannot be written as JSON",
        b'{"id": [1e999], "prompt": "a"}': "id: it cannot be written as JSON",
        b'{"prompt": ["a", "b"]}': "give each prompt its own line",
        b'{"prompt": [{"role": "user"}]}': 'put them under "messages"',
        b'{"messages": [{"role": "User", "content": "a"}]}': "write 'user'",
        b"[" * 100_000: "cannot be read as JSON",
        b"5": "one string or object on each line, got 5",
        b'""': "the prompt is empty",
        b"{}": 'either "prompt" or "messages"',
        b'{"prompt": "a", "max_token": 3}': "got 'max_token'",
        b'{"prompt": "a", "top_p": 2}': "top_p: expected",
        b'{"prompt": [5, 999]}': "out of range",
        b'{"messages": "a"}': "messages: expected a list",
        b'"%s"' % (b"x" * 99): "too long",
    }
    status, records, err = run(b"\n".join([*bad, b'"Hi"']), "--max-context", 64)
    assert [record["line"] for record in records] == list(range(1, 18))
    for record, cause in zip(records, bad.values(), strict=False):
        assert cause in record["error"]
        assert f"line {record['line']}: {record['error']}\n" in err
    assert (status, records[-1]["completion_tokens"]) == (1, 5)
    assert err.endswith("error: 16 of 17 lines failed, first line 1\n")


@pytest.mark.parametrize(
    ("content", "cause"), [
        ('"Hi"\r\n"Ho"\r\n'.encode("utf-16"), "not UTF-8 text, at line 1"),
        ('"Hi"\r\n"Ho"\r\n'.encode("utf-16-le"), "JSON Lines in UTF-8"),
        ('"Hi"\n"é"'.encode("latin-1"), "not UTF-8 text, at line 2"),
        (b'[\r\n"Hi",\r\n"Ho"\r\n]', "line 1 spans several lines: expected JSON Lines"),
        (b'[\n"Hi"\n"Ho",\n]\n', "line 1 spans several lines"),
        (b'"Hi"\n{"prompt": "a", "stop": [\n"b"\n]}', "line 2 spans several lines"),
        (b'["Hi", "Ho"]', "expected JSON Lines"),
        (b"Hi\nHo", "expected JSON Lines"),
    ]
)
def test_a_file_of_another_kind_is_refused_once(run, content, cause):
    status, records, err = run(content)
    assert (status, records, err.count("\n")) == (1, [], 1)
    assert cause in err


def test_nulls_and_text_parts_are_read_as_the_server_does(run):
    nulls = {"prompt": None, "max_tokens": None, "seed": None, "min_p": None}
    line = json.dumps({"messages": user([{"type": "text", "text": "Hi"}]), **nulls})
    status, (first, second), _ = run(f'"Hi"\n\ufeff{line}'.encode())
    assert (status, second) == (0, first | {"line": 2})


def test_stdin_and_no_prompts(cli, model, tmp_path):
    assert cli("generate", "--input", "-", "--model", model, stdin=b'"Hi"').out.count("\n") == 1
    assert cli("generate", "--input", "-", stdin=b"\n") == (1, "", "error: - holds no prompts\n")
    assert cli("generate", "--input", tmp_path / "gone").err.startswith("error: cannot read")
    assert cli("generate").status == cli("generate", "Hi", "--input", "-").status == 2
