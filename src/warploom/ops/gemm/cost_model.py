"""The cost model that picks a tile of `sm90_mixed_gemm`, and how `stream_k` deals out its K.

Its figures are fitted to sweeps of eleven products on an H200, from 8 to 3,000 rows. There the choice is 1% slower than
the best, on average, and up to 13% in single cases.
"""

import functools
import math
from typing import NamedTuple

from warploom.ops.gemm.mixed_tiles import BAND, MOST_PARTS, SHORT_K, WHOLE_TILES, MixedTile, Operands, Runs, mixed_tiles
from warploom.primitives.integers import cdiv

MANY_ROWS = 1024  # Above that, only large tiles are considered.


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
            blocks = 1 + overflows if rows <= tile.rows else rows / tile.rows + 0.5
        tiles = math.ceil(groups * blocks) * cdiv(operands.height, tile.columns)
        return cls(groups, blocks, tiles, cdiv(operands.size_k, tile.block_k))


def _ways_to_run(operands: Operands, rows: float, sms: int, tile: MixedTile) -> list[Runs]:
    """Those that may win. The cost model is not fitted to tiles that are far too high or too low."""
    (_, blocks, tiles, steps), slots = _Work.of(operands, rows, tile), sms * tile.programs
    if operands.groups:
        if tile.rows > max(8, 8 * (rows - 1)) or (tile.rows == 8 and tile.consumers > 1 and tiles < slots):
            return []
        # Once all SMs have work, claiming whole tiles balances them better.
        return [Runs(slots) if tiles < sms and operands.size_k > SHORT_K else WHOLE_TILES]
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


def _step_cycles(operands: Operands, tile: MixedTile, is_alone: bool = False, x_weight: float = 1) -> float:
    # For 16 values of K: a product of 64 weight rows, and the copies from L2.
    a_column, a_part = (0.58, 2.5) if operands.x_bits == 8 else (1, 6.2)
    product = max(tile.rows / 2, 18) * a_column + a_part * (tile.rows.bit_count() - 1)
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
    last = 0 if runs.programs or operands.groups or tile.programs == 1 else tiles % programs
    if 0 < last < sms / 2:
        from_dram *= (tiles - last + sms) / tiles  # So few programs cannot keep DRAM busy in the last wave.

    if operands.starts_early:  # Fitted to whole layers, where empty slots cost more than among launches of one kind.
        from_dram *= 1 + (0.1 if tile.programs > 1 else 0.8) * max(1 - programs / (sms * tile.programs), 0)

    sending = max(_send_cycles(tile) - runs.head_start * step, 0)
    adding_up = sending + 0.069 * peers * together * tile.rows * tile.columns if peers else 0
    is_public = not (operands.groups or operands.starts_early)
    has_room = is_public and 2 * programs <= sms * tile.programs  # For the next launch to begin early.
    return _overlapped(busy, from_dram) + adding_up - 1360 * has_room
