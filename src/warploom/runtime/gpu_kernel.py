"""Triton kernels: how they are declared and launched, across the Triton versions we support."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import triton
from torch import Tensor

from warploom.runtime import compat, modes
from warploom.runtime.device import gpu
from warploom.runtime.notices import compile_log, report_compiling
from warploom.runtime.plans import note_launch
from warploom.runtime.specialization import FIXED, FREE, VARYING, as_compiled, specialize

INTERPRETED: bool = triton.knobs.runtime.interpret

# Whether `run_config` compiles for other lengths too. Tests and benchmarks turn it off.
precompiles = not INTERPRETED

_COMPILING_THREADS = 8
_MAX_SIGNATURES = 1024  # A kernel.

Config = TypeVar("Config")

_precompiled: set[Hashable] = set()


def gpu_kernel(*varying: str, language: Any = triton) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Decorates a Triton or Gluon kernel, which is called as `kernel(grid, *args, **constants)`.

    Triton compiles again when an integer becomes 1 or a multiple of 16, or a pointer changes its alignment. `varying`
    names the arguments that change with lengths, and so must not count. An argument may be a tuple of others. The first
    is, or starts with, a tensor.

    Telling those traits costs more than a launch. A caller whose lengths seldom repeat, so that it cannot be planned,
    may pass `signature=`: any value that is equal only between launches with equal traits. The interpreter checks that.

    From sm_90 on, a kernel may start before the one ahead of it has finished (programmatic dependent launch, PDL).
    Every program must call `pdl_sync` before it touches memory.
    """
    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        jitted = language.jit(function)
        parameters = inspect.signature(function).parameters
        names = list(parameters)
        roles = [_role(parameter, varying) for parameter in parameters.values()]
        # By device, traits and constants: a kernel, and the values of its last parameters.
        known: dict[Hashable, tuple[Any, tuple]] = {}
        signed: dict[Hashable, Any] = {}  # The same by device, signature and constants. In the interpreter, traits.

        def through_triton(grid: tuple[int, ...], args: tuple, constants: dict[str, Any]) -> Any:
            """Runs the interpreter, or else gives the compiled kernel."""
            first = args[0][0] if isinstance(args[0], tuple) else args[0]
            has_pdl = gpu(first.device).capability >= 90
            # Triton 3.9 warns unless fusing multiplies and adds is chosen explicitly.
            options = constants | {"grid": grid, "launch_pdl": has_pdl, "enable_fp_fusion": True}
            if INTERPRETED:
                return jitted.run(*args, warmup=False, **options)
            with _announcing() if compile_log.isEnabledFor(logging.INFO) else _SILENT:
                return jitted.run(*map(as_compiled, args, roles), warmup=True, **options)

        def launch(grid: tuple[int, ...], *args: Any, signature: Hashable = None, **constants: Any) -> None:
            if 0 in grid:
                return
            if INTERPRETED:
                if signature is not None:
                    traits = specialize(args, roles)[0]
                    assert signed.setdefault((signature, *constants.items()), traits) == traits, signature
                through_triton(grid, args, constants)
                return
            if (kernels := modes.compiled_only.get()) is not None:
                kernels.add(through_triton(grid, args, constants))
                return
            grid, device = (*grid, 1, 1)[:3], compat.current_device()
            short_key = None if signature is None else (device, signature, *constants.items())
            found, values = signed.get(short_key), args
            if found is None:
                traits, values = specialize(args, roles)
                found = known.get(key := (device, traits, *constants.items()))
                if found and short_key and len(signed) < _MAX_SIGNATURES:
                    signed[short_key] = found
            if found:
                kernel, last = found
                compat.launch(kernel, grid, compat.current_stream(device), values + last)
            else:  # Triton's own launch loads the kernel, and checks that it can reach the tensors.
                kernel = through_triton(grid, args, constants)
                last = tuple(constants[name] for name in names[len(args):])
                kernel[grid](*args, *last)
                known[key] = kernel, last
            if (tracer := modes.tracer.get()) is not None:
                tracer.kernel(function.__name__)
            note_launch(functools.partial(compat.prepare_launch, kernel, grid), args + last)

        return launch

    return decorate


def _role(parameter: inspect.Parameter, varying: tuple[str, ...]) -> int:
    if "constexpr" in str(parameter.annotation):  # As Triton tells them.
        return FIXED
    return VARYING if parameter.name in varying else FREE


def compile_only() -> contextlib.AbstractContextManager[Any]:
    """Launches inside compile, and run nothing. Gives the compiled kernels."""
    kernels = modes.compiled_only.get()
    return modes.setting(modes.compiled_only, set() if kernels is None else kernels)


def run_config(launch: Callable[[Config], None], chosen: Config, others: Iterable[Config], key: Hashable) -> None:
    """Runs `launch(chosen)`. The first call with a given `key` compiles the others too.

    Lengths choose the config, so without this a new length could stall a running service, or a graph capture, on the
    compiler. `key` holds whatever else decides the compiled code.
    """
    if precompiles and key not in _precompiled and not modes.fixed_lengths.get():
        with compile_side_by_side():
            for config in others:
                launch(config)
        _precompiled.add(key)
    launch(chosen)


@contextlib.contextmanager
def compile_side_by_side() -> Iterator[None]:
    """Launches inside run nothing. Their kernels compile in threads, and are ready on leaving."""
    if modes.compiled_only.get() is not None:  # That caller wants the kernels themselves.
        yield
        return
    with ThreadPoolExecutor(_COMPILING_THREADS) as threads, _announcing(), triton.AsyncCompileMode(threads
                                                                                                   ), compile_only():
        yield


def dtypes_of(*tensors: Tensor | None) -> tuple[Hashable, ...]:
    return tuple(None if tensor is None else tensor.dtype for tensor in tensors)


_SILENT = contextlib.nullcontext()


@contextlib.contextmanager
def _announcing() -> Iterator[None]:
    def listen(*, src: Any, cache_hit: bool, **_: Any) -> None:
        if not cache_hit:
            report_compiling(src.name)

    knobs = triton.knobs.compilation
    previous, knobs.listener = knobs.listener, knobs.listener or listen
    try:
        yield
    finally:
        knobs.listener = previous
