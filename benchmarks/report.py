"""A benchmark's command line, its check of results, and its table and JSON file."""

import argparse
import datetime
import json
import platform
import re
import threading
from importlib import metadata
from pathlib import Path

import torch

from benchmarks import timer


class Report:
    """Collects rows, prints each as it comes, and keeps `results/<name>-<device>.json` current."""
    def __init__(self, name, description, unit="us", parents=(), peers=()):
        """`peers` are packages whose versions to record, if they are installed."""
        parser = argparse.ArgumentParser(description=description, parents=parents)
        default = "cuda" if torch.cuda.is_available() else "cpu"
        parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
        parser.add_argument("--threads", type=int, default=2, help="CPU threads of all contenders")
        parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
        options = parser.parse_args()
        torch.set_num_threads(options.threads)
        torch.manual_seed(0)
        self.device = options.device
        if self.device == "cuda":
            from warploom.runtime import gpu_kernel

            gpu_kernel.precompiles = False  # A benchmark warms up its own lengths, and needs no others.
        self._path = options.out / f"{name}-{self.device}.json"
        self._content = {"unit": unit, **_environment(self.device, peers)}
        self._rows, self._lock = {}, threading.Lock()
        print(f"{name} on {self._content['hardware']}, in {unit}")

    def add(self, case, figures):
        """Figures for a case that has some join its row. Any thread may call this."""
        figures = {name: float(f"{value:.4g}") for name, value in figures.items()}
        with self._lock:
            self._rows.setdefault(case, {"case": case}).update(figures)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._content | {"rows": [*self._rows.values()]}, indent=1) + "\n")
            print(f"{case:40}", *(f"{name} {value:<8g}" for name, value in figures.items()), flush=True)

    def add_version(self, package, version):
        """Of a peer that runs under another interpreter. It is written with the next row."""
        with self._lock:
            self._content["versions"][package] = version

    def race(self, case, make, contenders, expected=None, tolerance=0.02):
        """Checks every contender against `expected`, by default the last one, then times them."""
        inputs = timer.cold_inputs(make)
        expected = (expected or [*contenders.values()][-1])(**inputs[0])
        for name, function in contenders.items():
            check(f"{case}: {name}", function(**inputs[0]), expected, tolerance)
        times = timer.microseconds(contenders, inputs, self.device)
        self.add(case, times)
        return times

    def randn(self, *shape):
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)


def check(what, actual, expected, tolerance):
    """Stops the benchmark unless every row's error is within `tolerance` of the row's size."""
    actual, expected = actual.float().reshape(expected.shape), expected.float()
    error, size = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
    if not (error <= tolerance * size).all():
        raise SystemExit(f"{what} is wrong: a row is off by {(error / size).max():.3g}")


def _environment(device, peers):
    installed = (name for name in peers if any(metadata.distributions(name=name)))
    packages = ("torch", "triton" if device == "cuda" else "numba", "transformers", *installed)
    versions = {package: metadata.version(package) for package in packages}
    return {
        "hardware": torch.cuda.get_device_name() if device == "cuda" else _processor(),
        "date": str(datetime.date.today()),
        "versions": versions,
    }


def _processor():
    facts = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    name = match[1] if (match := re.search(r"model name\s*: (.*)", facts)) else platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
