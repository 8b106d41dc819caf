"""Compiles the Triton kernels for a GPU that is not there: `python -m tests.ops.compile_only 90`.

It prints a JSON report. Triton is either interpreted or compiled for a whole process, which is why
this is a program of its own.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import warploom
from tests.ops import (
    attention_cases,
    block_mask_cases,
    cases,
    delta_cases,
    fp8_cases,
    gemm_cases,
    graph_cases,
    lengths,
    sparse_cases,
    test_int4_cache,
    variants,
)
from tests.ops.harness import Target
from tests.ops.sample_cases import processed
from tests.ops.test_drafts import accepting, gathering
from tests.ops.test_latent_operators import storing
from tests.parallel.stream_ranks import stand_ins
from warploom.engine.batch import Inputs, Shape, Step
from warploom.engine.mapped_buffers import MappedInputBuffers
from warploom.ops.attention.fused_decode import fused_decode
from warploom.ops.delta_rule import delta_mixer
from warploom.ops.delta_rule.call import Deferred
from warploom.ops.drafts import accept_drafts, gather_drafts
from warploom.ops.gather_columns import gather_columns
from warploom.ops.gemm import accumulating_gemm, fused_gemm, fused_gemv
from warploom.ops.head_linear import head_linear
from warploom.ops.moe.norm_router import norm_router
from warploom.ops.rowwise import post_norm, scale_by_expert
from warploom.ops.sample import sample_step
from warploom.ops.sparse_attention.triton import linears
from warploom.ops.store_latent import store_latent
from warploom.runtime import backends, device, gpu_kernel, modes

BY_NAME = cases.BY_NAME | attention_cases.BY_NAME | fp8_cases.BY_NAME | gemm_cases.BY_NAME

# Between them, every branch of every kernel, and the largest tiles.
NAMES = [
    "embed-wide", "linear-aligned", "linear-vector_ragged", "rms_norm-residual", "rms_norm-wide", "silu_mul-ragged",
    "rope_store_kv-norm_first", "rope_store_kv-interleaved", "attention-dim_256", "attention-ragged_cross",
    "paged_attention-decode_split", "merge_attention-dense_odd_dim", "rope_store_kv-gemma_4",
    "paged_attention-dim_512_chunk"
]
FP8_NAMES = [
    "quantize_fp8-tensor_wide", "quantize_fp8-token_wide", "quantize_fp8-token_no_columns", "rms_norm-fp8_wide",
    "silu_mul-fp8", "rope_store_kv-fp8_written", "rope_store_kv-fp8_odd_sizes",
    "paged_attention-fp8_cache_everything_split", "paged_attention-fp8_token_mixed", "linear-fp8_weights"
]


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def pretend(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    backends.declines = lambda *_: None
    device.INTERPRETER = device.Gpu(capability, 132)
    device.gpu.cache_clear()


def compile_hopper(target, kernels):
    """The forms that take the most shared memory, and a mask. Returns what compiled late."""
    forms = [{}, {"k": "token", "v": "token", "softcap": 2.0, "sinks": torch.float32}]
    counts = []
    for q_lens, kv_lens in (([1], [5]), ([3, 3], [64, 16]), ([9], [9]), ([200, 1, 0], [300, 1, 7])):
        for form in forms:
            kwargs = attention_cases.paged_with(target, q_lens, kv_lens, **form)
            target(warploom.paged_attention, **kwargs)
        masked = block_mask_cases.paged_masked(target, q_lens, kv_lens, page_size=64)
        target(warploom.paged_attention, **masked)
        counts.append(len(kernels))
    return counts[-1] - counts[0]


def compile_hopper_products(target, kernels):
    """Products: gathered in FP8, shallow, in 16 bits and over int4. Returns what compiled late."""
    counts, packed = [], warploom.quantize_weight(target.randn(8192, 512), "int4")
    for tokens in (1, 16, 100, 3000):
        moe = gemm_cases.fused_moe(
            target, tokens, 4, 2, 1024, 256, True, **gemm_cases.BLOCKWISE, activation="swiglu_oai", bias=True
        )
        target(warploom.fused_moe, **moe)
        target(warploom.linear, **gemm_cases.linear(target, tokens, 8192, 512, bias=True))
        target(warploom.linear, target.randn(tokens, 512), packed, target.randn(8192))
        counts.append(len(kernels))
    return counts[-1] - counts[0]


def compile_latent_attention(target):
    """Over FP8, which takes the most shared memory."""
    cache, scale = target.randn(1, 64, 1, 576).to(torch.float8_e4m3fn), torch.ones(1, 64, 1)
    request = cache, cache[..., :512], target.tensor([[0]]), target.tensor([1])
    target(warploom.paged_attention, target.randn(1, 16, 576), *request, k_scale=scale, v_scale=scale)


def compile_block_masks(target, kernels):
    """A mask beside the soft cap and sinks, and its picker. Returns what compiled late."""
    options, counts = attention_cases.CAP_SINKS | {"heads": (2, 2), "page_size": 64}, []
    for q_lens, kv_lens in (([3, 3], [300, 16]), ([1], [1]), ([2048, 0], [2048, 128])):
        kwargs = block_mask_cases.paged_masked(target, q_lens, kv_lens, **options)
        target(warploom.paged_attention, **kwargs)
        target(warploom.pick_blocks, **block_mask_cases.picking(kwargs), budget=1 / len(q_lens))
        counts.append(len(kernels))
    return counts[-1] - counts[0]


def compile_sparse(target, kernels, capability):
    """Training with every option, on graphs of all kinds. Returns what compiled late."""
    # Below sm_90, the form that takes the most shared memory.
    t, dim = (target, 64) if capability >= 90 else (target._replace(dtype=torch.float32), 256)
    counts = []
    for edges, heads in sparse_cases.graphs_of_all_kinds():
        kwargs = sparse_cases.inputs(t, edges, heads, dim, bias=t.dtype, dropout=0.1)
        sparse_cases.step(t, edges.mask(t), kwargs)
        counts.append(len(kernels))
    if capability >= 90:
        half, edges = target._replace(dtype=torch.float16), sparse_cases.scattered(5, 5, 9)
        kwargs = sparse_cases.inputs(half, edges, 1, 32)
        sparse_cases.step(half, edges.mask(half), kwargs)
        half(warploom.sparse_attention, mask=edges.mask(half), **kwargs)
    return counts[-1] - counts[0]


def compile_graph_layers(target, kernels, capability):
    """Between the two GPUs, each score. Below sm_90, the form that takes the most shared memory."""
    t, counts = target._replace(dtype=torch.float32), []
    forms = [("gat", 16, {"loops": True}), ("gatv2", 16, {"wants_weights": True, "dropout": 0.1})]
    for edges, heads in sparse_cases.graphs_of_all_kinds()[::2]:
        for name, dim, options in forms if capability >= 90 else [("dot", 256, {})]:
            kwargs = graph_cases.inputs(t, graph_cases.SCORES[name], edges, heads, dim, edge_dim=3, **options)
            graph_cases.step(t, edges.index, kwargs)
        x, weights = t.randn(edges.shape[0], 64), (t.randn(32, 64),) * 2
        outs = linears.project(x, weights, (weights[0][0, :32],) * 2, 2)
        linears.differentiate(x, weights, outs, None, outs, True)
        counts.append(len(kernels))
    return counts[-1] - counts[0]


def compile_decode_step(target):
    """What the engine runs for few requests, over int4 weights."""
    x, weight = target.randn(1, 4096), warploom.quantize_weight(target.randn(64, 4096), "int4")
    target(fused_gemv, x, weight.stored, w_scale=weight.scale, norm=x[0], gated=True)
    target(warploom.linear, x.expand(9, -1).contiguous(), weight)
    if target.backend == "hopper":
        target(fused_gemv, x, x.new_empty(4096, 4096), accumulate=True, out=x.clone())
        rows, gate_up = target.randn(9, 4096), target.randn(32, 64)
        with modes.setting(modes.fixed_lengths, True):
            options = {"w_scale": weight.scale, "stream": target.randn(9, 64), "norm": x[0, :64]}
            next_x, squares = target(accumulating_gemm, rows, weight.stored, **options)
            target(fused_gemm, next_x, gate_up, squares=squares, gated=True)
        caches, scales = target.randn(2, 1, 64, 1, 128).to(torch.float8_e4m3fn), torch.ones(1, 64, 1)
        requests = torch.ones(64, 32), *caches, target.tensor([[0], [0]]), target.tensor([1, 1])
        options = {"q_norm": x[0, :128], "softcap": 2.0, "sinks": x[0, :4]}
        target(fused_decode, target.randn(2, 6, 128), *requests, k_scale=scales, v_scale=scales, **options)
    else:
        target(norm_router, x, x[0], 0.1, target.randn(6, 4096), residual=x)
        target(post_norm, x, x[0], 0.1, residual=x, next_norm=x[0], scale=torch.ones(1))
        target(scale_by_expert, torch.ones(1, 2), target.tensor([[0, 1]]), torch.ones(2))
        target(gather_columns, x, target.tensor([[0] * 32]), topk_ids=target.tensor([[0, 1]]), norm=x[0])
        request = target.tensor([[0]]), target.tensor([1])
        caches, cos_sin = target.randn(2, 1, 64, 1, 256), torch.ones(64, 256)
        target(fused_decode, target.randn(1, 6, 256), cos_sin, *caches, *request, softcap=2.0, sinks=x[0, :4])
        caches, slots = target.randn(2, 1, 64, 1, 128), target.tensor(range(8))
        target(fused_decode, target.randn(8, 6, 128), cos_sin[:, :128], *caches, *request, slots=slots)
        shape, words = Shape(1, 1, True), torch.zeros(64, dtype=torch.int64)
        step = Step(shape, words.numpy(), None, 0, {}, False, {})
        input_buffers = MappedInputBuffers(words, torch.ones(1, 16), torch.zeros(2, 16, dtype=torch.bool))
        for half in (input_buffers.open, input_buffers.take_tokens):
            half(step, Inputs.of(words, shape, torch.float32), words[:1])


def compile_drafts(target):
    call = accepting(target, [[5, 5]], [[6]], 1)
    target(accept_drafts, call)
    target(accept_drafts, call._replace(looks_up=False))
    target(gather_drafts, gathering(target, call, 0))


def compile_other_scales(target):
    """Zero points in groups of 128, MXFP4, and int8 in groups."""
    x, weight = target.randn(9, 512), target.randn(64, 512)
    zeros = warploom.quantize_weight(weight, "int4", group_size=128, zero_points=True)
    everywhere = zeros, warploom.quantize_weight(weight, "mxfp4")
    portable = warploom.quantize_weight(weight, "int8", group_size=128)
    for packed in everywhere if target.backend == "hopper" else (*everywhere, portable):
        target(fused_gemv, x[:1], packed.stored, w_scale=packed.scale)
        if target.backend != "hopper":
            target(
                warploom.grouped_gemm, x, warploom.QuantizedWeight(*(t[None] for t in packed)), target.tensor([0, 9])
            )


def compile_all_reduce(target, kernels):
    """Every rank has the same kernel. Returns what compiled late."""
    counts = []
    for peers in stand_ins(3, 1024, target.dtype, "cpu"):
        x, residual = (target.randn(1 + peers.rank, 1024) for _ in range(2))
        target(warploom.all_reduce_rms_norm, x, target.randn(1024), residual=residual, peers=peers)
        counts.append(len(kernels))
    return counts[-1] - counts[0]


def compile_delta_rule(target, kernels, capability):
    """The engine's steps. Qwen3.5's widths compile slowly, so only sm_90 gets them. Returns what compiled late."""
    counts, sizes = [], {"dims": (128, 128)} if capability == 90 else {"dims": (16, 16), "taps": 2}
    for steps in (([70, 1], 1, 40), ([1], 3, 64), ([16, 0, 128], 16)):
        for step in steps:
            target(delta_mixer, **delta_cases.mixer(target, step, (1, 2), **sizes))
        counts.append(len(kernels))
    return counts[-1] - counts[0]


def compile_deferred_updates(target):
    kwargs, none = delta_cases.mixer(target, 1, (1, 2), (128, 128)), target.tensor([0, 0])
    with modes.setting(modes.fixed_lengths, True):
        target(delta_mixer, **kwargs, deferred=Deferred(torch.empty(4, 2, 7, 257), none, none))
        target(delta_mixer, **delta_cases.drafts(target))


def compile_latents(target, capability):
    """A decode step of latent attention."""
    target(store_latent, **storing(target, 16, 512, 64, capability >= 89))
    target(head_linear, target.randn(1, 2, 512), target.randn(2, 128, 512))
    target(warploom.paged_attention, **attention_cases.latent(target, 1, [5], 32))


def compile_hpc_rounding(target):
    with modes.setting(modes.fixed_lengths, True):
        moe = gemm_cases.fused_moe(target, 100, 4, 2, 1024, 256, True, **gemm_cases.BLOCKWISE)
        target(warploom.fused_moe, **moe | {"activation": "silu_bf16_mul"})


def compile_cascade(target):
    with modes.setting(modes.fixed_lengths, True):
        target(warploom.paged_attention, **attention_cases.paged(target, 1, [5, 5], (4, 1), 128, share_prefixes=True))


def compile_int4_cache(target):
    with modes.setting(modes.fixed_lengths, True):
        target(warploom.rope_store_kv, **test_int4_cache.storing(target, rotary_dim=16))
        target(warploom.paged_attention, **test_int4_cache.reading(target, "decode_window"))


def main(kernels, capability):
    target = Target("portable", "cpu", torch.bfloat16)
    late = lengths.count_late_compilations(target, lambda: len(kernels), fp8=capability >= 89)
    late += compile_block_masks(target, kernels)
    for name in NAMES:
        target(BY_NAME[name].operator, **BY_NAME[name].make(target))
    refusals = []
    for name in FP8_NAMES:
        try:
            target(BY_NAME[name].operator, **BY_NAME[name].make(target))
        except warploom.BackendError as error:
            refusals.append(str(error))
    target(warploom.silu_mul, target.randn(1, 64), round_steps=True)
    target(warploom.sample, target.randn(2, 300_000), top_p=0.9, noise=torch.zeros(2, 300_000))
    steered = {"scoring": "sigmoid", "selection_bias": target.randn(24), "groups": 3}
    target(warploom.route, target.randn(2, 24), 5, **steered)
    wide = target._replace(dtype=torch.float32)
    wide(warploom.linear, **cases.linear(wide, 1, 64, 64))
    wide(warploom.attention, **cases.dense(wide, 1, 1, 1, head_dim=256))
    late += compile_sparse(target, kernels, capability)
    late += compile_graph_layers(target, kernels, capability)
    compile_decode_step(target)
    compile_drafts(target)
    compile_other_scales(target)
    compile_latents(target, capability)
    compile_cascade(target)
    late += compile_all_reduce(target, kernels)
    late += compile_delta_rule(target, kernels, capability)

    if capability == 90:
        target(sample_step, **processed(target, 33))
        compile_int4_cache(target)
        hopper = target._replace(backend="hopper")
        late += compile_hopper(hopper, kernels) + compile_hopper_products(hopper, kernels)
        with modes.setting(modes.fixed_lengths, True):
            hopper(warploom.attention, **BY_NAME["attention-ragged_192_128"].make(hopper))
        compile_decode_step(hopper)
        compile_other_scales(hopper)
        compile_latent_attention(hopper)
        compile_cascade(hopper)
        compile_hpc_rounding(hopper)
        compile_deferred_updates(hopper)
        with modes.setting(modes.fixed_lengths, True):
            hopper(warploom.paged_attention, **test_int4_cache.reading(hopper, "decode_window"))
        with modes.setting(modes.fixed_lengths, True):
            hopper(warploom.gated_delta_rule, **delta_cases.rule(hopper, (40, 5), dims=(128, 128)))

    report = variants.compile_all(kernels)
    print(json.dumps({"kernels": report, "late": late, "refusals": refusals}))


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    variants.defer_compilation()
    with gpu_kernel.compile_only() as compiled:
        main(compiled, int(sys.argv[1]))
