"""CPU kernels: how they are declared, launched, and recorded for replay."""

import contextlib
import struct
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from numba import types
from torch import Tensor

from warploom.runtime.cpu import team
from warploom.runtime.cpu.compiler import compile_native, cpu_function
from warploom.runtime.cpu.pointer import Pointer


@dataclass(frozen=True, slots=True)
class Typed:
    """A tensor that arrives as a subclass of `Pointer`, which tells the compiler more than a dtype."""

    tensor: Tensor
    dtype: Pointer

    def data_ptr(self) -> int:
        return self.tensor.data_ptr()


Argument = Tensor | Typed | int | float | tuple[int, ...] | None

_SCALARS = {int: types.int64, bool: types.int64, float: types.float64, type(None): types.none}

# Handing work to another thread costs about as much as this many elements.
_ELEMENTS_WORTH_A_THREAD = 16384

body: Any = None  # `compile_native` binds a kernel's body here, in its own copy of `_entry`.


def _entry(arguments: Any, first: int, last: int) -> None:
    body(first, last, *arguments[0])


class CpuKernel:
    """Decorates `body(first, last, *arguments)`, which computes units `first` to `last - 1`.

    Units must be independent: they run in any order, on any thread. A tensor arrives as a `Pointer`. The body is
    compiled once for each combination of dtypes and of None arguments.
    """
    def __init__(self, function: Callable[..., None]) -> None:
        package = function.__module__.removeprefix("warploom.ops.").partition(".")[0]
        self._name = package + function.__name__
        self._body = cpu_function(function)
        self._variants: dict[tuple, tuple[Any, struct.Struct]] = {}

    def __call__(self, units: int, unit_size: int, *arguments: Argument) -> None:
        """Runs all units. `unit_size` is roughly how many elements one of them touches."""
        if units == 0:
            return
        kinds, words = _flatten(arguments)
        compiled, layout = self._variants.get(kinds) or self._compile(kinds)
        grain = max(1, _ELEMENTS_WORTH_A_THREAD // max(1, unit_size))
        launch = layout.pack(layout.size // 8, compiled.address, units, grain, *words)
        if (recording := _recording.get()) is not None:
            recording.add(launch, arguments)
        team.run(launch)

    def _compile(self, kinds: tuple) -> tuple[Any, struct.Struct]:
        fields = types.Tuple([_numba_type(kind) for kind in kinds])
        signature = types.void(types.CPointer(fields), types.int64, types.int64)
        compiled = compile_native(_entry, signature, self._name, body=self._body)
        codes = "".join(_struct_code(kind) for kind in kinds)
        layout = struct.Struct("q" * team.HEADER_WORDS + codes)
        return self._variants.setdefault(kinds, (compiled, layout))


def _flatten(arguments: tuple[Any, ...]) -> tuple[tuple, list[float]]:
    """Each argument's kind (a dtype, a tuple's length, or a type), and all their 8-byte words."""
    kinds: list[object] = []
    words: list[float] = []
    for argument in arguments:
        if (kind := type(argument)) in _SCALARS:  # Asking whether it is a tensor is slow.
            kinds.append(kind)
            words.append(argument or 0)
        elif isinstance(argument, tuple):
            kinds.append(len(argument))
            words += argument
        else:
            kinds.append(argument.dtype)
            words.append(argument.data_ptr())
    return tuple(kinds), words


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, Pointer):
        return kind
    if isinstance(kind, int):
        return types.UniTuple(types.int64, kind)
    return _SCALARS[kind] if kind in _SCALARS else Pointer(kind)


def _struct_code(kind: Any) -> str:
    return f"{kind}q" if isinstance(kind, int) else "d" if kind is float else "q"


class Recording:
    """Launches that can run again in one native call, on the tensors that they first had."""
    def __init__(self) -> None:
        self._program = b""
        self._keep_alive: list[tuple[Argument, ...]] = []

    def add(self, launch: bytes, arguments: tuple[Argument, ...]) -> None:
        self._program += launch
        self._keep_alive.append(arguments)

    def replay(self) -> None:
        team.run(self._program)


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """Records the kernels that this thread runs. Torch's own operators are not recorded."""
    recording = Recording()
    token = _recording.set(recording)
    try:
        yield recording
    finally:
        _recording.reset(token)
