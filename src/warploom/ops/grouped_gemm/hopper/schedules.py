"""Chooses tiles for a product, from its shapes and the rows that a group is expected to have.

Every schedule is right for any sizes of the groups. The figures here come from sweeps on an H100.
"""

import math
from typing import NamedTuple

from triton import cdiv

from warploom.ops.grouped_gemm.hopper.finishing import MAX_SPLITS
from warploom.ops.grouped_gemm.hopper.kernel import Tiles
from warploom.ops.grouped_gemm.hopper.operands import HALF_ROWS, PANEL, STEP_BYTES
from warploom.ops.grouped_gemm.product import Product

WIDE = Tiles(halves=2, panels=2, stages=4)
MEDIUM = Tiles(halves=2, panels=1, stages=5, burst=2)
SKINNY = Tiles(halves=1, panels=1, stages=8, burst=2)
SHALLOW = Tiles(halves=1, panels=1, stages=4, programs=2)  # One stores while the other loads.

_STEP_TIMES = {WIDE: 1.0, MEDIUM: 0.56, SKINNY: 0.4}
_SHALLOW_STEPS = 4  # With so few, starting and storing a tile is most of its time.
_ENOUGH_TILES = 48  # To draw the memory's whole bandwidth.
_MAX_PARTS_BYTES = 32 * 2**20


class Schedule(NamedTuple):
    tiles: Tiles
    splits: int = 0  # If above 0, K is cut into so many parts, and a second kernel finishes.
    claims: bool = True  # Whether programs claim tiles as they go, rather than take turns.


def choose(product: Product, multiprocessors: int) -> Schedule:
    steps = _steps(product)
    few_rows = product.expected_rows <= HALF_ROWS.value
    skinny_tiles = _count_tiles(product, SKINNY)
    if product.gated:
        is_thin = _count_tiles(product, WIDE) < 2 * multiprocessors
    else:
        is_thin = skinny_tiles < _ENOUGH_TILES and steps > _SHALLOW_STEPS
    part_bytes = 4 * product.out.shape[0] * product.weight.shape[1]
    room = _MAX_PARTS_BYTES // part_bytes

    splits = 0
    if few_rows and is_thin and room:
        most = min(multiprocessors // skinny_tiles, steps // _SHALLOW_STEPS, room, MAX_SPLITS.value)
        tiles, splits = SKINNY, cdiv(steps, cdiv(steps, max(most, 1)))  # No part is empty.
    elif product.gated:
        tiles, splits = WIDE, int(_straddles_scales(product))
    elif steps <= _SHALLOW_STEPS:
        tiles = SHALLOW if few_rows else WIDE
    elif few_rows and skinny_tiles > multiprocessors:
        # Memory sets the pace. Taller tiles cost nothing here, and serve a hot group better.
        tiles = MEDIUM
    else:
        tiles = min(
            _STEP_TIMES,
            key=lambda t: cdiv(_count_tiles(product, t), multiprocessors) * _STEP_TIMES[t],
        )
    # Taking turns, programs drift apart, and then no longer find each other's reads in L2.
    waves = _count_tiles(product, tiles) / (multiprocessors * tiles.programs)
    return Schedule(tiles, splits, claims=waves > 2 or product.counter is not None)


def all_for(product: Product) -> list[Schedule]:
    """A schedule for each kernel that `choose` may need for these weights."""
    if product.gated:
        return [Schedule(SKINNY, 1), Schedule(WIDE, int(_straddles_scales(product)))]
    if _steps(product) <= _SHALLOW_STEPS:
        return [Schedule(SHALLOW), Schedule(WIDE)]
    return [Schedule(SKINNY, 1), *map(Schedule, _STEP_TIMES)]


def computes_scale(product: Product) -> bool:
    return product.out_scale is not None and product.out_scale.ndim == 2


def _steps(product: Product) -> int:
    return cdiv(product.x.shape[1] * product.x.itemsize, STEP_BYTES.value)


def _count_tiles(product: Product, tiles: Tiles) -> int:
    """How many are expected. Where rows fall on groups at random, some groups get none."""
    (groups, height, _), rows = product.weight.shape, product.expected_rows
    used = max(round(groups * -math.expm1(-rows)), 1)
    blocks = max(math.ceil(rows / (tiles.halves * HALF_ROWS.value)), 1)
    return used * blocks * cdiv(height, tiles.panels * PANEL.value)


def _straddles_scales(product: Product) -> bool:
    """Whether a panel of up rows would lie in two blocks of the weights' scales."""
    scale, height = product.w_scale, product.weight.shape[1]
    if scale is None or scale.shape[1] == height or scale.stride(1) == 0:
        return False
    return height // 2 % PANEL.value != 0
