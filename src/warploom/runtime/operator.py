"""Connects an operator's public call to its backends and to torch.compile."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import torch

from warploom.runtime import backends, compat, modes
from warploom.runtime.checks import checks_values
from warploom.runtime.errors import BackendError

OPERATORS: dict[str, "Operator"] = {}

LIBRARY = torch.library.Library("warploom", "DEF")


class Operator:
    """Runs checked arguments on the fastest backend that accepts them.

    Each backend is a function with the reference's name and arguments, in a module beside it that is imported on first
    use: `cpu` or `triton`. It fills the tensors named in `writes`. The first argument decides device and dtype. Many
    arguments come as one NamedTuple.

    An operator with Hopper kernels gives `sm90_declines`, which returns the reason why they cannot run a call. Both GPU
    backends are then in `dispatch`, whose function also takes `sm90`: whether it may use them.

    `check_values` takes the same arguments, and checks the indices in them. It runs on the CPU always, and on a GPU,
    where it has to wait for the device, under WARPLOOM_CHECK=1.

    `takes_any` says that only device and dtype decide the backend, so the choice is remembered.
    """
    def __init__(
        self, reference: Callable[..., None], *, writes: tuple[str, ...], name: str = "",
        sm90_declines: Callable[..., str | None] | None = None, check_values: Callable[..., None] | None = None,
        is_listed: bool = True, takes_any: bool = False
    ) -> None:
        self.name = name or reference.__name__
        self._package, self._function = reference.__module__.rpartition(".")[0], reference.__name__
        self._sm90_declines, self._check_values = sm90_declines, check_values
        self._chosen: dict[tuple, str] | None = {} if takes_any else None
        if is_listed:
            OPERATORS[self.name] = self

        first = next(iter(reference.__annotations__.values()))
        self._takes_tuple = hasattr(first, "_fields")

        def run(*args: Any) -> None:
            self._run(*([first(*args)] if self._takes_tuple else args))

        signature = inspect.signature(first if self._takes_tuple else reference)
        run.__signature__ = signature.replace(return_annotation=None)  # type: ignore[attr-defined]
        LIBRARY.define(self.name + torch.library.infer_schema(run, mutates_args=writes))
        LIBRARY.impl(self.name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"warploom::{self.name}", lambda *_: None, lib=LIBRARY)
        self._traceable = getattr(torch.ops.warploom, self.name).default

    def __call__(self, *args: Any) -> None:
        if torch.compiler.is_compiling():
            self._traceable(*(args[0] if self._takes_tuple else args))
        else:
            self._run(*args)

    def choose(self, device: torch.device, dtype: torch.dtype, args: tuple = ()) -> str:
        """The backend for a call. Without `args`, for a call of an ordinary shape."""
        reasons = {}
        for name in backends.candidates(device):
            reason = backends.declines(name, device, dtype) or self._declines(name, device, args)
            if reason is None:
                return name
            reasons[name] = reason
        refusals = "; ".join(f"the {name} backend declines: {why}" for name, why in reasons.items())
        raise BackendError(f"{self.name}: {refusals}")

    def _declines(self, backend: str, device: torch.device, args: tuple) -> str | None:
        if _implementation(self._package, self._function, backend, bool(self._sm90_declines)) is None:
            return "it has no kernel for this operator"
        if args and backend == "hopper" and self._sm90_declines:
            return self._sm90_declines(*args)
        if args and backend == "portable":
            return backends.declines_fp8(device, args[0] if self._takes_tuple else args)
        return None

    def _run(self, *args: Any) -> None:
        if (tracer := modes.tracer.get()) is not None:
            with tracer.operator(self.name, args):
                self._run_backend(args)
        else:
            self._run_backend(args)

    def _run_backend(self, args: tuple) -> None:
        first = args[0][0] if self._takes_tuple else args[0]
        device = first.device
        if self._chosen is None:
            backend = self.choose(device, first.dtype, args)
        else:
            key = (device, first.dtype, backends.forced_backend())
            backend = self._chosen.get(key) or self._chosen.setdefault(key, self.choose(device, first.dtype))
        if self._check_values is not None and _should_check_values(device):
            self._check_values(*args)
        run = _implementation(self._package, self._function, backend, bool(self._sm90_declines))
        if backend == "reference":
            with torch.no_grad():
                run(*args)
        elif device.type == "cuda" and device.index != compat.current_device():
            with torch.cuda.device(device):  # Triton launches on the current device.
                run(*args)
        else:
            run(*args)


@functools.cache
def _implementation(package: str, function: str, backend: str, has_sm90: bool) -> Any:
    def find(module: str) -> Any:
        name = f"{package}.{module}"
        return getattr(importlib.import_module(name), function, None) if importlib.util.find_spec(name) else None

    if backend in ("reference", "cpu"):
        return find(backend)
    if dispatch := find("dispatch"):
        return functools.partial(dispatch, sm90=backend == "hopper")
    return find("triton") if backend == "portable" or has_sm90 else None


def _should_check_values(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and checks_values() and modes.compiled_only.get() is None)
