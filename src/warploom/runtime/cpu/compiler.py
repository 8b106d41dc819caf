"""Compiles Python functions to native code with Numba, and keeps the result on disk."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core import codegen, event
from numba.core.dispatcher import Dispatcher

from warploom.runtime.notices import report_compiling, report_no_cache

# NUMBA_CPU_FEATURES overrides the host's, which lets an AVX-512 machine test the AVX2 code.
CPU_FEATURES: str = numba.config.CPU_FEATURES or ""
if numba.config.CPU_FEATURES is None:
    CPU_FEATURES = codegen.get_host_cpu_features()

# The numpy error model drops Python's zero-division checks: kernels never raise.
_OPTIONS = {"error_model": "numpy"}

cpu_function = numba.njit(**_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""Decorates a function that only CPU kernels call."""

cpu_inline = numba.njit(
    **_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)
"""The same, for one that is too large for LLVM to inline, and too brief to be worth a call."""


def compile_native(
    function: Callable[..., None], signature: Any, name: str, **bindings: Any
) -> Any:
    """`function` as a C function of this signature, with `bindings` added to its globals.

    Numba's cache misses edits to the functions that a kernel calls, and two processes that add
    different signatures to one function's index can swap their code. So each compilation gets a
    function, and with it a cache file, of its own, named after all that it depends on.
    """
    assert isinstance(function, FunctionType)
    sources = [inspect.unwrap(bound) for bound in (function, *bindings.values())]
    identity: list[object] = [name, str(signature), CPU_FEATURES, str(numba.config.CPU_NAME)]
    identity += [_digest(Path(inspect.getfile(source)).parent) for source in sources]
    identity += [_constants(source) for source in sources]
    unique = FunctionType(function.__code__, {**function.__globals__, **bindings})
    unique.__qualname__ = f"{name}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"

    with event.install_listener("numba:compile", _Announcer(name)):
        try:
            return numba.cfunc(signature, cache=True, **_OPTIONS)(unique)
        except (OSError, RuntimeError):  # Numba found no folder that it can write to.
            compiled = numba.cfunc(signature, **_OPTIONS)(unique)
            report_no_cache()
            return compiled


class _Announcer(event.Listener):
    def __init__(self, name: str) -> None:
        self._unannounced = [name]

    def on_start(self, _event: Any) -> None:
        while self._unannounced:
            report_compiling(self._unannounced.pop())

    def on_end(self, _event: Any) -> None:
        pass


def _constants(function: Any) -> list[object]:
    """The numbers that get compiled into a function and its callees, wherever they are defined."""
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    callees = [_constants(each.py_func) for each in used if isinstance(each, Dispatcher)]
    return [*(each for each in used if isinstance(each, int | float)), *callees]


@functools.cache
def _digest(folder: Path) -> str:
    """Covers a kernel's own package, and what it shares in `runtime/cpu` and `primitives/cpu`."""
    files = sorted([*folder.glob("*.py"), *Path(__file__).parents[2].glob("*/cpu/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
