"""Arguments for the engine's form of `sample`."""

import torch

from warploom.ops.sample.processors import Processors


def processed(target, vocabulary):
    """`sample_step`'s arguments. Rows mix all settings, and share the lines of the tables in no order."""
    filters = [
        (0.0, 0, 1.0, 0.5), (1.5, 0, 1.0, 0.0), (1.5, 0, 1.0, 0.2), (2.0, 0, 0.6, 0.1), (2.0, 4, 1.0, 0.01),
        (2.0, 900, 0.9, 0.3), (1.0, 0, 1.0, 1.0), (0.8, 0, 0.7, 0.0)
    ]
    tables = [(0.0, 0.0, 0, -1, -1), (0.9, 0.0, 1, -1, 1), (0.0, -2.0, 2, 1, -1), (-0.4, 1.5, 0, 0, 0)]
    rows = [(*some, *others) for some in filters for others in tables][::1 if vocabulary < 1000 else 3]
    temperature, top_k, top_p, min_p, frequency, presence, *lines = (
        target.tensor(column, torch.int64 if isinstance(column[0], int) else torch.float32)
        for column in zip(*rows, strict=True)
    )
    counts = target.tensor(torch.randint(-3, 4, (3, vocabulary)).clamp(min=0), torch.int32)
    bitmask = target.tensor(torch.randint(-2**31, 2**31, (2, -(-vocabulary // 32))), torch.int32)
    logits, bias = (target.tensor(3 * torch.randn(count, vocabulary), torch.float32) for count in (len(rows), 2))
    seeds = target.tensor(range(len(rows)), torch.int64)
    return {
        "logits": logits, "settings": [temperature, top_k, top_p,
                                       torch.full_like(top_p, 1.4)],
        "seen": target.tensor(torch.rand(3, vocabulary) < 0.5, torch.bool), "seen_rows": lines[0], "seeds": seeds,
        "offsets": seeds, "processors": Processors(min_p, frequency, presence, *lines, counts, bias, bitmask)
    }
