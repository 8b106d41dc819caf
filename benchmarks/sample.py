"""`sample` over 120,832 float32 logits a row, against sorting in torch. Both get the same noise.
With seeds, Warploom makes its own, as in the engine.

HPC-Ops is not run: its times are from an H100, with a warm L2.
"""

import functools

import torch

import warploom
from benchmarks import timer
from benchmarks.report import Report, check

VOCABULARY = 120_832
SETTINGS = {"temperature": (0, 1.0), "top-p 0.9": (0, 0.9), "top-k 20, top-p 0.9": (20, 0.9)}
# HPC-Ops 6e2eced's microseconds on an H100 80GB HBM3 in December 2026, with a warm L2.
PEERS = {
    "temperature, batch 1": 4.7,
    "temperature, batch 64": 26,
    "top-k 20, top-p 0.9, batch 1": 33,
    "top-k 20, top-p 0.9, batch 64": 297,
}


def make(device, batch):
    logits = 3 * torch.randn(batch, VOCABULARY, device=device)
    return {"logits": logits, "noise": -torch.empty_like(logits).exponential_().log()}


def by_sorting(logits, noise, temperature, top_k, top_p):
    scores = logits / temperature
    if top_p == 1:
        return (scores + noise).argmax(1)
    ranked, order = scores.topk(top_k) if top_k else scores.sort(descending=True)
    shares = ranked.softmax(1)
    ranked = ranked.masked_fill(shares.cumsum(1) - shares >= top_p, -torch.inf)
    return order.gather(1, (ranked + noise.gather(1, order)).argmax(1, keepdim=True))[:, 0]


def with_seeds(logits, noise, **settings):
    return warploom.sample(logits, **settings)


def main():
    report = Report("sample", __doc__)
    for name, (top_k, top_p) in SETTINGS.items():
        settings = {"temperature": 0.8, "top_k": top_k, "top_p": top_p}
        contenders = {
            "warploom": functools.partial(warploom.sample, **settings),
            "torch": functools.partial(by_sorting, **settings),
        }
        for batch in (1, 64 if report.device == "cuda" else 8):
            case = f"{name}, batch {batch}"
            inputs = timer.cold_inputs(functools.partial(make, report.device, batch))
            check(case, *(f(**inputs[0]) for f in contenders.values()), tolerance=0)
            seeds = torch.arange(batch, device=report.device)
            seeded = functools.partial(with_seeds, seeds=seeds, offsets=seeds, **settings)
            with warploom.backend("reference"):
                expected = seeded(**inputs[0])
            check(case, seeded(**inputs[0]), expected, tolerance=0)
            times = timer.microseconds(contenders | {"with seeds": seeded}, inputs, report.device)
            if report.device == "cuda" and case in PEERS:
                times["HPC-Ops, H100"] = PEERS[case]
            report.add(case, times)


if __name__ == "__main__":
    main()
