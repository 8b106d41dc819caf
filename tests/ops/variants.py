"""Notes what Triton is asked to compile, and compiles it later, only as far as a check needs.

Laying a kernel out shows its shared memory and its waits, in a quarter of a compilation's time.
"""

import contextlib
import functools
import re
from pathlib import Path
from unittest import mock

import triton
from triton._C.libtriton import nvidia
from triton.backends.nvidia.compiler import CUDABackend

_compile, _make_llir = triton.compiler.compile, CUDABackend.make_llir
_add_allocation = nvidia.passes.ttgpuir.add_allocate_shared_memory_nv

# What the rest of the compiler has to handle: operations, inline assembly, and narrow floats.
_PARTS = re.compile(r'\b(?:tt|ttg|ttng|arith|math)\.\w+|inline_asm "[^"]*"|x(?:f8|b?f16)')


class Variant:
    """Takes the place of `triton.compile`, and so of a kernel in Triton's own cache."""
    def __init__(self, source, **options):
        self.name, self._compile = source.name, functools.partial(_compile, source, **options)
        self._is_gluon = source.fn.is_gluon()

    def lay_out(self):
        with _stopping_before_llvm(self.name):
            kernel = self._compile()
        self.shared, self.hash, code = kernel.metadata.shared, kernel.hash, kernel.asm["ttgir"]
        self.waits = re.search(r"griddepcontrol\.wait|grid_dependency_wait", code) is not None
        # Triton's issue 9433: such a product may still read registers that are being reused.
        from_registers = re.search(r"warp_group_dot %[^:]*: tensor<", code)
        is_pending = re.search(r"pendings = [1-9]", code) and not self._is_gluon
        self.overtakes = bool(from_registers and is_pending)
        self.parts = {(self.name, part) for part in _PARTS.findall(code)}

    def finish(self):
        kernel = self._compile()
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared == self.shared
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == self.waits


def defer_compilation():
    triton.compiler.compile = Variant


def compile_all(variants):
    """Lays all out, and takes enough through ptxas to cover every part of every kernel."""
    for variant in variants:
        variant.lay_out()
    missing = set().union(*(variant.parts for variant in variants))
    while missing:
        best = max(variants, key=lambda v: (len(v.parts & missing), v.shared, v.hash))
        best.finish()
        missing -= best.parts
    fields = ("name", "shared", "waits", "overtakes")
    return [{field: getattr(variant, field) for field in fields} for variant in variants]


class _Stop(Exception):
    pass


@contextlib.contextmanager
def _stopping_before_llvm(name):
    def allocate(backend, module, metadata, *rest):
        def add_last_pass(passes, *options):
            _add_allocation(passes, *options)
            passes.run(module, "allocate")
            raise _Stop

        last = mock.patch.object(nvidia.passes.ttgpuir, _add_allocation.__name__, add_last_pass)
        with last, contextlib.suppress(_Stop):
            _make_llir(backend, module, metadata, *rest)
        metadata.update(name=name, shared=module.get_int_attr("ttg.shared"))
        return ""

    stages = {"make_llir": allocate, "make_ptx": lambda *_: "", "make_cubin": lambda *_: b""}
    with mock.patch.multiple(CUDABackend, **stages), triton.knobs.cache.scope():
        # A folder of their own, so that no launch ever finds a kernel without a binary.
        triton.knobs.cache.dir = str(Path(triton.knobs.cache.dir, "warploom-layouts"))
        yield
