"""The tiles of `sm90_mixed_gemm`: which fit a call's operands, and a cost model that picks one and deals out K."""

import functools
import math
from typing import NamedTuple

from warploom.ops.gemm.call import Gemm
from warploom.primitives.integers import cdiv

MANY_ROWS = 1024  # Above that, only large tiles are considered.
MOST_PARTS = 8  # Of a tile under stream-K, and one more where its runs straddle tiles.
BAND = 16  # See `tile_scheduler`.

_SM_BYTES, _SM_REGISTERS = 228 * 1024, 512  # Registers are those of one thread in each warpgroup.
_RESERVED_BYTES = 1536  # Of a program: CUDA's, and barriers.
_MAX_STAGES = 8
_SHORT_K = 1024  # Up to that, a group's tiles are so short that more consumers must share an SM to hide their ends.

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
    "FP8": [*_FEW_ROWS, *_NARROW, *_WIDE],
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
    head_start: int = 0  # Where runs cut each tile alike, its owner takes so many more steps while its peers send.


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

    @classmethod
    def of(cls, call: Gemm) -> "Operands":
        (groups, height, _), format = call.weight.shape, call.format
        return cls(
            None if call.is_dense else groups, height, call.x.shape[1], 8 * call.x.itemsize,
            16 if format is None else format.bits, call.x_span, call.w_span, call.fast_accum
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
        shapes = _GROUPED[operands.unpacks, operands.size_k <= _SHORT_K]
    else:
        shapes = _DENSE["unpacked" if operands.unpacks else "FP8" if operands.bits == 8 else "16 bits"]
    return [tile for shape in shapes + _ANY if (tile := _fit(operands, *shape))]


def _fit(operands: Operands, rows: int, consumers: int, height: int, programs: int) -> MixedTile | None:
    """With the longest steps that leave enough stages: long pieces of a weight row make the best use of DRAM."""
    if operands.promotes and rows * height > 128 * 64:  # It would need registers for two sets of sums.
        return None
    _, _, size_k, x_bits, bits, x_span, w_span, _ = operands
    columns = consumers * height
    least_stages = 4 if bits == 16 and rows.bit_count() == 1 else 3  # These hold a stage while they begin the next.
    for block_k, staging in ((512, 8192), (256, 8192), (128, 8192), (128, 4096), (64, 8192)):
        room = _SM_BYTES // programs - _RESERVED_BYTES - consumers * min(4 * rows * height, staging) * (rows > 8)
        room -= consumers * 4 * rows * (x_bits == 8 and not x_span)  # For the epilogue to hand out the rows' scales.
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


@functools.lru_cache(4096)
def fastest_tile(operands: Operands, rows: float, sms: int) -> tuple[MixedTile, Runs]:
    """For a group's expected rows."""
    tiles = [tile for tile in mixed_tiles(operands) if tile.is_large or rows <= MANY_ROWS]
    choices = [(tile, runs) for tile in tiles for runs in _ways_to_run(operands, rows, sms, tile)]
    return min(choices, key=lambda choice: _cycles(operands, rows, sms, *choice))


class _Work(NamedTuple):
    """What a launch is expected to have."""

    groups: float  # With any rows.
    blocks: float  # Of rows, in each.
    tiles: int
    steps: int  # Of a tile.

    @classmethod
    def of(cls, operands: Operands, rows: float, tile: MixedTile) -> "_Work":
        groups, blocks = 1.0, float(math.ceil(rows / tile.rows))
        if operands.groups:  # Where rows fall on groups at random, some groups get none, and some well over the mean.
            groups = max(operands.groups * -math.expm1(-rows), 1)
            overflows = math.erfc((tile.rows + 0.5 - rows) / math.sqrt(2 * rows + 1e-9)) / 2
            blocks = max(1 + overflows, rows / tile.rows + 0.5)
        tiles = math.ceil(groups * blocks) * cdiv(operands.height, tile.columns)
        return cls(groups, blocks, tiles, cdiv(operands.size_k, tile.block_k))


def _ways_to_run(operands: Operands, rows: float, sms: int, tile: MixedTile) -> list[Runs]:
    """Those that may win. The cost model is not fitted to tiles that are far too high or too low."""
    (_, blocks, tiles, steps), slots = _Work.of(operands, rows, tile), sms * tile.programs
    if operands.groups:
        if tile.rows > max(8, 8 * (rows - 1)) or (tile[:2] == (8, 2) and tiles < slots):
            return []
        # Once all SMs have work, claiming whole tiles balances them better.
        return [Runs(slots) if tiles < sms and operands.size_k > _SHORT_K else WHOLE_TILES]
    if tile.rows >= 2 * rows or (tile.rows < 128 and blocks > max(tile.rows // 32, 1)):
        return []
    ways = [] if tile.programs > 2 else [WHOLE_TILES]
    if ways and blocks <= BAND:  # Weights that need no unpacking may leave half of each SM to the next launch.
        ways += [Runs(each - each % int(blocks)) for each in sorted({slots, slots if operands.unpacks else sms})]
    parts = min(slots // tiles, MOST_PARTS, steps)
    if parts >= 2 and parts * tiles > slots - sms and blocks <= BAND:  # Each tile in equal parts.
        most = int(0.65 * _send_cycles(tile) / _step_cycles(operands, tile)) if tile.rows >= 64 else 0
        leads = [lead for lead in range(min(most, steps - parts) + 1) if (steps - lead) % parts == 0]
        ways += [Runs(parts * tiles, lead) for lead in leads]
    return ways


# The figures below are fitted to sweeps of ten products on an H200, from 8 to 3,000 rows. There the chosen tile is 1%
# slower than the best, on average.


def _step_cycles(operands: Operands, tile: MixedTile, is_alone: bool = False, x_weight: float = 1) -> float:
    # For 16 values of K: a product of 64 weight rows, and the copies from L2.
    product = max(tile.rows / 2, 18) * (0.58 if operands.x_bits == 8 else 1) + 6.2 * (tile.rows.bit_count() - 1)
    if operands.unpacks:  # Nothing hides a lone consumer's waits.
        product += (14.5 if tile.height == 64 else 10.4) * min(1, 81 / tile.rows)
        product *= 1.83 if is_alone else 1
    copies = 2 * (tile.rows * operands.x_bits * x_weight + tile.columns * operands.bits) / 78.6
    return tile.block_k / 16 * _overlapped(tile.columns / 64 * product, copies)


def _send_cycles(tile: MixedTile) -> float:
    return 1215 + 0.21 * tile.rows * tile.columns


def _overlapped(a: float, b: float) -> float:
    return (a**3 + b**3)**(1 / 3)


def _cycles(operands: Operands, rows: float, sms: int, tile: MixedTile, runs: Runs) -> float:
    """A launch's time, less what every launch takes."""
    groups, blocks, tiles, steps = _Work.of(operands, rows, tile)
    if runs.programs:
        shared = steps - runs.head_start
        length = max(cdiv(tiles * shared, runs.programs), cdiv(shared, MOST_PARTS))
        straddles = shared % length > 0 and length % steps > 0
        together, programs = cdiv(runs.programs, sms), cdiv(tiles * shared, length)
        peers = cdiv(shared, length) - 1 + straddles
        own_steps, own_tiles = together * (length + runs.head_start), 1.0 * together * cdiv(length, steps)  # An SM's.
    else:
        programs, straddles, peers = min(tiles, sms * tile.programs), False, 0
        own_tiles = tiles / sms + 0.5 if operands.groups and tiles > programs else cdiv(tiles, sms)
        together, own_steps = min(math.ceil(own_tiles), tile.programs), round(own_tiles * steps)

    # Runs that straddle tiles are at different places of K, so L2 must hold all of x.
    x_bytes = 0 if operands.groups else rows * operands.size_k * operands.x_bits / 8
    step = _step_cycles(operands, tile, tile.consumers * together == 1, 1 + straddles * x_bytes / 23e6)
    idle = max(1 - programs / sms, 0) * (tile.rows >= 96)  # The other SMs then have power for a higher clock.
    busy = own_steps * step * (1 - 0.22 * idle) + 1165 * own_tiles / together
    if straddles and tile.rows < 32:  # Some runs wait long for DRAM at first, and never catch up.
        busy *= 1.1

    # Weights come more slowly if several tiles want them at once, or if programs pair up on SMs while others idle.
    from_dram = groups * operands.height * operands.size_k * operands.bits / 8 / 2330 * (1 + 0.22 * min(blocks - 1, 1))
    from_dram *= 1.14 if tile.programs > 1 and programs < 0.9 * sms else 1

    sending = max(_send_cycles(tile) - runs.head_start * step, 0)
    adding_up = sending + 0.069 * peers * together * tile.rows * tile.columns if peers else 0
    has_room = not operands.groups and 2 * programs <= sms * tile.programs  # For the next launch to begin early.
    return _overlapped(busy, from_dram) + adding_up - 1360 * has_room
