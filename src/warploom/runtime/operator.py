"""Connects an operator's public call to its backends and to torch.compile."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from warploom.runtime import backends
from warploom.runtime.checks import checks_values
from warploom.runtime.errors import BackendError

OPERATORS: dict[str, "Operator"] = {}

LIBRARY = torch.library.Library("warploom", "DEF")


class Operator:
    """Runs checked arguments on the fastest backend that accepts them.

    A backend is a module beside the reference, named after the backend and imported on first
    use. Its `run` takes the reference's arguments and fills the tensors named in `writes`. An
    optional `declines`, with the same arguments, returns the reason why it cannot. The first
    argument decides device and dtype. If the reference has another name, such as `backward`, it
    is a second operator of the same package, and the backends' functions have that name too.

    `check_values` also takes those arguments, and checks the indices in them. It runs on the CPU
    always, and on a GPU, where it has to wait for the device, under WARPLOOM_CHECK=1.
    """

    def __init__(
        self,
        reference: Callable[..., None],
        *,
        writes: tuple[str, ...],
        check_values: Callable[..., None] | None = None,
        is_listed: bool = True,
    ) -> None:
        self._package = reference.__module__.rpartition(".")[0]
        self._check_values = check_values
        self._function = reference.__name__
        suffix = "" if self._function == "run" else f"_{self._function}"
        self.name = name = self._package.rpartition(".")[2] + suffix
        if is_listed:
            OPERATORS[name] = self

        LIBRARY.define(name + torch.library.infer_schema(reference, mutates_args=writes))
        LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"warploom::{name}", lambda *_: None, lib=LIBRARY)
        self._traceable = getattr(torch.ops.warploom, name).default

    def __call__(self, *args: Any) -> None:
        if torch.compiler.is_compiling():
            self._traceable(*args)
        else:
            self._run(*args)

    def choose(self, device: torch.device, dtype: torch.dtype, args: tuple = ()) -> str:
        """The backend for a call. Without `args`, for a call of an ordinary shape."""
        reasons = {}
        for name in backends.candidates(device):
            reason = backends.declines(name, device, dtype) or self._declines(name, args)
            if reason is None:
                return name
            reasons[name] = reason
        refusals = "; ".join(f"the {name} backend declines: {why}" for name, why in reasons.items())
        raise BackendError(f"{self.name}: {refusals}")

    def _declines(self, backend: str, args: tuple) -> str | None:
        module = _backend_module(self._package, backend)
        if module is None:
            return "it has no kernel for this operator"
        return module.declines(*args) if args and hasattr(module, "declines") else None

    def _run(self, first: Tensor, *rest: Any) -> None:
        args, device = (first, *rest), first.device
        backend = self.choose(device, first.dtype, args)
        if self._check_values is not None and _should_check_values(device):
            self._check_values(*args)
        module = _backend_module(self._package, backend)
        run = getattr(module, self._function)
        if backend == "reference":
            with torch.no_grad():
                run(*args)
        elif device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):  # Triton launches on the current device.
                run(*args)
        else:
            run(*args)


@functools.cache
def _backend_module(package: str, backend: str) -> ModuleType | None:
    name = f"{package}.{backend}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def _should_check_values(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and checks_values())
