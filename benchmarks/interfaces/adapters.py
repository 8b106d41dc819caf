"""A case of `hpc` takes a report and a count of tokens. It gives the adapter's call, and the direct one."""

import itertools
from functools import partial

import torch
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3MoeConfig

import warploom
from benchmarks import attention_inputs, timer
from benchmarks.attention_inputs import FP8
from benchmarks.interfaces import operators
from benchmarks.interfaces.operators import BF16, EXPERTS, HEADS, INNER, TOP_K, WIDTH
from benchmarks.report import check
from warploom.integrations import hpc
from warploom.integrations.transformers import register

# Requests and the longest prompt. Each further one is padded by one more token.
PROMPTS = {"cuda": ((1, 53), (13, 1201)), "cpu": ((1, 53), (5, 211))}
STEPS = 19


def scales(report, *shape):
    return 0.5 + torch.rand(shape, device=report.device)


def attention_decode_bf16(report, tokens):
    q, k, v, table, lengths = batch = [*operators.paged_attention(report, tokens)[1].values()]
    return partial(hpc.attention_decode_bf16, q, k, v, table, lengths - 1), partial(warploom.paged_attention, *batch)


def attention_with_kvcache_prefill_fp8(report, tokens):
    batch = attention_inputs.make(report.device, [tokens, 9], [tokens + 301, 9], HEADS, FP8, FP8)
    names = "q", "k_cache", "v_cache", "q_scale", "k_scale", "v_scale", "cu_seqlens_q", "page_table", "kv_lens"
    padded = batch | {"q_scale": torch.ones(2, HEADS[0], tokens + -tokens % 128, device=report.device)}
    adapter = partial(hpc.attention_with_kvcache_prefill_fp8, *map(padded.get, names), batch["max_seqlen_q"])
    return adapter, partial(warploom.paged_attention, **batch)


def rope_norm_store_kv(report, tokens):
    inputs = operators.rope_store_kv(report, tokens)[1]
    qkv, offsets = torch.cat([*map(inputs.get, "qkv")], 1).flatten(1), attention_inputs.offsets([tokens], report.device)
    table = torch.arange(len(inputs["k_cache"]), device=report.device)[None]
    arguments = inputs["k_cache"], inputs["v_cache"], qkv, inputs["cos_sin"], offsets[1:], offsets, table, True
    return partial(hpc.rope_norm_store_kv, *arguments), partial(warploom.rope_store_kv, **inputs)


def act_mul_and_quant(report, tokens):
    x, scale = report.randn(tokens, 2 * WIDTH), scales(report, 1)
    direct = partial(warploom.silu_mul, x, out_scale=1 / scale, round_steps=True)
    return partial(hpc.act_mul_and_quant, x, scale), direct


def fused_rmsnorm_with_scale(report, tokens):
    inputs, scale = operators.rms_norm(report, tokens)[1].values(), scales(report, 1)
    return partial(hpc.fused_rmsnorm_with_scale, *inputs, scale), partial(warploom.rms_norm, *inputs, out_scale=scale)


def group_gemm_blockwise_fp8(report, tokens):
    x, weight, offsets = operators.grouped_gemm(report, tokens)[1].values()
    (x, x_scale), weight = warploom.quantize_fp8(x, "block"), weight.to(FP8)
    groups, w_scale = (offsets.diff(), offsets), scales(report, EXPERTS, INNER // 128, WIDTH // 128)
    padded = hpc.reformat_x_scale(x_scale, *groups, mean := len(x) // EXPERTS + 1)
    adapter = partial(hpc.group_gemm_blockwise_fp8, x, weight, *groups, padded, w_scale, mean)
    return adapter, partial(warploom.grouped_gemm, x, weight, offsets, x_scale=x_scale, w_scale=w_scale)


def fuse_moe(report, tokens):
    *operands, ids, shares = operators.fused_moe(report, tokens)[1].values()
    operands, scale, one = [x.to(FP8) for x in operands], scales(report, EXPERTS), torch.ones(1, device=report.device)
    settings = {"gate_up_scale": scale, "down_scale": scale, "act_scale": one, "activation": "silu_bf16_mul"}
    adapter = partial(hpc.fuse_moe, *operands, scale, scale, one, ids, shares, 0, EXPERTS)
    return adapter, partial(warploom.fused_moe, *operands, ids, shares, **settings)


def reduce(report, tokens):
    """No operator does just this, so the direct call is PyTorch's."""
    x, shares = report.randn(tokens * TOP_K, WIDTH), scales(report, tokens, TOP_K)
    rows = torch.randperm(len(x), device=report.device).view(tokens, TOP_K)
    direct = partial(torch.nn.functional.embedding_bag, rows, x, mode="sum", per_sample_weights=shares.to(BF16))
    return partial(hpc.reduce, x, rows, shares), direct


def gemm_bf16xfp32(report, tokens):
    x, (high, low) = report.randn(tokens, WIDTH), report.randn(2, 200, WIDTH)
    return partial(hpc.gemm_bf16xfp32, x, high, low, 2**-8, True), partial(warploom.linear, x, high + low.float() / 256)


def fused_sampler(report, tokens):
    inputs = operators.draw(report, tokens, top_k=23, top_p=0.83)[1]
    settings = {"temperature": 0.8, "topk": 23, "topp": 0.83, "softmax_policy": hpc.SoftmaxPolicy.AFTER_TOPK}
    adapter = partial(hpc.fused_sampler, inputs["logits"], gumbel_noise=inputs["noise"], **settings)
    return adapter, partial(warploom.sample, **inputs)


def measure_hpc(report, case, tokens):
    calls = dict(zip(("adapter", "direct"), case(report, tokens), strict=True))
    times = operators.microseconds(calls, {f"{name} graph": name for name in calls}, report.device, tokens)
    return times | {"share": times["direct"] / times["adapter"]}


def hpc_rows(report, options):
    cases = (
        attention_decode_bf16, attention_with_kvcache_prefill_fp8, rope_norm_store_kv, act_mul_and_quant,
        fused_rmsnorm_with_scale, group_gemm_blockwise_fp8, fuse_moe, reduce, gemm_bf16xfp32, fused_sampler
    )
    return operators.rows(report, options, {case.__name__: case for case in cases}, measure_hpc)


def measure_transformers(device, config, ours, settings, requests, length):
    ids = torch.randint(5003, (requests, length), device=device)
    mask = torch.ones_like(ids).triu()
    settings = settings | {"min_new_tokens": STEPS, "max_new_tokens": STEPS, "pad_token_id": 0, "disable_compile": True}
    calls = {}
    for name, implementations in {"warploom": ours, "transformers": {}}.items():
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config(), dtype=BF16, **implementations).eval()
        calls[name] = partial(model.generate, ids, attention_mask=mask, **settings)
    first = [call(output_logits=True, return_dict_in_generate=True).logits[0] for call in calls.values()]
    check("the first logits", *first, 0.15)  # A rounding error can change a token's route.
    times = {name: 1e6 * time for name, time in timer.seconds(calls, device, rounds=3).items()}
    return times | {"speedup": times["transformers"] / times["warploom"]}


def transformers_rows(report, _options):
    register()
    shape = {"vocab_size": 5003, "hidden_size": 640, "intermediate_size": 1664, "num_hidden_layers": 5, "head_dim": 128}
    shape |= {"num_attention_heads": HEADS[0], "num_key_value_heads": HEADS[1]}
    dense, attention = partial(Qwen3Config, **shape), {"attn_implementation": "warploom"}
    moe = partial(Qwen3MoeConfig, **shape, num_experts=EXPERTS, num_experts_per_tok=TOP_K, moe_intermediate_size=384)
    cases = {
        "attention": (dense, attention, {}),
        "attention, static cache": (dense, attention, {"cache_implementation": "static"}),
        "experts": (moe, {"experts_implementation": "warploom"}, {}),
    }
    for (name, case), size in itertools.product(cases.items(), PROMPTS[report.device]):
        yield f"{name}, {size[0]} x {size[1]}", partial(measure_transformers, report.device, *case, *size)
