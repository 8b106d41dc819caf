"""A case takes a report and a count of tokens. It gives an operator, its arguments, and the same in plain PyTorch."""

import itertools
from functools import partial

import torch
from torch.nn import functional

import warploom
from benchmarks import attention_inputs, graphs, rowwise, sample, timer
from benchmarks.report import check
from warploom.quant.formats import dequantize

TOKENS = {"cuda": (3, 1777), "cpu": (3, 211)}
WIDTH, INNER, EXPERTS, TOP_K, HEADS, VOCABULARY = 1792, 640, 13, 3, (14, 2), 50_257
BF16, TOLERANCE, ROUNDS = torch.bfloat16, 0.03, 5
REST = {"cuda": 0.002, "cpu": 0.02}  # Seconds. After a call, torch's threads spin on the cores that ours need.


def microseconds(calls, graphed, device, tokens, reset=lambda: None):
    """Of each call, once it agrees with the last. On a GPU, those that are `graphed` also run in a CUDA graph."""
    results, count = {}, 16 if tokens == TOKENS[device][0] else 4

    def run(name, call):
        for _ in range(count):
            results[name] = call()

    bursts = {name: partial(run, name, call) for name, call in calls.items()}
    for name, source in graphed.items() if device == "cuda" else ():
        calls[source]()
        bursts[name] = timer.burst_of([partial(run, name, calls[source])], device)
    for burst in bursts.values():
        reset()
        burst()
    expected = results[[*calls][-1]]
    for name in bursts:
        check(name, results[name], expected, TOLERANCE if expected.is_floating_point() else 0)
    return {name: 1e6 * time / count for name, time in timer.seconds(bursts, device, ROUNDS, REST[device]).items()}


def by_reference(operator):
    """Where PyTorch has no shorter way than that of the reference backend."""
    return warploom.backend("reference")(operator)


def weights(report, *shape):
    return report.randn(*shape) * shape[-1]**-0.5


def embed(report, tokens):
    inputs = {"ids": torch.randint(5003, (tokens,), device=report.device), "table": report.randn(5003, WIDTH)}
    return warploom.embed, inputs, lambda ids, table: functional.embedding(ids, table)


def rms_norm(report, tokens):
    inputs = {"x": report.randn(tokens, WIDTH), "weight": report.randn(WIDTH), "eps": 1e-6}
    return warploom.rms_norm, inputs, rowwise.torch_rms_norm


def silu_mul(report, tokens):
    return warploom.silu_mul, {"gate_up": report.randn(tokens, 2 * 4999)}, rowwise.torch_silu_mul


def rope_store_kv(report, tokens):
    return warploom.rope_store_kv, rowwise.rope_store_kv(report, tokens), rowwise.torch_rope_store_kv


def quantize_fp8(report, tokens):
    inputs = {"x": report.randn(tokens, WIDTH), "granularity": "block"}
    return rowwise.warploom_quantize_fp8, inputs, rowwise.torch_quantize_fp8


def linear(report, tokens, form=None):
    """PyTorch multiplies by the same values in 16 bits."""
    weight = weights(report, 4999, WIDTH)
    stored = warploom.quantize_weight(weight, form) if form else weight
    rounded = dequantize(stored.stored, stored.scale).to(BF16) if form else weight
    inputs = {"x": report.randn(tokens, WIDTH), "weight": stored}
    return warploom.linear, inputs, lambda x, weight: functional.linear(x, rounded)


def grouped_gemm(report, tokens):
    sizes = torch.randint(EXPERTS, (TOP_K * tokens,)).bincount(minlength=EXPERTS).tolist()
    inputs = {"x": report.randn(sum(sizes), WIDTH), "weight": weights(report, EXPERTS, INNER, WIDTH)}

    def peer(x, weight, offsets):
        return torch.cat([*map(functional.linear, x.split(sizes), weight)])

    return warploom.grouped_gemm, inputs | {"offsets": attention_inputs.offsets(sizes, report.device)}, peer


def route(report, tokens):
    inputs = {"logits": report.randn(tokens, 72).float(), "top_k": TOP_K}
    return lambda **given: warploom.route(**given)[1], inputs, lambda logits, top_k: logits.topk(top_k)[0].softmax(1)


def fused_moe(report, tokens):
    inputs = {"x": report.randn(tokens, WIDTH), "gate_up": weights(report, EXPERTS, 2 * INNER, WIDTH)}
    ids, shares = warploom.route(report.randn(tokens, EXPERTS), TOP_K)
    inputs |= {"down": weights(report, EXPERTS, WIDTH, INNER), "topk_ids": ids, "topk_weights": shares}

    def peer(x, gate_up, down, topk_ids, topk_weights):
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids.unique().tolist():
            rows, slots = torch.where(topk_ids == expert)
            result = rowwise.torch_silu_mul(x[rows] @ gate_up[expert].T) @ down[expert].T
            out.index_add_(0, rows, result * topk_weights[rows, slots, None])
        return out

    return warploom.fused_moe, inputs, peer


def sdpa(q, k, v, causal=False):
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=True).transpose(1, 2)


def attention(report, tokens):
    q, k, v = report.randn(3, tokens, sum(HEADS) + HEADS[1], 128).split([*HEADS, HEADS[1]], 2)
    return warploom.attention, {"q": q, "k": k, "v": v, "causal": True}, sdpa


def paged_attention(report, tokens, dtype=BF16):
    """Decode. PyTorch has the keys and values unpaged, in 16 bits."""
    requests, length = 2 + tokens // 37, 1001 + tokens
    batch = attention_inputs.make(report.device, [1] * requests, [length] * requests, HEADS, BF16, dtype)
    k, v = (
        torch.stack([attention_inputs.unpaged(batch, name, at, length).to(BF16) for at in range(requests)])
        for name in ("k_cache", "v_cache")
    )
    return warploom.paged_attention, batch, lambda q, **_: sdpa(q[:, None], k, v)


def merge_attention(report, tokens):
    inputs = {f"out_{half}": report.randn(tokens, HEADS[0], 128) for half in "ab"}
    inputs |= {f"lse_{half}": report.randn(tokens, HEADS[0]).float() for half in "ab"}

    def peer(out_a, lse_a, out_b, lse_b):
        return out_b.lerp(out_a, (lse_a - lse_b).sigmoid().to(BF16)[..., None])

    return lambda **given: warploom.merge_attention(**given)[0], inputs, peer


def pick_blocks(report, tokens):
    """Only the count of kept tiles is checked, since scores may all but tie."""
    def pick(q, k):
        return warploom.pick_blocks(q, k, 0.3).sum(-1)

    q, k = (report.randn(1, 701 + 7 * tokens, heads, 128) for heads in HEADS)
    return pick, {"q": q, "k": k}, by_reference(pick)


def gated_delta_rule(report, tokens):
    q, k = functional.normalize(report.randn(2, 1, tokens, 3, 128), dim=-1)
    g, beta = torch.rand(2, 1, tokens, 6, device=report.device)
    inputs = {"q": q, "k": k, "v": report.randn(1, tokens, 6, 128), "g": -0.1 * g, "beta": 0.1 * beta}
    inputs["state"] = torch.zeros(1, 6, 128, 128, device=report.device)
    return warploom.gated_delta_rule, inputs, by_reference(warploom.gated_delta_rule)


def sparse_attention(report, tokens):
    graph = graphs.power_law("", 101 + 11 * tokens, 307 + 53 * tokens, report.device)
    inputs = dict(zip("qkv", report.randn(3, graph.nodes, 3, 48), strict=True))
    inputs["mask"] = warploom.SparseMask.from_edge_index(graph.edge_index, graph.nodes)
    return warploom.sparse_attention, inputs, by_reference(warploom.sparse_attention)


def draw(report, tokens, top_k=0, top_p=1.0):
    inputs = {name: x[:, :VOCABULARY].contiguous() for name, x in sample.make(report.device, 1 + tokens // 37).items()}
    return warploom.sample, inputs | {"temperature": 0.8, "top_k": top_k, "top_p": top_p}, sample.by_sorting


CASES = {
    case.__name__: case
    for case in (
        embed, rms_norm, silu_mul, rope_store_kv, quantize_fp8, linear, grouped_gemm, route, fused_moe, attention,
        paged_attention, merge_attention, pick_blocks, gated_delta_rule, sparse_attention
    )
}
CASES |= {f"linear, {form}": partial(linear, form=form) for form in ("int8", "int4", "mxfp4", "fp8")}
CASES["paged_attention, fp8"] = partial(paged_attention, dtype=attention_inputs.FP8)
CASES["paged_attention, int4"] = partial(paged_attention, dtype=attention_inputs.kv.INT4)
CASES |= {"sample": draw, "sample, top-k and top-p": partial(draw, top_k=37, top_p=0.83)}


def measure(report, case, tokens):
    operator, inputs, peer = case(report, tokens)
    torch.compiler.reset()
    functions = {"eager": operator, "compiled": torch.compile(operator, fullgraph=True), "torch": peer}
    calls = {name: partial(function, **inputs) for name, function in functions.items()}
    reset = inputs.get("state", torch.empty(0)).zero_
    times = microseconds(calls, {"graph": "eager"}, report.device, tokens, reset=reset)
    return times | {"speedup": times["torch"] / times["eager"]}


def rows(report, _options, cases=CASES, measure=measure):
    sizes = zip(("small", "large"), TOKENS[report.device], strict=True)
    for (name, case), (size, tokens) in itertools.product(cases.items(), sizes):
        yield f"{name}, {size}", partial(measure, report, case, tokens)
