"""Which kernel a call gets on an H200. The tensors have no data, so this needs no GPU."""

import dataclasses
import subprocess
import sys

import pytest
import torch

from warploom.ops.attention import select as attention
from warploom.ops.attention.call import NO_WINDOW, Call
from warploom.ops.gemm import select as gemm
from warploom.ops.gemm.call import Gemm
from warploom.ops.gemm.mixed_tiles import BAND, MOST_PARTS, Operands
from warploom.quant.formats import format_named

SMS = 132
FP8 = {"format": "fp8", "x": torch.float8_e4m3fn}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def gemm_of(rows, format=None, n=4096, k=4096, groups=None, x=torch.bfloat16, **options):
    weight, scale = empty(groups or 1, n, k, dtype=x), None
    if format == "float32":
        weight = weight.float()
    elif format is not None:
        format = format_named("format", format, options.pop("group_size", None), options.pop("zero_points", False))
        weight = empty(groups or 1, n, k // format.packing, dtype=format.dtype)
        scale = empty(*format.scale_shape(weight.shape[:2], k), dtype=format.scale_dtype)
    offsets = groups and empty(groups + 1, dtype=torch.int32)
    out = empty(rows, n // 2 if options.get("gated") else n)
    return Gemm(empty(rows, k, dtype=x), weight, out, offsets, w_scale=scale, **options)


def kernel_for(call):
    return gemm.select(call, SMS, gemm.sm90_declines(call) is None)


@pytest.mark.parametrize(
    ("format", "kernels"), [
        (None, {1: gemm.TritonGemv, 2: gemm.Sm90MixedGemm, 2000: gemm.Sm90MixedGemm, 2001: gemm.Sm90Gemm}),
        ("float32", {1: gemm.TritonGemv, 2: gemm.TritonRouter, 8192: gemm.TritonRouter}),
        ("fp8", {1: gemm.TritonGemv, 2: gemm.Sm90MixedGemm, 8192: gemm.Sm90MixedGemm}),
        ("int8", {1: gemm.Sm90Gemv, 2: gemm.Sm90MixedGemm, 8192: gemm.Sm90MixedGemm}),
        ("int4", {1: gemm.Sm90Gemv, 2: gemm.Sm90MixedGemm, 8192: gemm.Sm90MixedGemm}),
        ("mxfp4", {1: gemm.Sm90Gemv, 2: gemm.Sm90MixedGemm, 8192: gemm.Sm90MixedGemm}),
    ]
)
def test_linear(format, kernels):
    assert {rows: type(kernel_for(gemm_of(rows, format))) for rows in kernels} == kernels


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({}, gemm.Sm90Gemv),
        ({"format": "int8"}, gemm.Sm90Gemv),
        ({"format": "int4"}, gemm.Sm90Gemv),
        ({"format": "int4", "group_size": 64, "k": 768}, gemm.Sm90Gemv),
        ({"format": "int4", "group_size": 128, "zero_points": True}, gemm.Sm90Gemv),
        ({"format": "int4", "group_size": 128, "k": 768}, gemm.TritonGemv),  # TMA cannot read rows of 6 scales.
        ({"format": "int8", "group_size": 128}, gemm.TritonGemv),
        ({"format": "mxfp4"}, gemm.Sm90Gemv),
        ({"format": "mxfp4", "k": 480}, gemm.TritonGemv),
        ({"format": "fp8"}, gemm.TritonGemv),
        ({"n": 1536}, gemm.TritonGemv),
        ({"x": torch.float16}, gemm.TritonGemv),
    ]
)
def test_a_decoders_gemv(options, kernel):
    call = gemm_of(1, weights_ready=True, **options)
    assert type(gemm.select_fused_gemv(call, SMS, gemm.gemv_declines(call) is None)) is kernel


@pytest.mark.parametrize(
    ("rows", "options", "tile"), [
        (8192, {}, gemm.WIDE),
        (2048, {"groups": 128, "gated": True, "out_scale": empty(1), **FP8}, gemm.SKINNY),
        (32768, {"groups": 128, **FP8}, gemm.WIDE),
    ]
)
def test_the_hopper_gemms_tiles(rows, options, tile):
    assert kernel_for(gemm_of(rows, **options)).tile == tile


@pytest.mark.parametrize(
    ("rows", "options", "tile_rows", "is_split"),
    [
        (3, {}, 8, True),
        (16, {"n": 28672}, 16, False),
        (128, {"k": 14336}, 128, True),
        (2048, {}, 256, True),  # Each program's run is two whole tiles.
        (8192, {}, 256, False),
        (8, {"groups": 128, "n": 1536, "k": 2048}, 8, False),
        (1, {"groups": 128, "n": 1536, "k": 8192}, 8, True),
        (6216, {"groups": 128, "k": 256}, 64, False),  # Few of its groups have over 64 rows.
        (65536, {"groups": 128}, 128, False),
    ]
)
def test_the_mixed_gemms_tiles(rows, options, tile_rows, is_split):
    config = kernel_for(gemm_of(rows, "int4", **options))
    assert (config.tile.rows, config.runs.programs > 0) == (tile_rows, is_split)


@pytest.mark.parametrize("options", [{}, FP8, {"format": "int4"}, {"format": "int8", "group_size": 128}])
@pytest.mark.parametrize(("n", "k"), [(16, 128), (320, 65536), (4096, 4096), (6144, 1152), (128256, 8192)])
def test_stream_k_gets_runs_that_it_can_deal_out(n, k, options):
    for rows in range(2, 2000, 7):
        config = kernel_for(gemm_of(rows, n=n, k=k, **options))
        tile, (programs, head_start) = config.tile, config.runs
        blocks, steps = -(-rows // tile.rows), -(-k // tile.block_k)
        assert programs <= SMS * tile.programs
        assert 4 * programs * tile.rows * tile.columns <= 24 * 2**20
        if programs:
            assert programs % blocks == 0
            assert blocks <= BAND
        if head_start:  # No run may then hold the first step of two tiles.
            parts, rest = divmod(programs, blocks * -(-n // tile.columns))
            assert rest == (steps - head_start) % parts == 0
            assert parts <= min(steps - head_start, MOST_PARTS)


@pytest.mark.parametrize(("x_scale", "promotes"), [(empty(2048, 1), False), (empty(2048, 32), True)])
def test_fast_accum_yields_to_scales_for_blocks(x_scale, promotes):
    assert Operands.of(gemm_of(2048, x_scale=x_scale, **FP8)).promotes
    assert Operands.of(gemm_of(2048, x_scale=x_scale, fast_accum=True, **FP8)).promotes == promotes


@pytest.mark.parametrize("groups", [None, 16])
@pytest.mark.parametrize("options", [{}, FP8, {"format": "mxfp4", "k": 2880}, {"format": "int8", "n": 320, "k": 48}])
def test_no_count_of_rows_needs_another_kernel(options, groups):
    def compiled(config):
        unscheduled = {name: None for name in ("dynamic", "runs") if hasattr(config, name)}
        return dataclasses.replace(config, **unscheduled)

    variants = {compiled(config) for config in gemm.variants(gemm_of(1, groups=groups, **options), SMS, sm90=True)}
    for rows in (*range(1, 600), *range(600, 20000, 97)):
        assert compiled(kernel_for(gemm_of(rows, groups=groups, **options))) in variants


@pytest.mark.parametrize(
    ("options", "reason"), [
        ({"x": torch.float32}, "16 bits or fewer on both sides"),
        ({"k": 4104}, "multiples of 16"),
        ({"groups": 1025}, "1 to 1024 groups"),
    ]
)
def test_what_hopper_declines_goes_to_triton(options, reason):
    call = gemm_of(64, **options)
    assert reason in gemm.sm90_declines(call)
    assert type(kernel_for(call)) is gemm.TritonGemm


INT4 = dict.fromkeys("kv", empty(9, 64, 8, 64, dtype=torch.uint8))


def attention_of(requests, queries, keys, *, packed=False, dim=128, page_size=64, **options):
    q = empty(1, queries, 32, dim) if packed else empty(requests, queries, 32, dim)
    cache, indices = empty(9, page_size, 8, dim), empty(requests + 1, dtype=torch.int32)
    table = empty(requests, keys // page_size, dtype=torch.int32)
    given = {"q": q, "k": cache, "v": cache, "out": q, "page_table": table, "kv_lens": indices[1:]}
    given |= {"cu_seqlens_q": indices if packed else None, "max_seqlen_q": queries, "scale": 1.0, "window": NO_WINDOW}
    return Call(**dict.fromkeys(Call._fields) | given | options)


@pytest.mark.parametrize(
    ("call", "decode_rows", "has_prefill"),
    [
        (attention_of(64, 1, 4096), 8, False),
        (attention_of(64, 4, 4096), 16, False),
        (attention_of(1, 100, 32768), 64, False),  # A short chunk after a long context.
        (attention_of(1, 4096, 4096), None, True),
        (attention_of(8, 2048, 4096, packed=True), 16, True),
        (attention_of(64, 1, 4096, block_mask=empty(64, 32, 1, 32, dtype=torch.bool)), None, True),
        (attention_of(64, 1, 4096, **INT4), 8, False),
        (attention_of(8, 2048, 4096, packed=True, **INT4), 16, True),
    ]
)
def test_attention(call, decode_rows, has_prefill):
    assert attention.sm90_declines(call) is None
    config = attention.select(call, SMS, sm90=True)
    assert (config.decode and config.decode.rows, config.longest_decode < NO_WINDOW) == (decode_rows, has_prefill)
    assert config.decode in [variant.decode for variant in attention.variants(call, sm90=True)]


def test_attention_in_triton_splits_keys_only_to_fill_the_gpu():
    assert "head dim" in attention.sm90_declines(attention_of(1, 1, 4096, dim=96))
    assert "pages" in attention.sm90_declines(attention_of(1, 1, 4096, page_size=8))
    assert "block mask" in attention.sm90_declines(attention_of(1, 1, 4096, block_mask=empty(1, 32, 1, 32), **INT4))
    sizes = [(1, 1, 4096), (1, 1, 128), (64, 1, 4096), (1, 512, 4096)]
    assert [attention.select(attention_of(*each), SMS, sm90=False).splits for each in sizes] == [32, 2, 1, 1]


def test_float32_queries_over_int4_get_half_the_rows():
    plain, with_lse = (attention_of(1, 512, 4096, lse=lse, **INT4) for lse in (None, empty(1, 512, 32)))
    assert [attention.select(call, SMS, sm90=False).rows for call in (plain, with_lse)] == [128, 64]


def test_keys_of_192_go_to_prefill_unless_queries_are_few():
    few, many = (call._replace(v=call.v[..., :128]) for call in (attention_of(1, n, 4096, dim=192) for n in (1, 512)))
    assert attention.sm90_declines(many) is None
    assert attention.select(many, SMS, sm90=True) == attention.PREFILL
    assert attention.select(few, SMS, sm90=True) == attention.select(few, SMS, sm90=False)


def test_choosing_imports_no_triton():
    program = "import sys, warploom.ops.attention.select, warploom.ops.gemm.select; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
