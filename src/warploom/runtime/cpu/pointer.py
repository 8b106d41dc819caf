"""The Numba type of a tensor inside a CPU kernel: a pointer that knows its torch dtype.

`p + n` moves it by n elements. `p[i]` reads any float as float32 and any integer as int64, and `p[i] = value` rounds to
nearest even, saturating in FP8. Nothing checks bounds.
"""

import functools
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from warploom.runtime.checks import FP8
from warploom.runtime.cpu.compiler import converts_float16

F32 = ir.FloatType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


class _Format(NamedTuple):
    """A float narrower than float32, which has 23 fraction bits and an exponent bias of 127."""

    stored: ir.IntType
    fraction_bits: int
    bias: int
    overflow: int  # The code of all that is too large.
    nan: int

    @property
    def subnormal_step(self) -> float:
        return 2.0**(1 - self.bias - self.fraction_bits)


_E4M3 = _Format(I8, fraction_bits=3, bias=7, overflow=0x7E, nan=0x7F)
_HALF = _Format(I16, fraction_bits=10, bias=15, overflow=0x7C00, nan=0x7E00)


class Pointer(types.Type):
    def __init__(self, element: torch.dtype, name: str = "pointer") -> None:
        self.element = element
        self.stored = F32 if element == torch.float32 else ir.IntType(8 * element.itemsize)
        self.value = types.float32 if element.is_floating_point else types.int64
        super().__init__(f"{str(element).removeprefix('torch.')}_{name}")

    def __reduce__(self) -> tuple[type, tuple]:
        return Pointer, (self.element,)

    if TYPE_CHECKING:  # What a value of this type can do inside a kernel.

        def __add__(self, elements: int) -> "Pointer":
            ...

        def __getitem__(self, at: int) -> Any:
            ...

        def __setitem__(self, at: int, value: Any) -> None:
            ...


@register_model(Pointer)
class PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, pointer.stored.as_pointer())


def _like(value: ir.Value, element: ir.Type) -> ir.Type:
    """`element`, as a vector if `value` is one."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def _constant(like: ir.Value, number: float) -> ir.Constant:
    is_vector = isinstance(like.type, ir.VectorType)
    return ir.Constant(like.type, [number] * like.type.count if is_vector else number)


def widen(builder: ir.IRBuilder, stored: ir.Value, dtype: torch.dtype) -> ir.Value:
    """Emits the conversion of a stored scalar or vector to float32. One integer becomes int64."""
    if dtype == torch.bfloat16:
        bits = builder.zext(stored, _like(stored, I32))
        return builder.bitcast(builder.shl(bits, _constant(bits, 16)), _like(stored, F32))
    if dtype == torch.float16:
        if not converts_float16():
            return _widen_half(builder, stored)
        half = builder.bitcast(stored, _like(stored, ir.HalfType()))
        return builder.fpext(half, _like(stored, F32))
    if dtype == FP8:
        return _widen_fp8(builder, stored)
    if dtype == torch.float32:
        return stored
    is_vector = isinstance(stored.type, ir.VectorType)
    return builder.sitofp(stored, _like(stored, F32)) if is_vector else builder.sext(stored, I64)


def narrow(builder: ir.IRBuilder, value: ir.Value, dtype: torch.dtype) -> ir.Value:
    """Emits the reverse of `widen`."""
    if dtype == torch.bfloat16:
        bits = builder.bitcast(value, _like(value, I32))
        odd = builder.and_(builder.lshr(bits, _constant(bits, 16)), _constant(bits, 1))
        rounded = builder.add(bits, builder.add(odd, _constant(bits, 0x7FFF)))
        is_nan = builder.fcmp_unordered("uno", value, value)  # Rounding could make it a number.
        rounded = builder.select(is_nan, _constant(bits, 0x7FC00000), rounded)
        return builder.trunc(builder.lshr(rounded, _constant(bits, 16)), _like(value, I16))
    if dtype == torch.float16:
        if not converts_float16():
            return _round_to(builder, value, _HALF)
        half = builder.fptrunc(value, _like(value, ir.HalfType()))
        return builder.bitcast(half, _like(value, I16))
    if dtype == FP8:
        return _round_to(builder, value, _E4M3)
    if dtype == torch.float32:
        return value
    stored = _like(value, ir.IntType(8 * dtype.itemsize))
    if isinstance(stored, ir.VectorType):  # Vectors hold floats, even of whole numbers.
        value = builder.fptosi(value, _like(value, I32))
    return builder.trunc(value, stored)


def _widen_half(builder: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    """No float32 on the way is subnormal: those are slow, and a thread may flush them to 0."""
    bits, floats = builder.zext(stored, _like(stored, I32)), _like(stored, F32)
    word = functools.partial(_constant, bits)
    size = builder.and_(bits, word(0x7FFF))
    is_finite = builder.icmp_signed("<", size, word(_HALF.overflow))
    rebias = builder.select(is_finite, word((127 - _HALF.bias) << 23), word((0xFF - 0x1F) << 23))
    normal = builder.add(builder.shl(size, word(23 - _HALF.fraction_bits)), rebias)
    steps = builder.sitofp(size, floats)
    subnormal = builder.fmul(steps, _constant(steps, _HALF.subnormal_step))
    is_subnormal = builder.icmp_signed("<", size, word(1 << _HALF.fraction_bits))
    code = builder.select(is_subnormal, builder.bitcast(subnormal, bits.type), normal)
    sign = builder.shl(builder.xor(bits, size), word(16))
    return builder.bitcast(builder.or_(code, sign), floats)


def _widen_fp8(builder: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    """Through float16, in which these bits are worth 256 times less, subnormals included."""
    bits = builder.sext(stored, _like(stored, I16))
    half = functools.partial(_constant, bits)
    bits = builder.shl(bits, half(7))
    # Only NaN's code carries into the exponent's top bit, and so becomes NaN again.
    carry = builder.add(builder.and_(bits, half(_E4M3.nan << 7)), half(1 << 7))
    bits = builder.or_(builder.and_(bits, half(0xBFFF)), builder.and_(carry, half(0x4000)))
    value = widen(builder, bits, torch.float16)
    return builder.fmul(value, _constant(value, 256))


def _round_to(builder: ir.IRBuilder, value: ir.Value, to: _Format) -> ir.Value:
    dropped, first_normal = 23 - to.fraction_bits, 1 << to.fraction_bits
    bits = builder.bitcast(value, _like(value, I32))
    word = functools.partial(_constant, bits)
    size = builder.and_(bits, word(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, word(dropped)), word(1))
    rounded = builder.add(size, builder.add(odd, word(2**(dropped - 1) - 1)))
    normal = builder.sub(builder.lshr(rounded, word(dropped)), word((127 - to.bias) * first_normal))
    # The last bit of this sum is worth one subnormal step, so the addition does the rounding.
    rounder = _constant(value, to.subnormal_step * 2**23)
    subnormal = builder.bitcast(builder.fadd(builder.bitcast(size, value.type), rounder), bits.type)
    is_subnormal = builder.icmp_signed("<", normal, word(first_normal))
    code = builder.select(is_subnormal, builder.and_(subnormal, word(2 * first_normal - 1)), normal)
    overflows = builder.icmp_signed(">", code, word(to.overflow))
    code = builder.select(overflows, word(to.overflow), code)
    code = builder.select(builder.fcmp_unordered("uno", value, value), word(to.nan), code)
    sign = builder.lshr(builder.xor(bits, size), word(32 - to.stored.width))
    return builder.trunc(builder.or_(code, sign), _like(value, to.stored))


def load_as(builder: ir.IRBuilder, base: ir.Value, at: ir.Value, kind: ir.Type) -> ir.Value:
    """Emits a load of any type from `base + at`, which need not be aligned."""
    return builder.load(builder.bitcast(builder.gep(base, [at]), kind.as_pointer()), align=1)


def store_as(builder: ir.IRBuilder, base: ir.Value, at: ir.Value, value: ir.Value) -> None:
    """Emits the reverse of `load_as`."""
    builder.store(value, builder.bitcast(builder.gep(base, [at]), value.type.as_pointer()), align=1)


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *args: Any, **flags: Any) -> Any:
    """Emits a call to an LLVM intrinsic, or to a C function of this process."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, **flags)


@type_callable(operator.add)
def _type_add(_context: Any) -> Any:
    return lambda p, n: p if isinstance(p, Pointer) and isinstance(n, types.Integer) else None


@type_callable(operator.getitem)
def _type_getitem(_context: Any) -> Any:
    return lambda p, i: p.value(p, types.int64) if isinstance(p, Pointer) else None


@type_callable(operator.setitem)
def _type_setitem(_context: Any) -> Any:
    return lambda p, i, x: types.none(p, types.int64, p.value) if isinstance(p, Pointer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _add(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
    return builder.gep(args[0], [args[1]])


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _getitem(_context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return widen(builder, builder.load(builder.gep(args[0], [args[1]])), signature.args[0].element)


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Number)
def _setitem(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    stored = narrow(builder, args[2], signature.args[0].element)
    builder.store(stored, builder.gep(args[0], [args[1]]))
    return context.get_dummy_value()


@intrinsic
def pointer_like(_context: Any, pointer: Any, like: Any) -> Any:
    """The same address, with the dtype of another pointer."""
    return like(pointer, like), lambda _c, b, _s, args: b.bitcast(args[0], args[1].type)


def _on_the_stack(dtype: torch.dtype) -> Any:
    pointer = Pointer(dtype)

    @intrinsic(prefer_literal=True)
    def allocate(_context: Any, count: Any) -> Any:
        if not isinstance(count, types.IntegerLiteral):
            return None

        def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, _args: Any) -> ir.Value:
            scratch = cgutils.alloca_once(builder, pointer.stored, size=count.literal_value)
            scratch.align = 64
            return scratch

        return pointer(count), emit

    return allocate


# Uninitialised scratch on this thread's stack. The count must be a constant.
stack_floats, stack_integers = _on_the_stack(torch.float32), _on_the_stack(torch.int64)
