"""A vector of `LANES` float32 values for Numba, on generic LLVM vectors.

One vector is two registers, so every loop has two independent chains of arithmetic. LLVM lowers it to AVX-512, AVX2 or
NEON. `+ - * /` work between vectors, and between a vector and a number.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from warploom.runtime.cpu.compiler import CPU_FEATURES, cpu_function
from warploom.runtime.cpu.pointer import F32, I8, I32, call_llvm, load_as, narrow, store_as, widen

REGISTER_LANES = 16 if "+avx512bw" in CPU_FEATURES else 8
LANES = 2 * REGISTER_LANES
LOG2_E = 1.4426950408889634

_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


VECTOR = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _FLOATS)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    empty = ir.VectorType(scalar.type, lanes)(None)
    return pick(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * lanes)


def pick(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Emits a vector of these lanes, which count through a and then b."""
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))


def join(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return pick(builder, a, b, range(2 * a.type.count))


def multiply_add(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """Emits x * y + z, for vectors of any length."""
    return call_llvm(builder, f"llvm.fmuladd.v{x.type.count}f32", x.type, x, y, z)


def _lanewise(function: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """A code generator that calls `function(builder, *vectors)`, broadcasting any number."""
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        vectors = [
            x if kind == VECTOR else broadcast(builder, context.cast(builder, x, kind, types.f4))
            for x, kind in zip(args, signature.args, strict=True)
        ]
        return function(builder, *vectors)

    return emit


def _define_operator(names: tuple[Any, Any], instruction: Callable[..., ir.Value]) -> None:
    for name in names:
        type_callable(name)(lambda _: lambda a, b: VECTOR if VECTOR in (a, b) else None)
        for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(name, *operands)(_lanewise(instruction))


_define_operator((operator.add, operator.iadd), ir.IRBuilder.fadd)
_define_operator((operator.sub, operator.isub), ir.IRBuilder.fsub)
_define_operator((operator.mul, operator.imul), ir.IRBuilder.fmul)
_define_operator((operator.truediv, operator.itruediv), ir.IRBuilder.fdiv)


@intrinsic
def splat(_context: Any, number: Any) -> Any:
    return VECTOR(number), _lanewise(lambda _builder, x: x)


@intrinsic
def fma(_context: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z"""
    return VECTOR(x, y, z), _lanewise(multiply_add)


@intrinsic
def maximum(_context: Any, x: Any, y: Any) -> Any:
    """The larger in each lane; x where either is NaN."""
    return VECTOR(x, y), _lanewise(lambda b, x, y: b.select(b.fcmp_ordered(">", y, x), y, x))


@intrinsic
def total(_context: Any, x: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    emit = _lanewise(lambda b, x: call_llvm(b, name, F32, F32(-0.0), x, fastmath=("reassoc",)))
    return types.float32(x), emit


def add_lanes(builder: ir.IRBuilder, vectors: Sequence[ir.Value]) -> ir.Value:
    """Emits a short vector of each one's total. Folding them into each other shares the work."""
    halves = range(REGISTER_LANES), range(REGISTER_LANES, LANES)
    sums = [builder.fadd(*(pick(builder, x, x, half) for half in halves)) for x in vectors]
    run = REGISTER_LANES  # The neighbouring lanes that belong to one total.
    while run > 1:
        run //= 2
        pairs = zip(sums[::2], sums[1::2], strict=True) if len(sums) > 1 else [(sums[0],) * 2]
        lanes = range(sums[0].type.count * min(len(sums), 2))
        sides = [[lane for lane in lanes if lane // run % 2 == side] for side in (0, 1)]
        sums = [builder.fadd(*(pick(builder, a, b, side) for side in sides)) for a, b in pairs]
    return sums[0]


@intrinsic
def totals(_context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """`total` of each, for little more than the price of one."""
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        sums = add_lanes(builder, args)
        lanes = [builder.extract_element(sums, I32(lane)) for lane in range(4)]
        return context.make_tuple(builder, signature.return_type, lanes)

    return types.UniTuple(types.float32, 4)(a, b, c, d), emit


@intrinsic
def largest(_context: Any, x: Any) -> Any:
    """The largest lane. No lane may be NaN."""
    name = f"llvm.vector.reduce.fmax.v{LANES}f32"
    return types.float32(x), _lanewise(lambda b, x: call_llvm(b, name, F32, x, fastmath=("nnan",)))


@intrinsic
def _as_exponent(_context: Any, x: Any) -> Any:
    """The float whose exponent field is the low bits of x."""
    def shift(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        bits = builder.shl(builder.bitcast(x, _WORDS), _WORDS([23] * LANES))
        return builder.bitcast(bits, _FLOATS)

    return VECTOR(x), _lanewise(shift)


@cpu_function
def exp2(x: Vector) -> Vector:
    """2 ** x within 3e-7, relatively. Exactly 0 from -127 down, and infinite from 128 up."""
    x = 0.0 - maximum(0.0 - maximum(x, -127.0), -128.0)
    rounder = 1.5 * 2**23 + 127  # Adding this leaves round(x) + 127 in the low bits.
    shifted = x + rounder
    fraction = x - (shifted - rounder)
    series = fma(fraction, 1.5403530393381606e-4, 1.3333558146428441e-3)  # ln(2) ** n / n!
    series = fma(fraction, series, 9.618129107628477e-3)
    series = fma(fraction, series, 5.5504108664821576e-2)
    series = fma(fraction, series, 0.2402265069591007)
    series = fma(fraction, series, 0.6931471805599453)
    return fma(fraction, series, 1.0) * _as_exponent(shifted)


@intrinsic
def load(_context: Any, pointer: Any, at: Any) -> Any:
    """pointer[at : at + LANES]"""
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        stored = load_as(builder, args[0], args[1], ir.VectorType(pointer.stored, LANES))
        return widen(builder, stored, pointer.element)

    return VECTOR(pointer, types.int64), emit


@intrinsic
def store(_context: Any, pointer: Any, at: Any, x: Any) -> Any:
    """pointer[at : at + LANES] = x"""
    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        store_as(builder, args[0], args[1], narrow(builder, args[2], pointer.element))
        return context.get_dummy_value()

    return types.none(pointer, types.int64, VECTOR), emit


@intrinsic
def round_like(_context: Any, pointer: Any, x: Any) -> Any:
    """x as it would read back after a store through `pointer`, which is not touched."""
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        return widen(builder, narrow(builder, args[1], pointer.element), pointer.element)

    return VECTOR(pointer, VECTOR), emit


@intrinsic
def _get_lane(_context: Any, x: Any, lane: Any) -> Any:
    return types.float32(VECTOR, types.int64), lambda _c, b, _s, args: b.extract_element(*args)


@intrinsic
def _set_lane(_context: Any, x: Any, value: Any, lane: Any) -> Any:
    signature = VECTOR(VECTOR, types.float32, types.int64)
    return signature, lambda _c, b, _s, args: b.insert_element(*args)


@cpu_function
def load_until(pointer: Any, at: int, end: int) -> Vector:
    """`load` that reads nothing from index `end` on, and gives 0 there."""
    if at + LANES <= end:
        return load(pointer, at)
    x = splat(0.0)
    for lane in range(end - at):
        x = _set_lane(x, pointer[at + lane], lane)
    return x


@cpu_function
def store_until(pointer: Any, at: int, end: int, x: Vector) -> None:
    """`store` that writes nothing from index `end` on."""
    if at + LANES <= end:
        store(pointer, at, x)
    else:
        for lane in range(end - at):
            pointer[at + lane] = _get_lane(x, lane)


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", _WORDS(list(range(LANES))), broadcast(builder, builder.trunc(count, I32)))


@intrinsic
def load_first(_context: Any, pointer: Any, count: Any) -> Any:
    """`load_until` from 0, as one masked load: for rows that are often shorter than a vector. `count` fits int32."""
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        kind = ir.VectorType(pointer.stored, LANES)
        name = f"llvm.masked.load.v{LANES}{pointer.stored.intrinsic_name}.p0"
        address, mask = builder.bitcast(args[0], kind.as_pointer()), _first_lanes(builder, args[1])
        return widen(builder, call_llvm(builder, name, kind, address, I32(1), mask, kind(None)), pointer.element)

    return VECTOR(pointer, types.int64), emit


@intrinsic
def store_first(_context: Any, pointer: Any, count: Any, x: Any) -> Any:
    """The reverse of `load_first`."""
    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        stored, mask = narrow(builder, args[2], pointer.element), _first_lanes(builder, args[1])
        name = f"llvm.masked.store.v{LANES}{pointer.stored.intrinsic_name}.p0"
        call_llvm(
            builder, name, ir.VoidType(), stored, builder.bitcast(args[0], stored.type.as_pointer()), I32(1), mask
        )
        return context.get_dummy_value()

    return types.none(pointer, types.int64, VECTOR), emit


@intrinsic
def where_positive(_context: Any, x: Any, y: Any, z: Any) -> Any:
    """y in the lanes where x is above 0, and z in the others."""
    zeros = _FLOATS([0.0] * LANES)
    return VECTOR(x, y, z), _lanewise(lambda b, x, y, z: b.select(b.fcmp_ordered(">", x, zeros), y, z))


@cpu_function
def copy(source: Any, target: Any, count: int) -> None:
    """Copies `count` values, converting between the two dtypes."""
    for at in range(0, count, LANES):
        store_until(target, at, count, load_until(source, at, count))


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value, at: ir.Value, locality: int = 2) -> None:
    address = builder.gep(builder.bitcast(pointer, I8.as_pointer()), [at])
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1))


def _define_prefetch(locality: int) -> Any:
    """A function that starts to fetch what lies `at` bytes on. Any address is safe."""
    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        emit_prefetch(builder, args[0], args[1], locality)
        return context.get_dummy_value()

    return intrinsic(lambda _context, pointer, at: (types.none(pointer, types.int64), emit))


prefetch_bytes = _define_prefetch(2)  # Into the L2 cache.
prefetch_to_l1 = _define_prefetch(3)
