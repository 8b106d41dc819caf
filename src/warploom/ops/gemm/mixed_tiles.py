"""The tiles of `sm90_mixed_gemm`: which fit a call's operands, and a cost model that picks one and splits K."""

import functools
import math
from typing import NamedTuple

from warploom.ops.gemm.call import Gemm
from warploom.primitives.integers import cdiv

MANY_ROWS = 1024  # Above that, only large tiles are considered.
PRODUCER_REGISTERS, STAGING_BYTES = 40, 8192

_SM_BYTES, _SM_REGISTERS = 228 * 1024, 512  # Registers are those of one thread in each warpgroup.
_RESERVED_BYTES = 1536  # Of a program: CUDA's, and barriers.
_MAX_STAGES = 8

# Rows, consumers, a consumer's weight rows, and programs on an SM. Each is a kernel to compile, so there are only those
# that won sweeps. Those in the second list of a pair are for a single group.
_FEW_ROWS = [(8, 1, 64, 2), (8, 1, 64, 3), (16, 1, 64, 2), (32, 1, 64, 2), (64, 2, 64, 1), (128, 2, 64, 1)]
_MANY_ROWS = [(160, 2, 64, 1), (256, 2, 64, 1)]
_UNPACKING = [*_FEW_ROWS, (16, 1, 64, 3), (96, 2, 64, 1), (128, 2, 128, 1)], [(208, 2, 64, 1), *_MANY_ROWS]
_NARROW = [(8, 1, 64, 1), (64, 1, 64, 1), (128, 1, 64, 1)]
_WIDE = [(128, 3, 64, 1), (160, 3, 64, 1), (160, 2, 128, 1)]
_BY_BITS = {
    16: (_FEW_ROWS, [*_NARROW, *_WIDE, (200, 2, 64, 1), *_MANY_ROWS]),
    8: (_FEW_ROWS, [(64, 1, 64, 1), (128, 3, 64, 1)]),
}


class MixedTile(NamedTuple):
    rows: int  # Of x: the sum of up to three powers of two.
    consumers: int
    height: int  # Weight rows of a consumer.
    block_k: int
    stages: int
    registers: int  # Of a consumer's thread.
    programs: int  # On an SM.

    @property
    def is_large(self) -> bool:
        return self.rows >= 128 and self.consumers > 1


class Operands(NamedTuple):
    """What decides the tile, besides the rows."""

    groups: int | None
    height: int
    size_k: int
    x_bits: int
    bits: int
    x_span: int
    w_span: int

    @classmethod
    def of(cls, call: Gemm) -> "Operands":
        (groups, height, _), format = call.weight.shape, call.format
        return cls(
            None if call.is_dense else groups, height, call.x.shape[1], 8 * call.x.itemsize,
            16 if format is None else format.bits, call.x_span, call.w_span
        )

    @property
    def unpacks(self) -> bool:
        return self.bits < self.x_bits

    @property
    def promotes(self) -> bool:
        """Whether each block of 128 is summed apart, and then scaled and added in float32."""
        return self.x_bits == 8 or (self.bits == 8 and self.w_span > 0)


@functools.lru_cache(256)
def mixed_tiles(operands: Operands) -> list[MixedTile]:
    shapes, for_one_group = _UNPACKING if operands.unpacks else _BY_BITS[operands.bits]
    tiles = [_fit(operands, *shape) for shape in (shapes if operands.groups else shapes + for_one_group)]
    return [tile for tile in tiles if tile]


def _fit(operands: Operands, rows: int, consumers: int, height: int, programs: int) -> MixedTile | None:
    """With the longest steps that leave enough stages: long pieces of a weight row make the best use of DRAM."""
    if operands.promotes and rows * height > 128 * 64:  # It would need registers for two sets of sums.
        return None
    _, _, size_k, x_bits, bits, x_span, w_span = operands
    columns, warpgroups = consumers * height, consumers + 1
    room = _SM_BYTES // programs - _RESERVED_BYTES - consumers * min(4 * rows * height, STAGING_BYTES) * (rows > 8)
    registers = _SM_REGISTERS // (programs * warpgroups * 8) * 8 * warpgroups - PRODUCER_REGISTERS
    for block_k in (512, 256, 128) if operands.promotes else (512, 256, 128, 64):
        words = sum(count * cdiv(block_k, span) for count, span in ((rows, x_span), (columns, w_span)) if span)
        stages = min(room // ((rows * x_bits + columns * bits) * block_k // 8 + 4 * words), _MAX_STAGES)
        is_too_long = block_k * bits > (4096 if rows == 8 and programs == 1 else 2048)
        pads_too_much = block_k > 128 and -size_k % block_k > size_k // 8
        if stages >= (4 if bits == 16 else 3) and not is_too_long and not pads_too_much:
            return MixedTile(
                rows, consumers, height, block_k, stages, min(registers // consumers // 8 * 8, 232), programs
            )
    return None


@functools.lru_cache(4096)
def fastest_tile(operands: Operands, rows: float, sms: int, most_splits: int) -> tuple[MixedTile, int]:
    """For a group's expected rows. It comes with the splits of K: 0, or from 2 on."""
    choices = []
    for tile in mixed_tiles(operands):
        steps = cdiv(operands.size_k, tile.block_k)
        if tile.is_large or rows <= MANY_ROWS:
            choices.append((tile, 0))
        if tile.rows == 8 or not operands.groups:
            counts = {cdiv(steps, cdiv(steps, most)) for most in range(2, most_splits + 1)}  # No part is empty.
            choices += [(tile, splits) for splits in sorted(counts - {1})]
    return min(choices, key=lambda choice: _cycles(operands, rows, sms, *choice))


def _cycles(operands: Operands, rows: float, sms: int, tile: MixedTile, splits: int) -> float:
    """A launch's time. The figures are fitted to sweeps of Llama-3.1-8B's products on an H200, to within 6%."""
    groups, height, size_k, x_bits, bits, _, _ = operands
    used, blocks = 1.0, float(math.ceil(rows / tile.rows))
    if groups:  # Where rows fall on groups at random, some groups get none, and some well over the mean.
        used = max(groups * -math.expm1(-rows), 1)
        blocks = 1 if rows + 2 * math.sqrt(rows) <= tile.rows else max(rows / tile.rows + 0.5, 1.2)
    columns, parts = tile.consumers * tile.height, max(splits, 1)
    count = math.ceil(used * blocks) * cdiv(height, columns)
    rounds = cdiv(count * parts, sms)
    together = min(rounds, tile.programs)
    # Groups gain nothing from splits once all SMs have work, nor from a third program over many long tiles.
    if groups and ((splits and count >= sms) or (rounds > tile.programs > 2 and size_k > 1024)):
        return math.inf

    # For 16 values of K: a product of 64 weight rows, and the copies from L2.
    product = max(tile.rows / 2, 20) * (0.54 if x_bits == 8 else 1) + 5.2 * (tile.rows.bit_count() - 1)
    product += (12.5 if tile.height == 64 else 9.2) * min(1, 96 / tile.rows) if operands.unpacks else 3.9
    if tile.consumers * together == 1:  # Nothing hides a lone consumer's waits.
        product *= 1.7 if operands.unpacks else 1.07
    copies = 2 * (tile.rows * x_bits + columns * bits) / 69

    step = tile.block_k / 16 * max(columns / 64 * product, copies) + 42
    mainloop, epilogue = cdiv(cdiv(size_k, tile.block_k), parts) * step, 0.06 * tile.rows * columns
    busy = rounds * (mainloop + epilogue) + cdiv(rounds, together) * 1250
    # Weights that several tiles want at once come more slowly.
    from_dram = used * height * size_k * bits / 8 / 2300 * (1 + 0.3 * min(blocks - 1, 1))
    reduction = 1380 + splits * (groups or 1) * rows * height / 320 if splits else 0
    return (busy**4 + from_dram**4)**0.25 + reduction
