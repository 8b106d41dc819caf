"""Atomic access to int64 words, locks and indirect calls, for the team's native loops.

Every access is sequentially consistent. The locks are CPython's own: they exist on every platform, and need no GIL.
"""

import platform
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from warploom.runtime.cpu.pointer import I32, I64, Pointer, call_llvm

Words = Pointer(torch.int64)

_ORDER = "seq_cst"
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_OPAQUE = ir.IntType(8).as_pointer()


def _emitter(function: Any) -> Any:
    """Adapts `function(builder, *args)` to Numba's code generator signature."""
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        result = function(builder, *args)
        return context.get_dummy_value() if signature.return_type == types.none else result

    return emit


@intrinsic
def read(_context: Any, word: Any) -> Any:
    return types.int64(Words), _emitter(lambda b, word: b.load_atomic(word, _ORDER, 8))


@intrinsic
def exchange(_context: Any, word: Any, value: Any) -> Any:
    """Stores `value`, and returns what the word held."""
    emit = _emitter(lambda b, word, value: b.atomic_rmw("xchg", word, value, _ORDER))
    return types.int64(Words, types.int64), emit


@intrinsic
def subtract(_context: Any, word: Any, amount: Any) -> Any:
    """Subtracts `amount`, and returns what the word held."""
    emit = _emitter(lambda b, word, amount: b.atomic_rmw("sub", word, amount, _ORDER))
    return types.int64(Words, types.int64), emit


@intrinsic
def replace(_context: Any, word: Any, old: Any, new: Any) -> Any:
    """Stores `new` if the word holds `old`, and says whether it did."""
    emit = _emitter(lambda b, *args: b.extract_value(b.cmpxchg(*args, _ORDER, _ORDER), 1))
    return types.boolean(Words, types.int64, types.int64), emit


@intrinsic
def pause(_context: Any) -> Any:
    """Tells the core that this is a spin loop."""
    def emit(builder: ir.IRBuilder) -> None:
        if _X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.none(), _emitter(emit)


@intrinsic
def new_lock(_context: Any) -> Any:
    emit = _emitter(lambda b: b.ptrtoint(call_llvm(b, "PyThread_allocate_lock", _OPAQUE), I64))
    return types.int64(), emit


@intrinsic
def acquire(_context: Any, lock: Any) -> Any:
    def emit(builder: ir.IRBuilder, lock: ir.Value) -> None:
        call_llvm(builder, "PyThread_acquire_lock", I32, builder.inttoptr(lock, _OPAQUE), I32(1))

    return types.none(types.int64), _emitter(emit)


@intrinsic
def release(_context: Any, lock: Any) -> Any:
    def emit(builder: ir.IRBuilder, lock: ir.Value) -> None:
        call_llvm(builder, "PyThread_release_lock", ir.VoidType(), builder.inttoptr(lock, _OPAQUE))

    return types.none(types.int64), _emitter(emit)


@intrinsic
def address_of(_context: Any, words: Any) -> Any:
    return types.int64(Words), _emitter(lambda b, words: b.ptrtoint(words, I64))


@intrinsic
def words_at(_context: Any, address: Any) -> Any:
    return Words(types.int64), _emitter(lambda b, at: b.inttoptr(at, I64.as_pointer()))


@intrinsic
def call_kernel(_context: Any, address: Any, arguments: Any, first: Any, last: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value, *args: ir.Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
        builder.call(builder.inttoptr(address, signature.as_pointer()), args)

    return types.none(types.int64, Words, types.int64, types.int64), _emitter(emit)
