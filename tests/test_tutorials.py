"""The tutorials' steps are right, and their pages quote the code and the results as they are."""

import json
import os
import re
import subprocess
import sys
import textwrap

import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl
from triton.runtime import interpreter

import tutorials
from benchmarks.publish.__main__ import ROOT, render
from benchmarks.report import check
from tutorials.running import TOLERANCE, arguments_of, run

PAGES = {topic: f"docs/tutorial-{topic.replace('_', '-')}.md" for topic in tutorials.FUNCTIONS}
STEPS = [f"{topic}/{name}" for topic in PAGES for name in tutorials.load(topic)[1]]
# One tile; rings that go round; and more tiles than SMs, with some programs taking one more.
SIZES = {
    "attention": [(1, 256, 1), (3, 768, 5), (2, 2048, 21)],
    "fp8_gemm": [(128, 128, 256), (384, 896, 512), (2176, 1408, 4352)],
    # One group; split-K, over fewer steps than stages and over more; and no split.
    "mixed_gemm": [(128, 128), (1920, 384), (14336, 4096), (2432, 34048)],
}


def find(path):
    topic, name = path.split("/")
    problem, steps = tutorials.load(topic)
    return problem, steps[name]


def compare(path, sizes, device):
    problem, step = find(path)
    inputs = problem.make(*sizes, device)
    if "q" in inputs:  # Without a running maximum, the weights of these rows would overflow.
        inputs["q"][:, ::3] *= 40
    arguments, expected = arguments_of(step, inputs), problem.reference(**inputs)
    for _ in range(2 if "counters" in arguments else 1):  # Split-K must leave them ready for the next launch.
        out = step(**arguments)
        assert out.dtype == torch.bfloat16
        check(f"{path} at {sizes}", out, expected, TOLERANCE)
        out.fill_(torch.nan)  # The next call may be handed this memory.


@pytest.mark.hopper
@pytest.mark.parametrize("path", STEPS)
def test_a_step_is_right_on_hopper(path):
    for sizes in SIZES[path.partition("/")[0]]:
        compare(path, sizes, "cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton does not interpret")
@pytest.mark.parametrize(
    ("path", "sizes"), [
        ("attention/step1_triton", (2, 256, 2)),
        ("attention/step2_tma", (2, 256, 2)),
        ("fp8_gemm/step1_triton", (256, 384, 512)),
        ("mixed_gemm/step1_triton", (384, 128)),
        ("mixed_gemm/step2_split_k", (128, 128)),
        ("mixed_gemm/step2_split_k", (2304, 128)),
    ]
)
def test_a_triton_step_is_right_in_the_interpreter(path, sizes, monkeypatch):
    builder, dot = interpreter.interpreter_builder, interpreter.InterpreterBuilder.create_dot

    def widened_dot(self, a, b, *rest):  # It would multiply bfloat16 as raw bits.
        a, b = (builder.cast_impl(x, rest[0].dtype) if x.dtype.is_bf16() else x for x in (a, b))
        return dot(self, a, b, *rest)

    def unpack(packed):  # It runs no PTX.
        return [((packed >> 4 * i & 15) - 8).to(tl.float32).to(tl.bfloat16) for i in range(4)]

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", widened_dot)
    monkeypatch.setattr("tutorials.mixed_gemm.step2_split_k.unpack", unpack)
    compare(path, sizes, "cpu")


def test_every_step_compiles_for_hopper_and_fits():
    done = subprocess.run(
        [sys.executable, "-m", "tests.compile_tutorials"], cwd=ROOT, capture_output=True, text=True,
        env=os.environ | {"TRITON_INTERPRET": "0"}
    )
    assert done.returncode == 0, done.stderr[-6000:]
    report = json.loads(done.stdout)
    assert list(report) == STEPS
    for path, kernel in report.items():
        assert kernel["shared"] <= 227 * 1024, path
        assert " 0 bytes spill stores" in kernel["ptxas"], path
        assert "Performance Loss" not in kernel["ptxas"], path  # Such as a serialised wgmma.
        if stated := re.search(r"(\d+) KiB", (ROOT / f"tutorials/{path}.py").read_text("utf-8")):
            assert kernel["shared"] // 1024 == int(stated[1]), path


SPOILERS = {
    "attention": [
        ("q", lambda x: x[:, :128], "multiple of 256"),
        ("q", lambda x: x[0], r"\[batch, length, heads, 128\]"),
        ("q", lambda x: x[..., :64], r"\[1, 256, 1, 128\]"),
        ("q", lambda x: x[:0], "1 to 2"),
        ("q", lambda x: x.expand(2**16, -1, -1, -1), "1 to 2"),
        ("k", lambda x: x.half(), "bfloat16, got .*float16"),
        ("v", lambda x: x.repeat(1, 1, 1, 2)[..., :128], "contiguous"),
        ("v", lambda x: x.new_empty(x.numel() + 1)[1:].view_as(x), "16-byte"),
    ],
    "fp8_gemm": [
        ("x", lambda x: x[:100], "whole 128 x 128 tiles"),
        ("w", lambda x: x[:128], "whole 256 x 128 tiles"),
        ("w", lambda x: x.bfloat16(), "float8_e4m3fn, got"),
        ("x_scale", lambda x: x.T, r"\[1, 128\]"),
    ],
    "mixed_gemm": [
        ("x", lambda x: x[:8], r"\[16, 128\]"),
        ("w", lambda x: x[:64], "whole 128 x 16 tiles"),
        ("w", lambda x: x.long(), "int32, got"),
        ("scale", lambda x: x.float(), "bfloat16, got"),
    ],
}


@pytest.mark.parametrize("path", STEPS)
def test_a_step_refuses_what_it_does_not_handle(path):
    (problem, step), topic = find(path), path.partition("/")[0]
    inputs = problem.make(*SIZES[topic][0], "cpu")
    for name, spoil, message in SPOILERS[topic]:
        with pytest.raises(ValueError, match=f"^{name}: expected .*{message}"):
            step(**arguments_of(step, inputs | {name: spoil(inputs[name])}))


@pytest.mark.parametrize("name", ["step2_split_k", "step3_gluon", "step4_producer"])
def test_a_step_refuses_weights_that_were_not_repacked(name):
    problem, step = find(f"mixed_gemm/{name}")
    inputs = problem.make(256, 128, "cpu")
    for argument in ("w", "scale"):
        with pytest.raises(ValueError, match=f"^{argument}: expected"):
            step(**arguments_of(step, inputs) | {argument: inputs[argument]})


def test_a_script_says_that_it_needs_hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    problem, step = find(STEPS[0])
    with pytest.raises(SystemExit, match="need a Hopper GPU"):
        run(step, problem)


@pytest.mark.parametrize("topic", PAGES)
def test_a_page_quotes_each_step_in_its_section(topic):
    page = (ROOT / PAGES[topic]).read_text("utf-8")
    sections = [part for part in page.split("\n## ") if part.startswith("Step ")]
    for name, section in zip(tutorials.load(topic)[1], sections, strict=True):
        path = f"tutorials/{topic}/{name}.py"
        assert f"(../{path})" in section
        source = (ROOT / path).read_text("utf-8")
        excerpts = re.findall(r"(?s)```python\n(.*?)```", section)
        assert excerpts, path
        for excerpt in excerpts:
            indented = (textwrap.indent(excerpt, " " * depth) for depth in range(0, 16, 4))
            assert any(f"\n{text}" in source for text in indented), excerpt


def test_the_tables_come_from_the_results(tmp_path):
    assert not any("/s |" in text for page, text in render(tmp_path).items() if page in PAGES.values())
    rows = [
        {"case": "attention, 1 x 256", "step1_triton": 4.0, "torch": 8.0, "GFLOP": 2.0},
        {"case": "attention, 2 x 256", "step1_triton": 5.0, "torch": 2.0, "GFLOP": 4.0},
        {"case": "mixed_gemm, 128 -> 256", "torch": 20.0, "GB": 0.05},
    ]
    versions = {"torch": "9.9", "triton": "8.8"}
    content = {"unit": "us", "hardware": "NVIDIA H200", "versions": versions, "rows": rows}
    (tmp_path / "tutorials-cuda.json").write_text(json.dumps(content))
    files = render(tmp_path)
    assert (
        "on an H200, with Triton 8.8 and torch 9.9.\n\n"
        "| Kernel | 1 x 256, microseconds | TFLOP/s | 2 x 256, microseconds | TFLOP/s |\n"
        "|---|--:|--:|--:|--:|\n"
        "| [step1_triton](../tutorials/attention/step1_triton.py) | 4.00 | 500 | 5.00 | 800 |\n"
        "| torch | 8.00 | 250 | 2.00 | 2,000 |\n"
    ) in files[PAGES["attention"]]
    assert "microseconds | TB/s |\n|---|--:|--:|\n| torch | 20.0 | 2.50 |\n" in files[PAGES["mixed_gemm"]]
    assert "TFLOP/s |" not in files[PAGES["fp8_gemm"]]
