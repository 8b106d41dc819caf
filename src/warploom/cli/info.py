"""`warploom info`."""

import platform
from importlib import metadata
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import warploom.api
from warploom.cli import options
from warploom.runtime.device import format_bytes, free_memory, gpu, resolve_device
from warploom.runtime.errors import BackendError
from warploom.runtime.operator import OPERATORS

_PACKAGES = ("torch", "triton", "numba", "transformers")


@options.takes("device")
def info(**given: Any) -> None:
    """Shows the device, the versions, and the backend that each operator would use."""
    chosen = resolve_device(given["device"])
    table = Table.grid(padding=(0, 2))
    table.add_row("device", f"{chosen}: {_describe(chosen)}")
    table.add_row("free memory", format_bytes(free_memory(chosen)))
    table.add_row()
    table.add_row("warploom", warploom.__version__)
    table.add_row("python", platform.python_version())
    for package in _PACKAGES:
        table.add_row(package, _version(package))
    table.add_row()
    for name in sorted([*OPERATORS, "paged_attention"]):
        try:
            backend = OPERATORS[name.removeprefix("paged_")].choose(chosen, torch.bfloat16)
        except BackendError as error:
            backend = f"none ({error})"
        table.add_row(name, backend)
    Console(markup=False, highlight=False).print(table)


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, sm_{gpu(device).capability}"
    from warploom.primitives.cpu.vector import REGISTER_LANES  # Imports Numba.

    threads = torch.get_num_threads()
    return f"{platform.machine()}, {threads} threads, {32 * REGISTER_LANES}-bit vectors"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
