"""The tiles of `sm90_mixed_gemm`, and which of them fit a call's operands."""

import functools
from typing import NamedTuple

from warploom.ops.gemm.call import Gemm
from warploom.primitives.integers import cdiv

MOST_PARTS = 8  # Of a tile under stream-K, and one more where its runs straddle tiles.
BAND = 16  # See `tile_scheduler`.
SHORT_K = 1024  # Up to that, a group's tiles are so short that more consumers must share an SM to hide their ends.

_SM_BYTES, _SM_REGISTERS = 228 * 1024, 512  # Registers are those of one thread in each warpgroup.
_RESERVED_BYTES = 1536  # Of a program: CUDA's, and barriers.
_MAX_STAGES = 8

# Rows, consumers, a consumer's weight rows, and programs on an SM. Each is a kernel to compile, so there are only those
# that won sweeps.
_ANY = [(64, 2, 64, 1), (128, 2, 64, 1)]
_FEW_ROWS = [(8, 1, 64, 2), (16, 1, 64, 2), (32, 1, 64, 2)]
_NARROW = [(rows, 1, 64, 1) for rows in (8, 16, 32, 64, 128)]
_WIDE = [(128, 3, 64, 1), (128, 2, 128, 1), (256, 2, 64, 1)]
_IN_PARTS = [(80, 2, 64, 1), (144, 3, 64, 1), (160, 2, 64, 1), (160, 3, 64, 1), (200, 2, 64, 1)]
_UNPACKED = [(8, 1, 64, 3), (16, 1, 64, 3), (16, 2, 64, 1), (32, 3, 64, 1), (96, 2, 64, 1), (192, 2, 64, 1)]
_DENSE = {
    "unpacked": [*_FEW_ROWS, *_UNPACKED, *_WIDE, *_IN_PARTS],
    "16 bits": [*_FEW_ROWS, *_NARROW, *_WIDE, *_IN_PARTS, (96, 1, 64, 1), (144, 2, 64, 1), (160, 2, 128, 1)],
    "FP8": [*_FEW_ROWS, *_NARROW, *_WIDE, (80, 2, 64, 1), (96, 2, 64, 1)],
}
_GROUPED = {  # By whether weights are unpacked, and whether K is short.
    (True, False): [(8, 1, 64, 2), (16, 2, 64, 2), (32, 2, 64, 1), (96, 2, 64, 1), (128, 2, 128, 1)],
    (True, True): [(8, 1, 64, 2), (8, 2, 64, 2), (16, 2, 64, 2), (32, 1, 64, 2), (96, 2, 64, 1), (128, 2, 128, 1)],
    (False, False): [(8, 1, 64, 2), (16, 1, 64, 2), (32, 2, 64, 1)],
    (False, True): [(8, 1, 64, 3), (16, 2, 64, 2), (32, 1, 64, 2)],
}


class MixedTile(NamedTuple):
    rows: int  # Of x: the sum of up to three powers of two.
    consumers: int
    height: int  # Weight rows of a consumer.
    block_k: int
    stages: int
    registers: int  # Of a consumer's thread.
    producer_registers: int
    staging: int  # Bytes of shared memory for a consumer's results on their way out.
    programs: int  # On an SM.

    @property
    def columns(self) -> int:
        return self.consumers * self.height

    @property
    def is_large(self) -> bool:
        return self.rows in (128, 256) and self.consumers > 1


class Runs(NamedTuple):
    """How `stream_k` deals out the steps."""

    programs: int
    # A tile's owner takes so many more steps, while its peers send. The programs must then be a multiple of the tiles,
    # and that factor must divide a tile's other steps.
    head_start: int = 0


WHOLE_TILES = Runs(0)


class Operands(NamedTuple):
    """What decides the tile, besides the rows."""

    groups: int | None
    height: int
    size_k: int
    x_bits: int
    bits: int
    x_span: int
    w_span: int
    fast_accum: bool = False
    starts_early: bool = False  # Whether it is a model's dense product, whose programs start wherever there is room.

    @classmethod
    def of(cls, call: Gemm) -> "Operands":
        (groups, height, _), format = call.weight.shape, call.format
        return cls(
            None if call.is_dense else groups, height, call.x.shape[1], 8 * call.x.itemsize,
            16 if format is None else format.bits, call.x_span, call.w_span, call.fast_accum, call.is_dense
            and call.weights_ready
        )

    @property
    def unpacks(self) -> bool:
        return self.bits < self.x_bits

    @property
    def promotes(self) -> bool:
        """Whether each block of 128 is summed apart, and then scaled and added in float32."""
        return (self.x_bits == 8 and not self.fast_accum) or self.x_span > 0 or (self.bits == 8 and self.w_span > 0)


@functools.lru_cache(256)
def mixed_tiles(operands: Operands) -> list[MixedTile]:
    if operands.groups:
        shapes = _GROUPED[operands.unpacks, operands.size_k <= SHORT_K]
    else:
        shapes = _DENSE["unpacked" if operands.unpacks else "FP8" if operands.bits == 8 else "16 bits"]
        if operands.x_span:  # Scaling each row's sums then costs more than a third part does.
            shapes = [*shapes, (104, 2, 64, 1)]
    return [tile for shape in shapes + _ANY if (tile := _fit(operands, *shape))]


def _fit(operands: Operands, rows: int, consumers: int, height: int, programs: int) -> MixedTile | None:
    """With the longest steps that leave enough stages: long pieces of a weight row make the best use of DRAM."""
    # Two sets of sums need registers, and a third consumer leaves none to unpack into.
    if operands.promotes and (rows * height > 128 * 64 or (operands.unpacks and consumers == 3 and rows > 64)):
        return None
    _, _, size_k, x_bits, bits, x_span, w_span, *_ = operands
    columns = consumers * height
    least_stages = 4 if bits == 16 and rows.bit_count() == 1 else 3  # A product under way holds one more.
    for block_k, staging in ((512, 8192), (256, 8192), (128, 8192), (128, 4096), (64, 8192)):
        room = _SM_BYTES // programs - _RESERVED_BYTES - consumers * min(4 * rows * height, staging) * (rows > 8)
        room -= consumers * 4 * rows * (x_bits == 8 and not x_span)  # For the epilogue to hand out the rows' scales.
        if rows == 8 and operands.starts_early:  # It has no staging buffer to reuse, in which to start a norm.
            room -= consumers * 2 * rows * height
        words = sum(count * cdiv(block_k, span) for count, span in ((rows, x_span), (columns, w_span)) if span)
        stages = min(room // ((rows * x_bits + columns * bits) * block_k // 8 + 4 * words), _MAX_STAGES)
        is_too_long = block_k * bits > (4096 if rows == 8 and programs == 1 else 2048)
        is_too_short = block_k == 64 and (operands.promotes or x_bits == 8)
        pads_too_much = block_k > 128 and -size_k % block_k > size_k // 8
        if stages >= least_stages and not (is_too_long or is_too_short or pads_too_much):
            registers = _registers(rows * height, consumers, programs)
            return MixedTile(rows, consumers, height, block_k, stages, *registers, staging, programs)
    return None


def _registers(sums: int, consumers: int, programs: int) -> tuple[int, int]:
    """Of a consumer's thread and the producer's. At 40 the producer spills, so it gets what consumers can spare."""
    producer = 56 if consumers == 3 else 40 if sums > 160 * 64 else 64 if programs * consumers > 2 else 88
    total = _SM_REGISTERS // (programs * (consumers + 1) * 8) * 8 * (consumers + 1)
    return min((total - producer) // consumers // 8 * 8, 232), producer
