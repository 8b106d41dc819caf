"""Which GPU kernel runs a `Call`, and with which config.

All here is a pure function of shapes, strides, dtypes and the count of SMs, and imports no Triton. Every kernel is
right for any request, so the choice is one of speed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from warploom.ops.attention.call import (
    MAX_DRAFT,
    NO_WINDOW,
    PREFILL_ROWS,
    Call,
    count_blocks,
    expected_rows,
    most_blocks,
)
from warploom.primitives.integers import cdiv, next_power_of_2
from warploom.runtime.checks import MAX_HEAD_DIM, MAX_VALUE_DIM

HEAD_DIMS = (64, 128, 256)
LATENT_DIM, LATENT_KEY_DIM = 512, 576  # Of `sm90_mla`'s values and keys.
EXPANDED_DIMS = (192, 128)  # Of keys and values in MLA's expanded form, which only `sm90_prefill` takes.
MAX_SPLITS = 32  # Of the Triton kernels.
# Up to so many keys, one request's `fused_decode` is faster in Triton, which leaves L1 to the GEMVs around it.
SHORT_CONTEXT = 2048

# What the keys of `cascade_plan` have room for: the bits of a request's number, a page's place and a token's number.
SHARING_BITS = (10, 19, 13)
# The most queries of a request that shares pages. With more, a prefill kernel fills the GPU by itself. The second holds
# where that kernel is `sm90_prefill`, and the cascade's is only Triton's. A larger batch's partial results would take
# too much memory, so its prompts do not share.
_SHARING_QUERIES, _SHARING_QUERIES_IN_TRITON, _SHARING_TOKENS = 512, PREFILL_ROWS, 1024

_DECODE_ROWS = (8, 16, 64)  # The heights of `sm90_decode`'s blocks.
ALONE_ROWS = _DECODE_ROWS[-1]  # A request with more leaves even its own earlier pages to the cascade.
# An estimate: a third of the SMs, as `sm90_decode` has about a third of `sm90_prefill`'s arithmetic rate.
_FEW_TILES, _MANY_KEYS = 48, 2048
# By the most bytes of a head: keys, warps and stages for decode; rows, keys, warps and stages for prefill. All fit the
# 99 KiB of shared memory of sm_86 and sm_89.
_TRITON_TILES = {
    128: ((64, 4, 3), (128, 64, 8, 3)),
    256: ((64, 4, 2), (128, 64, 8, 2)),
    512: ((32, 4, 2), (64, 32, 8, 2)),
    1024: ((16, 4, 2), (32, 16, 8, 2)),
    2048: ((16, 8, 1), (16, 16, 8, 1)),
}


class Sm90Decode(NamedTuple):
    rows: int
    keys: int
    stages: int
    programs: int  # That one SM holds.
    least_tiles: int = 1  # Of a split;
    crowded_tiles: int = 1  # and where more than 64 programs would leave partial results.
    # Where heads of under 128 bytes lie side by side, their programs drift apart, and each then takes a few bytes from
    # every DRAM row that it opens. So they prefetch for each other, which saves 15% on an H200. Wider heads lose by it.
    prefetches: bool = False


class Sm90Mla(NamedTuple):
    tiles: Sm90Decode
    head_blocks: int  # Programs among which the heads are dealt out.


class Sm90(NamedTuple):
    """A batch that may hold both kinds of request gets both kernels, and each passes over the other's."""

    decode: Sm90Decode | None
    longest_decode: int  # Requests with more queries than this go to `sm90_prefill`, or over int4 to `triton_prefill`.


class Triton(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    splits: int = 1


class Cascade(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    programs: int  # For each KV head.
    queries: int = 1  # The most of a request that shares.
    is_sm90: bool = False  # Whether it is for `sm90_cascade`.

    def members(self, call: Call) -> int:
        """The most queries of a block."""
        return self.rows // call.group


Config = Sm90 | Sm90Mla | Triton

PREFILL = Sm90(None, 0)
MLA = Sm90Decode(64, 32, 4, 1, least_tiles=2, crowded_tiles=4)
_MOST_HEAD_BLOCKS = 16


def select(call: Call, sms: int, sm90: bool, cascade: Cascade | None = None) -> Config:
    """`sm90` asks for the Hopper kernels, for a call that they do not decline. `cascade` is `select_cascade`'s."""
    if not sm90 or (is_expanded(call) and expected_rows(call) <= _DECODE_ROWS[-1]):
        decode, prefill = _triton(call)
        if expected_rows(call) > max(_DECODE_ROWS[-1], MAX_DRAFT * call.group * call.is_latent):
            return prefill
        wanted = 2 * sms // max(1, count_blocks(call, decode.rows) * call.k.shape[2])  # Split-KV fills the GPU.
        return decode._replace(
            splits=max(1, min(wanted, cdiv(min(call.max_keys, call.window), decode.keys), MAX_SPLITS))
        )
    if is_latent(call):
        return Sm90Mla(MLA, _head_blocks(call))
    if call.block_mask is not None or is_expanded(call):  # Only `sm90_prefill` takes these.
        return PREFILL
    tokens, q_heads = call.tokens, call.q.shape[2]
    longest = call.max_seqlen_q or tokens
    for rows in _DECODE_ROWS:
        if longest * call.group <= rows:
            return with_decode(call, rows)
    if cascade:  # It leaves a chunk little more than its own tokens, and `sm90_prefill` merges no partial results.
        return with_decode(
            call, 16, NO_WINDOW if longest <= cascade.queries else max(cascade.queries, 64 // call.group)
        )
    # `sm90_prefill` never splits keys, so a short chunk would leave most of the GPU idle.
    if most_blocks(call) * q_heads <= _FEW_TILES and min(call.max_keys, call.window) >= max(_MANY_KEYS, 2 * tokens):
        return with_decode(call, 64)
    is_even = longest * call.batch == tokens
    attends_to_itself = call.page_table is None and call.k.shape[1] == call.q.shape[1]
    return PREFILL if is_even or attends_to_itself else with_decode(call, 16, max(1, 64 // call.group))


def select_cascade(call: Call, sms: int, sm90: bool) -> Cascade | None:
    """None if the call does not follow its hint to share prefixes."""
    tiles = cascade_tiles(call, sms, sm90)
    if tiles is None or call.window < call.max_keys:
        return None
    counts = call.batch, call.max_keys // call.k.shape[1] + 1, call.tokens
    if any(count > 2**bits for count, bits in zip(counts, SHARING_BITS, strict=True)):
        return None
    queries = _SHARING_QUERIES if tiles.is_sm90 or call.is_int4 or not sm90 else _SHARING_QUERIES_IN_TRITON
    queries = queries if call.tokens <= _SHARING_TOKENS else MAX_DRAFT
    longest = call.max_seqlen_q or call.tokens
    if longest > queries and longest * call.batch == call.tokens:  # All are too long.
        return None
    return tiles._replace(
        queries=min(queries, longest)
    ) if call.batch > 1 or longest * call.group > ALONE_ROWS else None


def cascade_tiles(call: Call, sms: int, sm90: bool) -> Cascade | None:
    """None if it never shares, whatever its lengths are."""
    widest = max(call.q.shape[3], call.out.shape[3])
    if call.prefixes is None or call.block_mask is not None or widest > MAX_HEAD_DIM or (sm90 and is_expanded(call)):
        return None
    if not sm90 or widest > 128:
        tiles = Cascade(*triton_prefill(call)[:4], programs=1)
    elif call.k.itemsize == 2:
        tiles = Cascade(128, 128, 4, 3, programs=1, is_sm90=True)
    else:  # The look-up of a page takes two of the stages.
        tiles = Cascade(64, 64, 4, 5, programs=2)
    programs = max(tiles.programs * sms // call.k.shape[2], 1)
    return tiles._replace(programs=programs) if call.group <= tiles.rows else None


def is_latent(call: Call) -> bool:
    """Whether each value is the start of its key, in the sizes of DeepSeek's MLA."""
    return call.k.shape[2:] == (1, LATENT_KEY_DIM) and call.v.shape[3] == LATENT_DIM and call.is_latent


def is_expanded(call: Call) -> bool:
    return (call.k.shape[3], call.v.shape[3]) == EXPANDED_DIMS and call.k.itemsize == 2


def _head_blocks(call: Call) -> int:
    """The fewest that give each program one block of a request's rows. Failing that, of one query's."""
    counts = [count for count in range(1, _MOST_HEAD_BLOCKS + 1) if call.group % count == 0]
    return next((n for rows in (expected_rows(call), call.group) for n in counts if rows <= n * MLA.rows), 1)


def select_fused_decode(call: Call, sm90: bool) -> Sm90Decode | None:
    """None stands for the Triton kernel."""
    is_short = min(call.max_keys, call.window) <= SHORT_CONTEXT
    if not sm90 or (is_short and fits_triton_fused_decode(call.batch, call.k)):
        return None
    return with_decode(call, next((rows for rows in _DECODE_ROWS if call.group <= rows), _DECODE_ROWS[-1])).decode


def fits_triton_fused_decode(requests: int, k_cache: Tensor) -> bool:
    return requests == 1 and k_cache.itemsize > 1


def variants(call: Call, sm90: bool) -> list[Config]:
    """A config for each compiled kernel that such calls may need, whatever the lengths."""
    if not sm90 or is_expanded(call):
        decode, prefill = _triton(call)
        return [decode, decode._replace(splits=2), PREFILL if sm90 else prefill]
    if is_latent(call):
        return [Sm90Mla(MLA, 1)]
    return [*(with_decode(call, rows) for rows in _DECODE_ROWS if call.block_mask is None), PREFILL]


def with_decode(call: Call, rows: int, longest: int = NO_WINDOW) -> Sm90:
    """Two programs an SM, with two stages of 32 KiB each, were the fastest on an H200.

    One program is up to 25% slower, and three or four are 5 to 20% slower.
    """
    key_bytes = call.k.shape[3] * call.k.itemsize
    keys = 128 if key_bytes <= 128 else 64
    if call.is_int4:  # With 64 rows every warp unpacks the whole tile, and a larger one would spill.
        keys = 64 if rows > 16 else 256 if key_bytes <= 64 else 128
    heads, length = call.k.shape[2:]
    are_side_by_side = all(x.stride()[1:3] == (heads * length, length) for x in (call.k, call.v))
    prefetches = key_bytes < 128 and heads > 1 and are_side_by_side and call.page_table is not None
    stages = 3 if key_bytes > 256 and rows == 8 else 2  # A lone program needs more to bridge the gap between items.
    return Sm90(Sm90Decode(rows, keys, stages, 2 if key_bytes <= 256 else 1, prefetches=prefetches), longest)


def triton_prefill(call: Call) -> Triton:
    return _triton(call)[1]


def has_float32_queries(call: Call) -> bool:
    """Over int4: whether rounding rotated queries to float16 would show, as beside a float16 result or an LSE."""
    return call.is_int4 and (call.q.dtype != torch.bfloat16 or call.lse is not None)


def _triton(call: Call) -> tuple[Triton, Triton]:
    """For decode and for prefill. Queries in float32 take twice the shared memory."""
    decode, prefill = _triton_tiles(call)
    return decode, prefill._replace(rows=prefill.rows // 2) if has_float32_queries(call) else prefill


def _triton_tiles(call: Call) -> tuple[Triton, Triton]:
    head_bytes = min(next_power_of_2(max(call.q.shape[3], call.out.shape[3])), MAX_VALUE_DIM) * call.out.itemsize
    if is_latent(call) and call.out.itemsize == 2:  # Values take no room of their own.
        return Triton(16 if call.group <= 16 else 32, 32, 8, 2), Triton(32, 32, 8, 2)
    if MAX_HEAD_DIM < call.q.shape[3] <= MAX_VALUE_DIM and call.out.itemsize == 2:
        # The largest tiles that fit. 64 rows would spill, and so would 4 warps that widen FP8.
        return Triton(16, 32, 8 if call.k.itemsize == 1 else 4, 2), Triton(32, 32, 8, 2)
    decode, prefill = _TRITON_TILES[max(head_bytes, 128)]
    return Triton(16, *decode), Triton(*prefill)


def sm90_declines(call: Call) -> str | None:
    """Why the Hopper backend does not take a call, or None."""
    if call.q.itemsize > 2:
        return f"it needs bfloat16, float16 or FP8, not {call.q.dtype}"
    if call.is_int4 and call.block_mask is not None:
        return "over an int4 cache it takes no block mask"
    if is_latent(call):
        if call.q.itemsize == 1 or call.block_mask is not None:
            return "over latents it needs a 16-bit q, and no block mask"
    elif not is_expanded(call) and (call.q.shape[3] not in HEAD_DIMS or call.out.shape[3] != call.q.shape[3]):
        return f"it needs one head dim out of {HEAD_DIMS} for q, k and v, or {EXPANDED_DIMS} in 16 bits, or latents"
    elif call.page_table is not None and call.k.shape[1] % 16:
        return f"it needs pages of a multiple of 16 tokens, not {call.k.shape[1]}"
    if call.q.shape[3] == 256 and call.q.itemsize == 1 and call.lse is not None:
        return "it has no room for the LSE of FP8 queries at head dim 256"
    if not call.scale > 0:
        return "it needs a positive scale"
    for name in ("q", "k", "v", "out"):
        x = getattr(call, name)
        if x.numel() == 0:
            return f"it needs {name} not to be empty"
        if x.data_ptr() % 16 or any(stride % 16 or not stride for stride in x.stride()[:3]):
            return f"{name} needs an address aligned to 16 bytes, and strides of multiples of 16"
    return None if call.batch else "it needs a request"
