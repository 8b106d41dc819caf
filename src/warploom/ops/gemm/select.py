"""Which GPU kernel runs a `Gemm`, and with which config. `_kernels` is the table.

All here is a pure function of shapes, strides, formats and the count of SMs, and imports no Triton. A config's class
names its kernel. Every config is right for any sizes of the groups. The figures come from sweeps on an H100 and an
H200.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeVar

import torch

from warploom.ops.gemm.call import MAX_UNSORTED_TOKENS, Gemm, is_aligned, row_steps
from warploom.ops.gemm.cost_model import MANY_ROWS, fastest_tile
from warploom.ops.gemm.mixed_tiles import WHOLE_TILES, MixedTile, Operands, Runs, mixed_tiles
from warploom.primitives.integers import cdiv, next_power_of_2
from warploom.quant.formats import BLOCK, E4M3, MXFP4

WGMMA_M, PANEL, STEP_BYTES = 64, 128, 128  # See `sm90_gemm`.

Entry = TypeVar("Entry")

MAX_DEFERRED_ROWS = 128  # Of a `deferred_norm`. Higher tiles have no registers for it, and a launch then counts little.

_MAX_GROUPS, _MAX_ROWS = 1024, 2**23  # The tile scheduler keeps a 32-bit key for each group in its registers.
# For smaller bfloat16 weights `triton_gemv` is as fast: their few steps cost as much in latency as loading early saves.
_LEAST_GEMV_SIDE = 4096
_ALIGNED = "an address aligned to 16 bytes, and a width and strides of multiples of 16"


def select(call: Gemm, sms: int, sm90: bool) -> "Config":
    """`sm90` allows the Hopper kernels, for a call that they do not decline."""
    return _by_rows(_kernels(call, sm90), call.expected_rows).choose(call, sms)


def select_fused_gemv(call: Gemm, sms: int, sm90: bool) -> "Config":
    return (Sm90Gemv if sm90 else TritonGemv).choose(call, sms)


def variants(call: Gemm, sms: int, sm90: bool) -> Iterator["Config"]:
    """A config for each compiled kernel that these weights may need, whatever the rows."""
    for kernel in _kernels(call, sm90).values():
        yield from kernel.variants(call, sms)


def _kernels(call: Gemm, sm90: bool) -> dict[float, type["Config"]]:
    """The kernels for these weights, each under the most rows of a group that it takes."""
    is_dense, format = call.is_dense, call.format
    if not sm90:
        is_router = is_dense and call.weight.dtype == torch.float32 and call.x.dtype != torch.float32
        return ({1: TritonGemv} if is_dense else {}) | {math.inf: TritonRouter if is_router else TritonGemm}
    kernels: dict[float, type[Config]] = {}
    has_gemv = is_dense and not (call.gated or call.defers_norm)  # Those of one row are `fused_gemv`'s.
    if has_gemv and format in (None, E4M3) and call.x.itemsize > 1:
        kernels[1] = TritonGemv
    elif has_gemv and not gemv_declines(call):
        kernels[1] = Sm90Gemv
    if most := _most_swapped_rows(call):
        kernels[most] = Sm90MixedGemm
    return kernels | ({} if _only_swapped(call) else {math.inf: Sm90Gemm})


def _only_swapped(call: Gemm) -> bool:
    """Whether `sm90_gemm` lacks what a call needs, or is never faster."""
    scale, height = call.w_scale, call.weight.shape[1]
    if call.x.dtype != call.weight.dtype or call.ids is not None or call.defers_norm:
        return True
    if call.offsets is None and call.format is E4M3 and not (call.x_span or call.w_span):
        return True
    if scale is None or scale.shape[1] == height:
        return call.w_span > 0
    return call.gated and scale.stride(1) != 0 and height // 2 % PANEL != 0  # A panel would lie in two blocks.


def _most_swapped_rows(call: Gemm) -> float:
    if _only_swapped(call):
        return math.inf
    if call.offsets is None and call.out_scale is not None:
        return 0
    if call.offsets is None:
        return 2000 if call.format is None else 256
    if call.out_scale is not None:  # It takes a second launch to round to FP8.
        return 2
    return 16 if call.x_span and call.x.shape[1] > 2048 else 64  # There `sm90_gemm` is level, and bears skew better.


def _by_rows(table: dict[float, Entry], rows: float) -> Entry:
    return next(entry for most, entry in table.items() if rows <= most)


def sm90_declines(call: Gemm) -> str | None:
    """Why the Hopper backend does not take a call, or None."""
    return operands_decline(call.x, call.weight, len(call.x)) or weights_decline(call.weight)


def operands_decline(x: torch.Tensor, weight: torch.Tensor, rows: int) -> str | None:
    if max(x.itemsize, weight.itemsize) > 2:
        return f"it needs 16 bits or fewer on both sides, not {x.dtype} and {weight.dtype}"
    if not 1 <= rows <= _MAX_ROWS:
        return f"it needs 1 to {_MAX_ROWS} rows, not {rows}"
    return None if is_aligned(x) else f"x needs {_ALIGNED}"


def weights_decline(weight: torch.Tensor) -> str | None:
    groups, height, _ = weight.shape
    if not (1 <= groups <= _MAX_GROUPS and height):
        return f"it needs 1 to {_MAX_GROUPS} groups, with at least one weight row"
    return None if is_aligned(weight) else f"the weight needs {_ALIGNED}"


def gemv_declines(call: Gemm) -> str | None:
    weight, format = call.weight, call.format
    if weight.dtype != torch.bfloat16 and (format is None or format.name not in ("int8", "int4", "mxfp4")):
        return f"it needs weights in bfloat16, int8, int4 or MXFP4, not {format or weight.dtype}"
    if format is MXFP4 and call.x.shape[1] % call.w_span:
        return "it needs MXFP4's scales to have no padding"
    if format is not None and format.name == "int8" and format.group_size:
        return "it needs int8 weights to have a scale for each row"
    # A float32 result would show how x is rounded.
    if call.x.itemsize != 2 or call.out.dtype != call.x.dtype:
        return "it needs x and the result in 16 bits"
    if format is None and min(weight.shape[1:]) < _LEAST_GEMV_SIDE:
        return f"it needs bfloat16 weights of at least {_LEAST_GEMV_SIDE} by {_LEAST_GEMV_SIDE}"
    if not weight.numel() or weight.shape[2] * weight.itemsize % 16:
        return "it needs weights, in rows of a multiple of 16 bytes"
    copied = (weight, call.w_scale) if call.w_scale is not None and format and format.group_size else (weight,)
    if any(t.data_ptr() % 16 or t.stride(1) * t.itemsize % 16 or not t.stride(1) for t in copied):
        return "it needs rows of weights, and of their groups' scales, that are aligned to 16 bytes"
    return None


@dataclass(frozen=True)
class Config:
    splits: int = field(default=0, kw_only=True)  # If above 0, K is cut into so many parts, which `split_k` reduces.
    MAX_SPLITS: ClassVar[int] = 8
    REDUCTION_TILE: ClassVar[tuple[int, int]] = (4, BLOCK)  # Of that kernel. It is as wide as a computed scale.

    @classmethod
    def choose(cls, call: Gemm, sms: int) -> "Config":
        return cls()

    @classmethod
    def variants(cls, call: Gemm, sms: int) -> set["Config"]:
        return {cls.choose(call, sms)}


class Sm90Tile(NamedTuple):
    consumers: int  # Of 64 rows each.
    panels: int
    stages: int


WIDE = Sm90Tile(consumers=2, panels=2, stages=4)
MEDIUM = Sm90Tile(consumers=2, panels=1, stages=6)
SKINNY = Sm90Tile(consumers=1, panels=2, stages=5)  # A gate and an up panel.

_STEP_TIMES = {WIDE: 1.0, MEDIUM: 0.56}
_SHALLOW_STEPS = 4  # With so few, starting and storing a tile is most of its time.
_SKINNY_ROWS = 32  # Above that many a group on average, some will need a second consumer.


@dataclass(frozen=True)
class Sm90Gemm(Config):
    tile: Sm90Tile
    prefetches_scales: bool  # See `sm90_gemm.Traits`.
    dynamic: bool = True  # Whether programs claim tiles as they go, rather than take turns.

    @classmethod
    def choose(cls, call: Gemm, sms: int) -> Config:
        tiles = cls._tiles(call)
        if call.gated:
            tile = tiles[0] if call.expected_rows <= (WGMMA_M if call.is_dense else _SKINNY_ROWS) else WIDE
        else:
            tile = min(tiles, key=lambda tile: cdiv(_count_tiles(call, tile), sms) * _STEP_TIMES[tile])
        # Taking turns, programs drift apart, and then no longer find each other's reads in L2.
        return cls._fitted(call, tile, _count_tiles(call, tile) > 2 * sms or call.counter is not None)

    @classmethod
    def variants(cls, call: Gemm, sms: int) -> set[Config]:
        return {cls._fitted(call, tile, True) for tile in cls._tiles(call)}

    @staticmethod
    def _tiles(call: Gemm) -> list[Sm90Tile]:
        if call.gated:
            return [WIDE] if call.out_scale is None else [SKINNY, WIDE]
        return [WIDE] if _steps(call) <= _SHALLOW_STEPS else [WIDE, MEDIUM]

    @classmethod
    def _fitted(cls, call: Gemm, tile: Sm90Tile, dynamic: bool) -> Config:
        """Adapts a tile to the call's scales."""
        if tile == MEDIUM and call.x.itemsize == 1:  # The scales leave no room for a sixth stage.
            tile = tile._replace(stages=5)
        across_rows, along_k = row_steps(call.x_scale)
        stay_in_l1 = call.x_scale is not None and along_k < max(across_rows, 1)
        prefetches = tile == WIDE and _steps(call) > _SHALLOW_STEPS and stay_in_l1 and call.sources is None
        return cls(tile, prefetches, dynamic)


def _steps(call: Gemm) -> int:
    return cdiv(call.x.shape[1] * call.x.itemsize, STEP_BYTES)


def _count_tiles(call: Gemm, tile: Sm90Tile) -> int:
    """How many are expected."""
    (groups, height, _), rows = call.weight.shape, call.expected_rows
    return groups * max(math.ceil(rows / (tile.consumers * WGMMA_M)), 1) * cdiv(height, tile.panels * PANEL)


@dataclass(frozen=True)
class Sm90MixedGemm(Config):
    tile: MixedTile
    gathers: bool  # Whether the producer's threads copy x row by row, rather than TMA.
    runs: Runs
    MAX_SPLITS = 1  # It is the split-K reduction that rounds results to FP8.

    @classmethod
    def choose(cls, call: Gemm, sms: int) -> Config:
        rows = cdiv(len(call.out), 8) * 8 if call.is_dense else call.expected_rows
        return cls._fitted(call, *fastest_tile(Operands.of(call), rows, sms))

    @classmethod
    def variants(cls, call: Gemm, sms: int) -> set[Config]:
        if call.ids is not None:
            hints = (call.expected_rows / len(call.ids) * tokens for tokens in range(1, MAX_UNSORTED_TOKENS + 1))
            return {cls.choose(call._replace(rows_hint=hint), sms) for hint in hints}
        operands = Operands.of(call)
        tiles = {tile for tile in mixed_tiles(operands) if operands.groups or (tile.is_large and not call.defers_norm)}
        if not operands.groups:
            most = MAX_DEFERRED_ROWS if call.defers_norm else MANY_ROWS
            tiles |= {fastest_tile(operands, rows, sms)[0] for rows in range(8, most + 1, 8)}
        return {cls._fitted(call, tile, WHOLE_TILES) for tile in tiles}

    @classmethod
    def _fitted(cls, call: Gemm, tile: MixedTile, runs: Runs) -> Config:
        gathers = call.sources is not None or call.ids is not None or tile.rows == 8
        return cls(tile, gathers, runs, splits=int(call.out_scale is not None))


# Of the two kinds of `Sm90Gemv`, by `Gemm.w_span`. A stage has 16 KiB of weights, and up to 4 of scales.
_GEMV_STAGES = {0: (6, 7), 32: (4, 6), 64: (5, 6), 128: (5, 7)}


@dataclass(frozen=True)
class Sm90Gemv(Config):
    stages: int
    registers: int  # Of a thread, on average over three warpgroups.

    @classmethod
    def choose(cls, call: Gemm, sms: int) -> Config:
        """In a decoder, GEMVs that accumulate take turns with GEMVs that do not.

        The first kind takes over half of an SM's registers, and the second over half of its shared memory. So an SM can
        hold one of each, but never gets two programs of one launch, which would leave another SM idle.
        """
        stages = _GEMV_STAGES[call.w_span]
        return cls(stages[0], 88) if call.accumulate or not call.weights_ready else cls(stages[1], 80)


@dataclass(frozen=True)
class TritonGemv(Config):
    rows: int  # Of the weights, in a team. An even number, if gated.
    team: int  # Threads.
    steps: int  # Whose loads are issued together.
    spare: int  # Registers beside those of these loads. With no limit, ptxas fills all with x.

    @classmethod
    def choose(cls, call: Gemm, sms: int) -> Config:
        height, row_bytes = call.weight.shape[1], call.weight.shape[2] * call.weight.itemsize
        is_one_wave = height <= 4096
        if call.format is E4M3 and call.w_span and row_bytes >= 2048:  # Each row and step has a scale to find and load.
            rows, team, steps, spare = (4, 128, 2, 56) if is_one_wave else (8, 128, 1, 56)
        elif call.weight.itemsize == 1:
            rows, team, steps, spare = (2, 32, 4, 72) if is_one_wave else (4, 32, 2, 72)
        elif call.weights_ready and is_one_wave:  # All that is loaded early is time saved.
            rows, team, steps, spare = 2, 32, 16 if row_bytes <= 8192 else 8, 64
        elif row_bytes >= 8192:
            rows, team, steps, spare = 2, 128, 8, 40
        else:
            rows, team, steps, spare = 2 if height < 8192 else 4, 32, 4, 48
        return cls(rows, team, _evenly(max(cdiv(row_bytes, 16 * team), 1), steps), spare)


def _evenly(count: int, most: int) -> int:
    """The size of the fewest even parts of `count` that have at most `most` each."""
    return cdiv(count, cdiv(count, most))


class TritonTile(NamedTuple):
    rows: int
    columns: int  # Weight rows: in a gated GEMM, half gate and half up.
    k_bytes: int
    warps: int
    stages: int


# By the most rows a group. All fit the 99 KiB of shared memory of sm_86 and sm_89. A single group takes narrower tiles,
# to make enough programs. With 4 bits or int8, columns are the left operand's rows, so they fill the 64 of a warpgroup,
# also in each half of a gated GEMM.
_LARGE, _MIDDLE, _SMALL = TritonTile(128, 128, 128, 8, 3), TritonTile(64, 128, 128, 8, 4), TritonTile(16, 64, 256, 4, 4)
_GROUPED_TILES = {12: _SMALL, 96: _MIDDLE, math.inf: _LARGE}
_SINGLE_TILES = {32: TritonTile(16, 32, 512, 4, 4), 256: TritonTile(64, 64, 256, 4, 3), math.inf: _LARGE}
_INTEGER_TILES = {16: _SMALL, 32: TritonTile(32, 64, 256, 4, 4), 96: _MIDDLE, math.inf: _LARGE}
_FLOAT32_INTEGER_TILES = {math.inf: TritonTile(16, 32, 128, 4, 2)}
_WARPS_AN_SM, _LEAST_STEPS_A_SPLIT = 12, 4


@dataclass(frozen=True)
class TritonGemm(Config):
    tile: TritonTile
    REDUCTION_TILE = (1, 512)

    @classmethod
    def choose(cls, call: Gemm, sms: int) -> Config:
        tiles, may_split = cls._tiles(call)
        tile, splits = _by_rows(tiles, call.expected_rows), 0
        if may_split:
            warps = cdiv(call.out.shape[0], tile.rows) * cdiv(call.out.shape[1], tile.columns) * tile.warps
            most = call.x.shape[1] * call.x.itemsize // (_LEAST_STEPS_A_SPLIT * tile.k_bytes)
            splits = min(_WARPS_AN_SM * sms // warps, most, cls.MAX_SPLITS)
        return cls(tile, splits=splits if splits > 1 else 0)

    @classmethod
    def variants(cls, call: Gemm, sms: int) -> set[Config]:
        tiles, may_split = cls._tiles(call)
        return {cls(tile, splits=splits) for tile in tiles.values() for splits in (0, 2 * may_split)}

    @staticmethod
    def _tiles(call: Gemm) -> tuple[dict[float, TritonTile], bool]:
        """And whether K may be split."""
        if not call.weight.is_floating_point():
            return _INTEGER_TILES if call.x.itemsize == 2 else _FLOAT32_INTEGER_TILES, call.offsets is None
        tiles = _SINGLE_TILES if call.offsets is None else _GROUPED_TILES
        if call.computes_scale:  # A program needs all columns that share a scale, and the registers for them.
            columns = BLOCK * (2 if call.gated else 1)
            tiles = {most: TritonTile(min(tile.rows, 64), columns, 128, 8, 3) for most, tile in tiles.items()}
        elif call.x.itemsize == 4 and call.format is E4M3:  # Larger tiles spill their registers.
            tiles = {math.inf: TritonTile(16, 64, 128, 4, 3)}
        return tiles, False


@dataclass(frozen=True)
class TritonRouter(Config):
    block_m: int
    block_n: int
    block_k: int
    MAX_SPLITS, REDUCTION_TILE = 32, (1, 128)

    @classmethod
    def choose(cls, call: Gemm, sms: int) -> Config:
        block_m, block_n, block_k = _by_rows(cls._tiles(call), call.out.shape[0])
        wanted = 2 * sms // (cdiv(call.out.shape[0], block_m) * cdiv(call.out.shape[1], block_n))
        steps = max(cdiv(call.x.shape[1], block_k), 1)
        splits = cdiv(steps, cdiv(steps, min(max(wanted, 1), cls.MAX_SPLITS)))
        return cls(block_m, block_n, block_k, splits=splits if splits > 1 else 0)

    @classmethod
    def variants(cls, call: Gemm, sms: int) -> set[Config]:
        return {cls(*tile, splits=splits) for tile in cls._tiles(call).values() for splits in (0, 2)}

    @staticmethod
    def _tiles(call: Gemm) -> dict[float, tuple[int, int, int]]:
        columns = max(next_power_of_2(call.out.shape[1]), 16)
        return {64: (16, min(columns, 32), 128), math.inf: (64, min(columns, 64), 64)}
