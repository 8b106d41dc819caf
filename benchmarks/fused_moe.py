"""`fused_moe` in FP8 with an FP8 x and 8 experts a token, and `route` before it. Needs a GPU.

Uniform routing draws experts alike. Skewed routing draws the n-th in proportion to 1 / n. "read" is
a plain read of the weights that the routing uses. HPC-Ops is not run: its times are from an H100.
"""

import functools
import math

import torch

import warploom
from benchmarks import ceiling, timer
from benchmarks.fp8_inputs import blocks, real, scales, stored
from benchmarks.report import Report, check

TOP_K = 8
# Local experts, all experts, H and I. Then for each count of tokens: the local experts in use where
# that matters, and HPC-Ops 6e2eced's microseconds with per-tensor and blockwise scales, on an H100
# 80GB HBM3 in December 2026, by the method of `timer`.
LAYERS = {
    (128, 128, 4096, 256): {
        1: (8, 28.6, 27.1), 16: (82, 107, 113), 128: (None, 170, 178), 777: (None, None, None), 4096: (None, 577, 600)
    },
    (32, 256, 7168, 2048): {
        1: (1, 36.7, 39.4), 16: (12, 202, 206), 128: (None, 497, 501), 777: (None, None, None),
        4096: (None, 1464, 1486)
    },
}


def weight_scales(local, hidden, inner):
    up, down = hidden**-0.5, inner**-0.5
    return {
        "per-tensor": {
            "gate_up_scale": scales(local, size=up),
            "down_scale": scales(local, size=down),
            "act_scale": scales(1, size=0.25),
        },
        "blockwise": {
            "gate_up_scale": scales(local, blocks(2 * inner), blocks(hidden), size=up),
            "down_scale": scales(local, blocks(hidden), blocks(inner), size=down),
        },
    }


def draw_ids(tokens, local, total, is_skewed, wanted):
    odds = 1 / torch.arange(1, total + 1) if is_skewed else torch.ones(total)
    while True:
        ids = torch.multinomial(odds[torch.randperm(total)].expand(tokens, -1), TOP_K)
        used = len(ids[ids < local].unique())
        if used and wanted in (None, used):
            return ids.to("cuda", torch.int32), used


def exact(x, gate_up, down, topk_ids, topk_weights, x_scale, gate_up_scale, down_scale, **_):
    """In float32, with the activation unrounded."""
    x = real(x, x_scale)
    result = torch.zeros_like(x)
    for expert in topk_ids[topk_ids < len(down)].unique().tolist():
        tokens, slots = torch.where(topk_ids == expert)
        gate, up = (x[tokens] @ real(gate_up[expert], gate_up_scale[expert]).T).chunk(2, dim=1)
        output = (gate * gate.sigmoid() * up) @ real(down[expert], down_scale[expert]).T
        result.index_add_(0, tokens, topk_weights[tokens, slots, None] * output)
    return result


def measure(weights, forms, total, tokens, is_skewed, wanted):
    local, hidden, inner = weights["down"].shape
    expert_bytes = 3 * hidden * inner
    x_scales = {"per-tensor": scales(1), "blockwise": scales(tokens, blocks(hidden))}
    inputs, read_bytes = [], 0
    while read_bytes < 4 * timer.COLD_BYTES:  # Ample, since draws share some experts.
        ids, used = draw_ids(tokens, local, total, is_skewed, wanted)
        routing = {"topk_ids": ids, "topk_weights": scales(tokens, TOP_K)}
        share = stored(used * expert_bytes).view(2, -1)
        inputs.append({"call": {"x": stored(tokens, hidden), **routing}, "share": share})
        read_bytes += share.nbytes

    def run(call, share, fixed):
        return warploom.fused_moe(**call, **fixed)

    functions = {}
    for name, form in forms.items():
        fixed = weights | form | {"x_scale": x_scales[name], "num_experts": total}
        functions[name] = functools.partial(run, fixed=fixed)
        # Rounding the activation to FP8 moves a row by about 3%.
        check(name, functions[name](**inputs[0]), exact(**inputs[0]["call"], **fixed), 0.08)
    functions["read"] = lambda call, share: ceiling.read(*share)
    return timer.microseconds(functions, inputs, "cuda")


def layers(report):
    speedups = []
    for (local, total, hidden, inner), cases in LAYERS.items():
        weights = {
            "gate_up": stored(local, 2 * inner, hidden),
            "down": stored(local, hidden, inner),
        }
        forms = weight_scales(local, hidden, inner)
        for tokens, (wanted, *peers) in cases.items():
            case = f"{local} of {total} experts, {tokens} tokens"
            times = measure(weights, forms, total, tokens, False, wanted)
            for name, peer in zip(forms, peers, strict=True):
                if peer:
                    times[f"HPC-Ops {name}, H100"] = peer
                    speedups += [peer / times[name]] * (tokens <= 128)
            report.add(f"{case}, uniform", times)
            if tokens in (128, 4096):
                report.add(f"{case}, skewed", measure(weights, forms, total, tokens, True, None))
    mean = math.prod(speedups)**(1 / len(speedups))
    report.add("HPC-Ops' time over ours, to 128 tokens", {"geometric mean": mean})


def routers(report):
    """A float32 router over 256 experts. Near a tie ids may differ, so weights are compared."""
    def ours(x, router):
        return warploom.route(warploom.linear(x, router), TOP_K)

    def with_torch(x, router):
        logits, ids = (x.float() @ router.T).topk(TOP_K)
        return ids, logits.softmax(1)

    def make(tokens):
        return {"x": report.randn(tokens, 7168), "router": report.randn(256, 7168).float() / 85.1}

    for tokens in (1, 128, 4096):
        inputs = timer.cold_inputs(functools.partial(make, tokens))
        weights = [f(**inputs[0])[1].sort(1).values for f in (ours, with_torch)]
        check("route", *weights, 1e-4)
        times = timer.microseconds({"warploom": ours, "torch": with_torch}, inputs, "cuda")
        report.add(f"router and route, {tokens} tokens", times)


def main():
    report = Report("fused_moe", __doc__)
    layers(report)
    routers(report)


if __name__ == "__main__":
    main()
