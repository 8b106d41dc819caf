"""Kernels to learn from. The text that goes with them is in docs/tutorial-*.md."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType

FUNCTIONS = {"attention": "attention", "fp8_gemm": "matmul", "mixed_gemm": "matmul"}  # What each topic's steps define.


def load(topic: str) -> tuple[ModuleType, dict[str, Callable]]:
    """A topic's problem, and the function of each of its steps, by the name of its file."""
    names = sorted(path.stem for path in Path(__file__).with_name(topic).glob("step*.py"))
    problem, *steps = (import_module(f"tutorials.{topic}.{name}") for name in ["problem", *names])
    functions = (getattr(step, FUNCTIONS[topic]) for step in steps)
    return problem, dict(zip(names, functions, strict=True))
