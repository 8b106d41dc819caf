"""Seeded random shapes, lengths and strides on every backend, against the reference.

`WARPLOOM_TEST_SEEDS=20` runs that many seeds in place of one. Each further seed draws its own
dtypes and options, and so compiles kernels of its own. Among thousands of calls, a few values end
just past the tolerance by rounding alone, so look at the size of an error first.
"""

import functools
import os

import pytest
import torch

from tests.ops import random_calls as calls
from tests.ops.attention_cases import CACHE_TOKEN, CAP_SINKS
from tests.ops.draws import Draw
from tests.ops.harness import Target, targets

SEEDS = range(int(os.environ.get("WARPLOOM_TEST_SEEDS", "1")))
CALLS, INTERPRETED_CALLS = 20, 8  # Of one seed.

ALL, NOT_HOPPER = ("cpu", "portable", "hopper"), ("cpu", "portable")
GPU, PORTABLE = ("portable", "hopper"), ("portable",)
LINEAR_WEIGHTS = ("plain", "fp8", "fp8_alone", "int8", "int4", "zeros_128", "mxfp4")
FP8_CACHE = CACHE_TOKEN | CAP_SINKS | {"fp8": "kv", "page_size": 16}

# A name, the backends that have a kernel for it, its function, and that function's arguments.
FORMS = [
    ("attention-dense", ALL, calls.attention, {"layout": "dense"}),
    ("attention-packed", ALL, calls.attention, {"layout": "packed"}),
    ("paged_attention", ALL, calls.attention, {"layout": "paged"}),
    ("paged_attention-mask", ALL, calls.attention, {"layout": "paged", "masked": True}),
    ("paged_attention-fp8", ALL, calls.attention, {"layout": "paged", "fp8": "qkv"}),
    ("paged_attention-fp8_cache", ALL, calls.attention, {"layout": "paged"} | FP8_CACHE),
    ("pick_blocks-packed", PORTABLE, calls.pick_blocks, {"layout": "packed"}),
    ("pick_blocks-paged", PORTABLE, calls.pick_blocks, {"layout": "paged", "k": "token"}),
    ("fused_decode", PORTABLE, calls.one_token, {}),
    ("merge_attention", NOT_HOPPER, calls.merge_attention, {}),
    *[(f"linear-{x}", ALL, calls.linear, {"weights": x}) for x in LINEAR_WEIGHTS],
    ("linear-float32", NOT_HOPPER, calls.linear, {"weights": "float32"}),
    ("fused_gemv-plain", GPU, calls.fused_gemv, {"weights": "plain", "gated": True}),
    ("fused_gemv-blocks", PORTABLE, calls.fused_gemv, {"weights": "blocks", "gated": False}),
    ("fused_gemv-int8", GPU, calls.fused_gemv, {"weights": "int8", "gated": False}),
    ("fused_gemv-int4", GPU, calls.fused_gemv, {"weights": "int4", "gated": True}),
    ("fused_gemv-mxfp4", GPU, calls.fused_gemv, {"weights": "mxfp4", "gated": True}),
    *[(f"grouped_gemm-{x}", ALL, calls.grouped_gemm, {"weights": x}) for x in ("plain", "fp8", "int8", "mxfp4")],
    *[(f"fused_moe-{x}", ALL, calls.fused_moe, {"weights": x}) for x in ("plain", "fp8", "int4", "zeros_128")],
    ("route", NOT_HOPPER, calls.route, {"biased": False}),
    ("route-biased", NOT_HOPPER, calls.route, {"biased": True}),
    *[
        (call.__name__ + "-fp8" * fp8, NOT_HOPPER, call, {"fp8": fp8})
        for call in (calls.rms_norm, calls.silu_mul, calls.rope_store_kv) for fp8 in (False, True)
    ],
    *[(f"quantize_fp8-{x}", NOT_HOPPER, calls.quantize_fp8, {"granularity": x}) for x in ("tensor", "token", "block")],
    ("sample", NOT_HOPPER, calls.sample, {}),
    ("sparse_attention", NOT_HOPPER, calls.sparse_attention, {}),
    ("gated_delta_rule", NOT_HOPPER, calls.gated_delta_rule, {}),
    ("embed", NOT_HOPPER, calls.embed, {}),
]


def each_form_on_its_backends():
    for name, backends, call, arguments in FORMS:
        for param in targets(torch.bfloat16, backends=backends).args[1]:
            (target,), check = param.values, functools.partial(call, **arguments)
            label = f"{name}-{target.backend}"
            yield pytest.param(name, check, target, id=label, marks=param.marks)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("name", "check", "target"), [*each_form_on_its_backends()])
def test_random_calls_match_the_reference(name, check, target, seed):
    is_interpreted = target.backend == "portable" and target.device == "cpu"
    for call in range(INTERPRETED_CALLS if is_interpreted else CALLS):
        draw = Draw(target, name, seed, call)
        with draw.guarding(f"{name} on {target.backend}: seed {seed}, call {call}"):
            check(draw)


@pytest.mark.parametrize("is_result", [False, True])
def test_a_stray_write_fails_and_names_its_call(device, is_result):
    def overrun(x):
        x = x.new_empty(x.shape) if is_result else x
        before = x.storage_offset() - 1
        x.as_strided((1,), (1,), before).zero_()

    draw = Draw(Target("reference", device, torch.bfloat16), "overrun", 0, 0)
    t, message = draw.target(), r"(?s)a write outside.*seed 0\noverrun with.*bfloat16 \[3, 5\]"
    with pytest.raises(AssertionError, match=message), draw.guarding("seed 0"):
        t(overrun, t.randn(3, 5))
