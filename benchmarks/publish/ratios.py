"""What the summaries and plots show: our speed over the peers', and over the hardware's limit."""

import dataclasses
import math
import re
from typing import NamedTuple

from benchmarks.publish import agents, engines
from benchmarks.publish.results import Results

RATED = {"bf16": 989, "fp8": 1979}  # Dense TFLOP/s of the tensor cores of an H100 or H200 SXM.
H100_READ = 3.17e6  # Bytes a microsecond, by a plain read on the card that timed the peers.
LONG_READS = {  # Cases of `grouped_gemm` and `fused_moe`, and their bytes.
    "fp8, 32 x 4, K 7168": 32 * 4096 * 7168,
    "32 of 256 experts, 4096 tokens, uniform": 32 * 3 * 7168 * 2048,
}
FEW_ROWS, FEW_TOKENS = " x (4|8|32),", ", (1|16|128) tokens"
LOSS = 0.97  # Below this ratio a case counts as lost.
INT4_PEERS = ("Marlin", "Machete", "Humming")
WEIGHT_FORMATS = {
    "int4-128": "int4, groups of 128", "int4-128-zero": "With zero points", "int4-32": "Groups of 32", "mxfp4": "MXFP4",
    "int8": "int8", "fp8": "FP8"
}
EXPERT_FORMATS = {"bf16": "bf16", "fp8": "FP8", "int4-128": "int4, groups of 128", "mxfp4": "MXFP4"}
GRAPH_LAYERS = ("GATConv", "GATv2Conv", "TransformerConv")
DECODERS = {
    "engine_xingling": "0.69B",
    "engine_8b": "8B",
    "engine_8b-int8": "8B in int8",
    "engine_8b-fp8": "8B in FP8",
    "engine_8b-int4": "8B in int4",
}


class Series(NamedTuple):
    work: str
    against: str
    card: str
    ratios: dict
    same_run: bool = True


def _series(work, against, results, ours, *peers, same_run=True):
    return Series(work, against, results.card, results.speedups(ours, *peers), same_run)


def memory_ratio(results):
    """An H100's read speed over that of the card that ran these, by a long read. Or None."""
    reads = ((results.one(case, "read"), size) for case, size in LONG_READS.items())
    return next((H100_READ * time / size for time, size in reads if time), None)


def _scaled(work, against, results, pattern, peer):
    """The blockwise cases that match, which memory bounds, against a peer timed on an H100."""
    scale, ratios = memory_ratio(results), results.where(pattern).speedups("blockwise", peer)
    ratios = {case: ratio * scale for case, ratio in ratios.items() if scale}
    return Series(work, f"{against}, scaled", results.card, ratios, same_run=False)


def _together(parts):
    """The rows of several files, each with its own text before its cases."""
    rows = {before + case: row for before, results in parts for case, row in results.rows.items()}
    hardware = ", ".join(results.hardware for _, results in parts if results)
    return dataclasses.replace(max((results for _, results in parts), key=len), rows=rows, hardware=hardware)


def experts_by_format(load):
    return _together([(f"{label}, ", load(f"moe_quantized_{name}")) for name, label in EXPERT_FORMATS.items()])


def engine_race(load):
    return _together([("", load(name)) for name in ("engines", "engines_families")])


def latent(load):
    return _together([("", load(f"mla_{part}")) for part in ("main", "others")]).where(having="warploom")


def int4_peers(results):
    """Those that ran."""
    names = [name for name in INT4_PEERS if results.column(name)]
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def graph_layers(load, device):
    return _together([(f"{layer}, ", load(layer, device).where("edges")) for layer in GRAPH_LAYERS])


def llama_cpp(load):
    return _together([("SmolLM2-135M, ", load("llama_cpp", "cpu")), ("", load("llama_cpp_models", "cpu"))])


def against_vllm(load):
    """Whole engines and servers."""
    traffic, online, plugin = load("agents"), load("online"), load("plugin_engines")
    found = [
        *(
            Series(
                f"Agents, {race.model}", f"vLLM's {'best' if race.over_best else 'defaults'}", traffic.card,
                race.over_best or race.over_defaults
            ) for race in agents.races(traffic)
        ),
        Series("Server", "vLLM", online.card, engines.held_ratio(engines.servers(online))),
        *(
            Series(f"Engine, {model}", "vLLM", race.card, engines.leads(cases))
            for race in (load("engines"), load("engines_families")) for model, cases in engines.checked(race).items()
        ),
        _series("Engine, schemas and penalties", "vLLM",
                load("structured").where("^(?!plain)"), "warploom", "vllm"),
        Series(
            "vLLM with the plugin", "stock vLLM", plugin.card, {
                f"{model}, {case}": lead
                for model, leads in engines.plugin(plugin, Results()).items()
                for case, lead in leads.items()
            }
        ),
    ]
    return [series for series in found if series.ratios]


def against_peers(load):
    int4 = {
        "Linear, int4": load("linear_quantized_llama"), "Linear, int4, other sizes": load("linear_quantized_others")
    }
    fp8 = _together([("", load(f"linear_quantized_fp8-{part}")) for part in ("llama", "others")])
    prefill, decode, grouped = load("prefill"), load("decode"), load("grouped_gemm")
    experts, sample, llama = load("fused_moe"), load("sample"), load("llama_cpp", "cpu")
    found = [
        *against_vllm(load),
        _series("Engine", "transformers", load("engine"), "warploom", "transformers"),
        *(
            _series("Lookup drafts", "no drafts", load("drafts", device), "lookup", "none")
            for device in ("cuda", "cpu")
        ),
        _series("Paged prefill, bf16", "FA3 varlen", prefill.where("^bf16"), "paged", "FA3 varlen"),
        _series("Paged prefill, FP8", "FA3 varlen", prefill.where("^fp8"), "paged", "FA3 varlen"),
        _series("Paged prefill", "FA3 dense", prefill, "paged", "FA3 dense"),
        _series("Paged prefill, bf16", "cuDNN", prefill, "paged", "cuDNN"),
        _series(
            "Decode attention", "HPC-Ops or FlashInfer, scaled", decode, "warploom", "peer, scaled", same_run=False
        ),
        _series("Latent attention", "FlashMLA or FA3", latent(load), "warploom", "FlashMLA", "FA3"),
        _series("Shared prefixes", "FA3, or a cascade of it", load("cascade_calls"), "warploom", "FA3", "FA3 cascade"),
        _series("Delta rule, decode", "FLA", load("delta_rule_decode"), "warploom", "FLA"),
        _series("Delta rule, decode with convolution and norm", "FLA", load("delta_rule_decode"), "mixer", "FLA"),
        _series("Delta rule, prefill", "FlashInfer", load("delta_rule_prefill"), "warploom", "FlashInfer"),
        _series("Linear", "cuBLAS", load("linear"), "warploom", "torch"),
        _series("Linear, other sizes", "cuBLAS", load("linear_others"), "warploom", "torch"),
        *(_series(work, int4_peers(each), each, "int4-128", *INT4_PEERS) for work, each in int4.items()),
        _series("Linear, FP8", "vLLM's CUTLASS", fp8, "warploom", "CUTLASS"),
        _series("Linear, FP8, fast_accum", "vLLM's CUTLASS", fp8, "fast_accum", "CUTLASS"),
        _series("Experts, bf16 and FP8", "vLLM's Triton", experts_by_format(load), "warploom", "vLLM"),
        _series("Grouped FP8", "torch", grouped, "blockwise", "torch", "torch, fast"),
        _scaled("Grouped FP8, to 32 rows", "HPC-Ops or DeepGEMM", grouped, FEW_ROWS, "best peer, H100"),
        _series(
            "Grouped FP8, from 256 rows", "HPC-Ops or DeepGEMM", grouped.where(" x (256|1024),"), "blockwise",
            "best peer, H100", same_run=False
        ),
        _series("Grouped bf16", "torch", grouped, "warploom", "torch"),
        _scaled("FP8 experts, to 128 tokens", "HPC-Ops", experts, FEW_TOKENS, "HPC-Ops blockwise, H100"),
        _series("Router", "torch", experts, "warploom", "torch"),
        *(
            _series(
                "PyG layers, a training step", "PyG", graph_layers(load, device), "warploom", "PyG", "PyG compiled"
            ) for device in ("cuda", "cpu")
        ),
        _series("Sparse training, eager", "PyG", load("sparse_training"), "eager warploom", "eager PyG"),
        _series("Sparse training, in a CUDA graph", "PyG", load("sparse_training"), "warploom", "PyG"),
        _series("Sparse forward, in a CUDA graph", "PyG", load("sparse_forward"), "warploom", "PyG"),
        _series("Sparse training, new masks", "PyG", load("sparse_new_mask"), "warploom", "PyG"),
        _series("Row-wise operators", "torch", load("rowwise"), "warploom", "torch"),
        _series("Sampling", "torch", sample, "warploom", "torch"),
        _series("Sampling with seeds", "HPC-Ops", sample, "with seeds", "HPC-Ops, H100", same_run=False),
        _series("Engine", "transformers", load("engine", "cpu"), "warploom", "transformers"),
        _series("Engine", "llama.cpp", llama, "warploom", "llama.cpp"),
        _series("Decode, larger models", "llama.cpp", load("llama_cpp_models", "cpu"), "warploom", "llama.cpp"),
        _series("Linear", "torch", load("linear", "cpu"), "warploom", "torch"),
        _series("Row-wise operators", "torch", load("rowwise", "cpu"), "warploom", "torch"),
        _series("Sampling", "torch", load("sample", "cpu"), "warploom", "torch"),
    ]
    return [series for series in found if series.ratios]


def _rated(work, dtype, results, ours, pattern, flops):
    """`flops` takes the sizes that `pattern` finds in a case."""
    ratios = {
        case: flops(*map(int,
                         re.search(pattern, case).groups())) / time / 1e6 / RATED[dtype]
        for case, time in results.where(pattern).column(ours).items()
    }
    return Series(work, f"{RATED[dtype]:,} TFLOP/s", results.card, ratios)


def against_limits(load):
    prefill, grouped, linear = load("prefill"), load("grouped_gemm"), load("linear")
    reads = [
        ("Decode attention", load("decode").where(having="peer, scaled"), "warploom", "read"),
        ("Grouped FP8, to 32 rows", grouped.where(FEW_ROWS), "blockwise", "read"),
        ("FP8 experts, to 128 tokens", load("fused_moe").where(FEW_TOKENS), "blockwise", "read"),
    ]
    found = [
        *(
            _rated(
                f"Paged prefill, {label}", dtype, prefill, "paged", rf"^{dtype}, dim (\d+), (\d+) x (\d+)",
                lambda dim, batch, length: 2 * 32 * dim * batch * length**2
            ) for dtype, label in (("bf16", "bf16"), ("fp8", "FP8"))
        ),
        _rated(
            "Linear, from 512 rows", "bf16", linear, "warploom", r"^(512|777|\d{4}) x (\d+) -> (\d+)",
            lambda *sizes: 2 * math.prod(sizes)
        ),
        _rated(
            "Grouped FP8, from 256 rows", "fp8", grouped, "blockwise", r"^fp8, (\d+) x (256|1024), K (\d+)",
            lambda *sizes: 2 * 4096 * math.prod(sizes)
        ),
        *(_series(work, "a plain read", *rest) for work, *rest in reads),
    ]
    return [series for series in found if series.ratios]
