"""Compiles Python functions to native code with Numba, and keeps the result on disk."""

import functools
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from llvmlite import binding as llvm
from numba.core import codegen, event, sigutils
from numba.core.dispatcher import Dispatcher

from warploom.runtime.cpu.cache import CachedFunction
from warploom.runtime.cpu.interrupts import interrupts_between_passes
from warploom.runtime.device import format_bytes, room_under_ulimits
from warploom.runtime.memory import needs_host_memory, shortage
from warploom.runtime.notices import report_compiling

# NUMBA_CPU_FEATURES overrides the host's, which lets an AVX-512 machine test the AVX2 code.
CPU_FEATURES: str = numba.config.CPU_FEATURES or ""
if numba.config.CPU_FEATURES is None:
    CPU_FEATURES = codegen.get_host_cpu_features()
_CPU_NAME = llvm.get_host_cpu_name() if numba.config.CPU_NAME is None else numba.config.CPU_NAME

_COMPILER_BYTES, _BLAS_BYTES_A_THREAD = 96 * 2**20, 48 * 2**20

# The numpy error model drops Python's zero-division checks: kernels never raise.
_OPTIONS = {"error_model": "numpy"}

cpu_function = numba.njit(**_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""Decorates a function that only CPU kernels call."""

cpu_inline = numba.njit(**_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
"""The same, for one that is too large for LLVM to inline, and too brief to be worth a call."""


def compile_native(function: Callable[..., None], signature: Any, name: str, **bindings: Any) -> Any:
    """`function` as a C function of this signature, with `bindings` added to its globals.

    Numba's cache misses edits to the functions that a kernel calls, and two processes that add different signatures to
    one function's index can swap their code. So each compilation gets a function, and with it a cache file, of its own,
    named after all that it depends on.
    """
    assert isinstance(function, FunctionType)
    sources = [inspect.unwrap(bound) for bound in (function, *bindings.values())]
    identity: list[object] = [name, str(signature), CPU_FEATURES, _CPU_NAME]
    identity += [_digest(Path(inspect.getfile(source)).parent) for source in sources]
    identity += [_constants(source) for source in sources]
    unique = FunctionType(function.__code__, {**function.__globals__, **bindings})
    unique.__qualname__ = f"{name}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"

    _check_room()
    with (
            needs_host_memory("the kernel compiler"),
            interrupts_between_passes(),
            event.install_listener("numba:compile", _Announcer(name)),
    ):
        compiled = CachedFunction(unique, sigutils.normalize_signature(signature), {}, _OPTIONS)
        compiled.enable_caching()
        compiled.compile()
    return compiled


@functools.cache
def converts_float16() -> bool:
    """Whether the processor has instructions for it, such as x86's F16C.

    If not, LLVM calls a function of its runtime library, which Numba lacks: the process aborts.
    """
    probe = "define float @widen(half %x) { %y = fpext half %x to float  ret float %y }"
    machine = llvm.Target.from_default_triple().create_target_machine(_CPU_NAME, CPU_FEATURES)
    assembly = machine.emit_assembly(llvm.parse_assembly(probe))
    return "extendhfsf2" not in assembly and "h2f" not in assembly


def _check_room() -> None:
    """Out of memory, LLVM aborts the process, and the BLAS that Numba loads from SciPy hangs."""
    size, room = _COMPILER_BYTES, room_under_ulimits()
    if "scipy.linalg" not in sys.modules and importlib.util.find_spec("scipy"):
        size += _BLAS_BYTES_A_THREAD * torch.get_num_threads()
    if size > room:
        cause = f"{format_bytes(size)} needed, {format_bytes(room)} free"
        raise shortage("the kernel compiler", cause)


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
    """Covers a kernel's own package, and what it shares in `runtime`, `primitives` and `quant`."""
    root = Path(__file__).parents[2]
    files = sorted(
        [*folder.glob("*.py"), *root.glob("*/cpu/*.py"), *root.glob("*/cpu.py"), *root.glob("quant/kv/*.py")]
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
