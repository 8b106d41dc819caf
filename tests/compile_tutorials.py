"""Compiles the tutorials' steps for sm_90 without a GPU, and prints what ptxas says, as JSON."""

import json
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import triton
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.jit import JITFunction

import tutorials
from tests.ops.compile_only import AbsentDriver
from tutorials.running import arguments_of

# The smallest sizes, since Triton makes a constant of each argument that is 1.
SIZES = {"attention": (1, 256, 1), "fp8_gemm": (128, 128, 256), "mixed_gemm": (256, 128)}


def describe(step, inputs):
    kernels, run = [], JITFunction.run

    def compile_instead(*args, warmup, **options):
        kernels.append(run(*args, warmup=True, **options))

    with mock.patch.object(JITFunction, "run", compile_instead):
        step(**arguments_of(step, inputs))
    (kernel,) = kernels
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step.ptx").write_text(kernel.asm["ptx"])
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "step.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return {"shared": kernel.metadata.shared, "ptxas": done.stderr}


def main():
    triton.runtime.driver.set_active(AbsentDriver(90))
    report = {}
    with mock.patch("tutorials.running.multiprocessors", return_value=132):
        for topic, sizes in SIZES.items():
            problem, steps = tutorials.load(topic)
            for name, step in steps.items():
                report[f"{topic}/{name}"] = describe(step, problem.make(*sizes, "cpu"))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
