"""The Numba type of a tensor inside a CPU kernel: a pointer that knows its torch dtype.

`p + n` moves it by n elements. `p[i]` reads any float as float32 and any integer as int64, and
`p[i] = value` rounds to nearest even, saturating in FP8. Nothing checks bounds.
"""

import functools
import operator
from typing import TYPE_CHECKING, Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from warploom.runtime.checks import FP8

F32 = ir.FloatType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))

# FP8 has 3 of float32's 23 fraction bits, and an exponent bias of 7 where float32 has 127.
_FP8_DROPPED_BITS = 20
_FP8_REBIAS = (127 - 7) << 3
_FP8_FIRST_NORMAL, _FP8_LARGEST, _FP8_NAN, _FP8_SIGN = 0x08, 0x7E, 0x7F, 0x80
_FP8_SUBNORMAL_STEP = 2.0**-9


class Pointer(types.Type):
    def __init__(self, element: torch.dtype) -> None:
        self.element = element
        self.stored = F32 if element == torch.float32 else ir.IntType(8 * element.itemsize)
        self.value = types.float32 if element.is_floating_point else types.int64
        super().__init__(f"{str(element).removeprefix('torch.')}_pointer")

    def __reduce__(self) -> tuple[type, tuple[torch.dtype]]:
        return Pointer, (self.element,)

    if TYPE_CHECKING:  # What a value of this type can do inside a kernel.

        def __add__(self, elements: int) -> "Pointer": ...
        def __getitem__(self, at: int) -> Any: ...
        def __setitem__(self, at: int, value: Any) -> None: ...


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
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
    """Emits the conversion of a stored scalar or vector to float32, or of an integer to int64."""
    if dtype == torch.bfloat16:
        bits = builder.zext(stored, _like(stored, I32))
        return builder.bitcast(builder.shl(bits, _constant(bits, 16)), _like(stored, F32))
    if dtype == torch.float16:
        half = builder.bitcast(stored, _like(stored, ir.HalfType()))
        return builder.fpext(half, _like(stored, F32))
    if dtype == FP8:
        return _widen_fp8(builder, stored)
    return stored if dtype == torch.float32 else builder.sext(stored, I64)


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
        half = builder.fptrunc(value, _like(value, ir.HalfType()))
        return builder.bitcast(half, _like(value, I16))
    if dtype == FP8:
        return _narrow_fp8(builder, value)
    return value if dtype == torch.float32 else builder.trunc(value, ir.IntType(8 * dtype.itemsize))


def _widen_fp8(builder: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    """No float32 subnormal arises on the way: they are slow, and a thread may flush them."""
    bits = builder.zext(stored, _like(stored, I32))
    word = functools.partial(_constant, bits)
    code = builder.and_(bits, word(_FP8_SIGN - 1))
    normal = builder.shl(builder.add(code, word(_FP8_REBIAS)), word(_FP8_DROPPED_BITS))
    steps = builder.sitofp(code, _like(stored, F32))
    subnormal = builder.fmul(steps, _constant(steps, _FP8_SUBNORMAL_STEP))
    is_subnormal = builder.icmp_signed("<", code, word(_FP8_FIRST_NORMAL))
    size = builder.select(is_subnormal, builder.bitcast(subnormal, bits.type), normal)
    size = builder.select(builder.icmp_signed("==", code, word(_FP8_NAN)), word(0x7FC00000), size)
    sign = builder.shl(builder.xor(bits, code), word(24))
    return builder.bitcast(builder.or_(size, sign), steps.type)


def _narrow_fp8(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    bits = builder.bitcast(value, _like(value, I32))
    word = functools.partial(_constant, bits)
    size = builder.and_(bits, word(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, word(_FP8_DROPPED_BITS)), word(1))
    rounded = builder.add(size, builder.add(odd, word(2 ** (_FP8_DROPPED_BITS - 1) - 1)))
    normal = builder.sub(builder.lshr(rounded, word(_FP8_DROPPED_BITS)), word(_FP8_REBIAS))
    # The last bit of this sum is worth one subnormal step, so the addition does the rounding.
    rounder = _constant(value, _FP8_SUBNORMAL_STEP * 2**23)
    subnormal = builder.bitcast(builder.fadd(builder.bitcast(size, value.type), rounder), bits.type)
    is_subnormal = builder.icmp_signed("<", normal, word(_FP8_FIRST_NORMAL))
    code = builder.select(is_subnormal, builder.and_(subnormal, word(0xF)), normal)
    overflows = builder.icmp_signed(">", code, word(_FP8_LARGEST))
    code = builder.select(overflows, word(_FP8_LARGEST), code)
    code = builder.select(builder.fcmp_unordered("uno", value, value), word(_FP8_NAN), code)
    sign = builder.lshr(builder.xor(bits, size), word(24))
    return builder.trunc(builder.or_(code, sign), _like(value, I8))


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


@intrinsic(prefer_literal=True)
def stack_floats(_context: Any, count: Any) -> Any:
    """Uninitialised float32 scratch on this thread's stack. `count` must be a constant."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, _args: Any) -> ir.Value:
        floats = cgutils.alloca_once(builder, F32, size=count.literal_value)
        floats.align = 64
        return floats

    return Pointer(torch.float32)(count), emit
