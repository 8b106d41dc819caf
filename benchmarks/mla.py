"""Latent attention (MLA) in decode: `paged_attention` over keys of 576 whose first 512 are the values. Needs a GPU.

Pages have 64 tokens. Over a bf16 cache it races FlashMLA and FlashAttention-3 as vLLM ships them, where that is
installed. They plan outside the timed call. The FP8 cache has a scale for each token.
"""

import functools

import torch

import warploom
from benchmarks import race, vllm_kernels
from benchmarks.fp8_inputs import FP8
from benchmarks.race import Contender

PAGE_SIZE, KEY_DIM, VALUE_DIM = 64, 576, 512
# Heads, queries of a request, requests, and their length.
MAIN = [(heads, 1, *size) for heads in (16, 32, 128) for size in ((1, 4096), (1, 65536), (16, 4096), (128, 4096))]
OTHERS = [
    (16, 4, 7, 9000), (20, 1, 50, 1500), (64, 1, 200, 700), (64, 3, 24, 5000), (128, 2, 64, 2500), (128, 8, 3, 20000)
]


def ours(q, table, lengths):
    return lambda cache, scale=None: warploom.paged_attention(
        q.flatten(0, 1), cache, cache[..., :VALUE_DIM], table, lengths, k_scale=scale, v_scale=scale
    )


def exact(q, table, length, cache, scale=None):
    results, position = [], torch.arange(length, device=q.device)
    for queries, pages in zip(q.float(), table.long(), strict=True):
        keys = (cache[pages].float() * (1 if scale is None else scale[pages][..., None])).view(-1, KEY_DIM)[:length]
        is_later = position > position[-len(queries):, None, None]
        scores = (queries @ keys.T * KEY_DIM**-0.5).masked_fill(is_later, -torch.inf)
        results.append(scores.softmax(2) @ keys[:, :VALUE_DIM])
    return torch.cat(results)


def decode(cases, contest):
    report = contest.report
    for heads, queries, batch, length in cases:
        case, pages = f"{heads} heads, {queries} of {batch} x {length}", batch * -(-length // PAGE_SIZE)
        size, flops = batch * length * KEY_DIM, 2 * batch * length * queries * heads * (KEY_DIM + VALUE_DIM)
        q, lengths = report.randn(batch, queries, heads, KEY_DIM), torch.full((batch,), length, device="cuda").int()
        table = torch.randperm(pages, device="cuda").int().view(batch, -1)
        wide = [(report.randn(pages, PAGE_SIZE, 1, KEY_DIM),) for _ in range(contest.copies(size))]
        narrow = [(cache.to(FP8), 0.5 + torch.rand(cache.shape[:3], device="cuda")) for (cache,) in wide]
        kernels = {"warploom": ours, "fp8": ours, "FlashMLA": vllm_kernels.flash_mla, "FA3": vllm_kernels.fa3_latents}
        calls = contest.prepare(case, {name: functools.partial(f, q, table, lengths) for name, f in kernels.items()})
        contenders = {}
        for name, call in calls.items():
            copies, itemsize = (narrow, 1) if name == "fp8" else (wide, 2)
            expected = functools.partial(exact, q, table, length, *copies[0])
            contenders[name] = Contender([call], copies, expected, race.limit(size * itemsize, flops))
        contest.run(case, "all", contenders, (), 0.02)
    contest.summarize()


def main():
    parts = {"main": functools.partial(decode, MAIN), "others": functools.partial(decode, OTHERS)}
    race.main("mla", __doc__, parts, ["warploom", "fp8", "FlashMLA", "FA3"])


if __name__ == "__main__":
    main()
