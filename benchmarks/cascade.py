"""Decode over shared pages, with and without `share_prefixes`, in bf16 with 32/8 heads of 128. Needs a GPU.

calls: where vLLM is installed, it races FlashAttention-3, and a cascade made of that: one call for the start that all
requests share, one for the rest, and a merge. The peers are told that start, and we find it in every call.

engine: tokens a second of 64 requests on one prefix of 8,192 tokens, at Llama-3.1-8B's shape with random weights.
"""

import functools
import math
import random
from unittest import mock

import torch

import warploom
from benchmarks import race, vllm_kernels
from benchmarks.engine import random_llm
from benchmarks.race import Contender
from benchmarks.shapes import LLAMA_8B
from benchmarks.side_by_side.warploom_engine import Batch
from benchmarks.side_by_side.worker import step_seconds
from warploom.engine import limits

HEADS, KV_HEADS, DIM = 32, 8, 128
# Requests; the keys that all share; those of a group, and its size; each one's own; and the size of a page.
CASES = {
    "64 x (8192 shared + 256)": (64, 8192, 0, 1, 256, 64),
    "8 groups of 8 on 4096, under 1024": (64, 1024, 4096, 8, 64, 64),
    "64 x 4096, nothing shared": (64, 0, 0, 1, 4096, 64),
    "32 pairs on 4096": (64, 0, 4096, 2, 256, 64),
    "200 x (4096 shared + 256)": (200, 4096, 0, 1, 256, 64),
    "64 x (8192 shared + 256), pages of 16": (64, 8192, 0, 1, 256, 16),
}


def page_table(batch, common, grouped, size, own, page_size):
    """With shuffled pages and requests."""
    parts, pages = [], 0
    for keys, sharing in ((common, batch), (grouped, size), (own, 1)):
        count = keys // page_size
        parts.append(pages + torch.arange(batch)[:, None] // sharing * count + torch.arange(count))
        pages += batch // sharing * count
    return torch.randperm(pages)[torch.cat(parts, 1)][torch.randperm(batch)].to("cuda", torch.int32), pages


def exact(q, table, k, v):
    results = []
    for queries, pages in zip(q.float().unflatten(1, (KV_HEADS, -1)), table.long(), strict=True):
        scores = torch.einsum("hgd,khd->hgk", queries, k[pages].flatten(0, 1).float()) * DIM**-0.5
        results.append(torch.einsum("hgk,khd->hgd", scores.softmax(2), v[pages].flatten(0, 1).float()))
    return torch.stack(results).flatten(1, 2)


def ours(share_prefixes, q, table, lengths):
    return lambda k, v: warploom.paged_attention(q, k, v, table, lengths, share_prefixes=share_prefixes)


def calls(contest):
    randn = contest.report.randn
    for case, sizes in CASES.items():
        (table, pages), (batch, common, *_, page_size) = page_table(*sizes), sizes
        q, size = randn(batch, HEADS, DIM), 4 * pages * page_size * KV_HEADS * DIM
        lengths = table.new_full((batch,), table.shape[1] * page_size)
        kernels = {
            "warploom": functools.partial(ours, True), "no hint": functools.partial(ours, False),
            "FA3": vllm_kernels.fa3_decode
        }
        if common:
            kernels["FA3 cascade"] = functools.partial(vllm_kernels.fa3_cascade, common, page_size)
        made = contest.prepare(case, {name: functools.partial(f, q, table, lengths) for name, f in kernels.items()})
        copies = [randn(2, pages, page_size, KV_HEADS, DIM).unbind() for _ in range(contest.copies(size))]
        expected = functools.cache(functools.partial(exact, q, table, *copies[0]))
        least = race.limit(size, 4 * int(lengths.sum()) * HEADS * DIM)
        contest.run(
            case, "all", {name: Contender([call], copies, expected, least)
                          for name, call in made.items()}, (), 0.02
        )
    contest.summarize()


def engine(contest):
    draw, rates, answers = random.Random(0), {}, []
    start = draw.choices(range(LLAMA_8B.vocab_size), k=8192)
    prompts = [start + draw.choices(range(LLAMA_8B.vocab_size), k=64) for _ in range(64)]
    shape = type(LLAMA_8B)(**LLAMA_8B.to_diff_dict() | {"max_position_embeddings": 9216})
    for name, least in (("warploom", limits.SHARED_BYTES), ("no hint", math.inf)):
        with mock.patch.object(limits, "SHARED_BYTES", least):
            llm = random_llm(shape, contest.device, max_batch=64, cache_tokens=40_000, prefix_cache=True)
        params = warploom.SamplingParams(max_tokens=2, temperature=0, logprobs=1)
        answers.append([max(answer.logprobs[1].values()) for answer in llm.generate(prompts, params)])
        rates[name] = len(prompts) / min(step_seconds(Batch(llm), prompts, 128, 64) for _ in range(2))
        del llm
    if not (error := (torch.tensor(answers[0]) - torch.tensor(answers[1])).abs().median()) < 0.1:
        raise SystemExit(f"sharing changes the best log-probability by {error:.2g}")
    contest.report.add("tokens a second", rates)


def main():
    race.main("cascade", __doc__, {"calls": calls, "engine": engine}, ["warploom", "no hint", "FA3", "FA3 cascade"])


if __name__ == "__main__":
    main()
