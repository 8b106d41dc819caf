"""Decode over pages of 64 at head dim 128, against a plain read of the same cache. Needs a GPU.

The peers, HPC-Ops and FlashInfer, are not run. Their column is the better of their times on an
H100, scaled by this run's read time over that card's.
"""

import functools
import itertools
import math
import time

import numpy as np
import torch

import warploom
from benchmarks import attention_inputs, ceiling, timer
from benchmarks.attention_inputs import FP8
from benchmarks.report import Report, check
from warploom.quant.kv import INT4

BF16 = torch.bfloat16
FORMS = list(itertools.product([BF16, FP8], [(32, 8), (8, 1)]))
# Lengths, and the better peer's microseconds for each form: HPC-Ops 6e2eced or FlashInfer 0.6.18,
# on an H100 80GB HBM3 in December 2026, by the method of `timer`, without their planning.
PEERS = {
    "1 x 4096": ([4096], [11.8, 6.7, 10.0, 7.8]),
    "1 x 65536": ([65536], [94.4, 17.9, 54.1, 14.0]),
    "16 x 4096": ([4096] * 16, [90.8, 17.0, 53.6, 13.1]),
    "64 x 4096": ([4096] * 64, [348, 50.2, 189, 32.1]),
    "256 x 1024": ([1024] * 256, [353, 50.1, 180, 26.8]),
    "65536 + 31 x 1024": ([65536] + [1024] * 31, [148, 25.4, 80.1, 17.7]),
}
H100_READ = ([1, 16, 32, 128, 256, 1024], [2.2, 7.1, 12.4, 44, 87, 340])  # MiB, microseconds.
RAGGED = [37 + request * 7919 % 6007 for request in range(53)]


def read(k_cache, v_cache, **_):
    ceiling.read(k_cache, v_cache)


def head_major(batch):
    return batch | {name: x.transpose(1, 2).contiguous().transpose(1, 2) for name, x in batch.items() if x.ndim == 4}


def measure(q_lens, kv_lens, heads=(32, 8), dtype=BF16, q_dtype=None, is_head_major=False):
    arguments = ("cuda", q_lens, kv_lens, heads, q_dtype or dtype, dtype)
    inputs = timer.cold_inputs(functools.partial(attention_inputs.make, *arguments), most=100)
    inputs = [*map(head_major, inputs)] if is_head_major else inputs
    out = warploom.paged_attention(**inputs[0])
    attention_inputs.check_rows("paged_attention", out, inputs[0], q_lens, kv_lens)
    if is_head_major:
        return timer.microseconds({"head-major": warploom.paged_attention}, inputs, "cuda")
    return timer.microseconds({"warploom": warploom.paged_attention, "read": read}, inputs, "cuda")


def against_peers(report):
    speedups = []
    for form, (dtype, heads) in enumerate(FORMS):
        for name, (lengths, peers) in PEERS.items():
            times = measure([1] * len(lengths), lengths, heads, dtype)
            mebibytes = sum(lengths) * heads[1] * 256 * dtype.itemsize / 2**20
            times["peer, scaled"] = peers[form] * times["read"] / np.interp(mebibytes, *H100_READ)
            speedups.append(times["peer, scaled"] / times["warploom"])
            report.add(f"{'fp8' if dtype == FP8 else 'bf16'} {heads[0]}/{heads[1]}, {name}", times)
    mean = math.prod(speedups)**(1 / len(speedups))
    report.add("peer's time over ours", {"geometric mean": mean, "lowest": min(speedups)})


def other_batches(report):
    ones = [1] * len(RAGGED)
    report.add("bf16 32/8, short: 64 x 512", measure([1] * 64, [512] * 64))
    for drafts in (1, 4, 8):
        report.add(f"bf16 32/8, ragged, {drafts} queries", measure([drafts] * len(ones), RAGGED))
    report.add("fp8 32/8, ragged", measure(ones, RAGGED, dtype=FP8))
    report.add("bf16 q over fp8 32/8, ragged", measure(ones, RAGGED, dtype=FP8, q_dtype=BF16))
    report.add("bf16 32/8, a chunk of 1000 over 3000", measure([1000], [3000]))
    report.add("bf16 32/8, ragged and that chunk", measure([*ones, 1000], [*RAGGED, 3000]))


def int4_cache(report):
    """The read leaves out the scales and offsets, which are 4 more bytes for each 64."""
    for name, (lengths, _) in PEERS.items():
        timed = functools.partial(measure, [1] * len(lengths), lengths, dtype=INT4, q_dtype=BF16)
        report.add(f"int4 32/8, {name}", timed() | timed(is_head_major=True))
    for drafts in (1, 4):
        times = measure([drafts] * len(RAGGED), RAGGED, dtype=INT4, q_dtype=BF16)
        report.add(f"int4 32/8, ragged, {drafts} queries", times)


def store_inputs(tokens, dtype):
    """`rope_store_kv`'s arguments for one request. RoPE turns by no angle, so that the cache should hold k."""
    batch = attention_inputs.make("cuda", [tokens], [tokens], (32, 8), BF16, dtype)
    k, v = torch.randn(2, tokens, 8, 128, device="cuda", dtype=BF16)
    positions = torch.arange(tokens, device="cuda")
    cos_sin = torch.tensor([1.0, 0.0], device="cuda").repeat_interleave(64).repeat(tokens, 1)
    own = {name: x for name, x in batch.items() if name == "q" or name.endswith(("cache", "scale"))}
    return own | {"k": k, "v": v, "cos_sin": cos_sin, "positions": positions, "slots": positions}


def store_costs(report):
    for tokens, (name, dtype) in itertools.product((64, 4096), {"bf16": BF16, "int4": INT4}.items()):
        inputs = timer.cold_inputs(functools.partial(store_inputs, tokens, dtype))
        warploom.rope_store_kv(**inputs[0])
        written = inputs[0] | {"page_table": torch.arange(tokens // 64, device="cuda")[None]}
        for letter in "kv":  # Four bits lose about a tenth.
            check(name, attention_inputs.unpaged(written, f"{letter}_cache", 0, tokens), written[letter], 0.2)
        report.add(f"store of {tokens} tokens", timer.microseconds({name: warploom.rope_store_kv}, inputs, "cuda"))


def host_costs(report):
    """The device must keep up, or the queue fills and the host waits: so the work is small."""
    for name, q_lens in {"decode": [1] * 256, "prefill": [256], "mixed": [1, 256]}.items():
        batch = attention_inputs.make("cuda", q_lens, [256] * len(q_lens), (32, 8), BF16, BF16)
        times = []
        for _ in range(timer.ROUNDS):
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            for _ in range(50):
                warploom.paged_attention(**batch)
            times.append((time.perf_counter() - start) / 50)
        beyond = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        scratch = (beyond - batch["q"].nbytes) / 2**20
        report.add(f"eager {name}", {"host": 1e6 * np.median(times), "scratch MiB": scratch})


def main():
    report = Report("decode", __doc__)
    against_peers(report)
    other_batches(report)
    int4_cache(report)
    store_costs(report)
    host_costs(report)


if __name__ == "__main__":
    main()
