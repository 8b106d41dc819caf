"""`sample` in plain PyTorch, by sorting; and what every backend must share to draw the same tokens.

A row's noise is a SplitMix64 stream that starts at `mix(mix(seed) + offset)`. Token t gets its output number t + 1,
whose top 31 bits give `u = (bits + 0.5) / 2 ** 31`, and from that the Gumbel value `-log(-log(1 - u))`. Winners have a
small u, which is where a float32 is finest.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from warploom.ops.sample.processors import MASK_BITS, Processors
from warploom.primitives.reference import widen
from warploom.primitives.splitmix import GOLDEN, mix, shift_right

NO_TOKEN = -1  # For a row that has a NaN, or no score above -inf.
MAX_UNIFORM = 1 - 2**-24  # The last float32 below 1.
MAX_SCORE = 1e38  # Stands in for +inf, whose differences are NaN.
GREEDY_BELOW = 1e-6

# Kernels add probabilities as integers, with the best token worth this much, so that a sum does not depend on the order
# of its terms.
UNIT_MASS = 2.0**36

_DTYPES = (torch.float32, torch.int64, torch.float32, torch.float32)


def as_tensors(logits: Tensor, by_row: Sequence[Tensor | None], for_all: Sequence[float]) -> list[Tensor]:
    """Temperature, top-k, top-p and penalty. Each is its tensor in `by_row`, or else its number in `for_all`."""
    return [
        logits.new_full(logits.shape[:1], number, dtype=dtype) if rows is None else rows
        for rows, number, dtype in zip(by_row, for_all, _DTYPES, strict=True)
    ]


def sample(
    logits: Tensor, by_row: Sequence[Tensor | None], for_all: Sequence[float], seen: Tensor | None,
    seen_rows: Tensor | None, seeds: Tensor | None, offsets: Tensor | None, noise: Tensor | None,
    processors: Sequence[Tensor], out: Tensor
) -> None:
    """`processors` is empty, or the fields of `Processors`."""
    temperature, top_k, top_p, penalty = (x[:, None] for x in as_tensors(logits, by_row, for_all))
    vocabulary, greedy = logits.shape[1], temperature < GREEDY_BELOW
    scores, more = widen(logits), Processors(*processors) if processors else None
    if more is not None:
        scores = torch.where(more.bias_rows[:, None] >= 0, scores + more.bias[more.bias_rows], scores)
    if seen is not None:
        seen = seen if seen_rows is None else seen[seen_rows]
        scores = torch.where(seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
    if more is not None:
        counts, tokens = more.counts[more.count_rows], torch.arange(vocabulary, device=logits.device)
        scores = scores - (more.frequency_penalty[:, None] * counts + more.presence_penalty[:, None] * (counts > 0))
        bits = more.bitmask[more.mask_rows][:, tokens // MASK_BITS] >> tokens % MASK_BITS & 1
        scores = scores.masked_fill((more.mask_rows[:, None] >= 0) & (bits == 0), -torch.inf)
    scores = scores / torch.where(greedy, 1.0, temperature)
    has_token = scores.amax(1) > -torch.inf  # NaN is the maximum.
    scores = torch.where(scores.isnan(), -torch.inf, scores.clamp(max=MAX_SCORE))

    ranked, order = scores.sort(dim=1, descending=True, stable=True)
    count = torch.where(top_k > 0, top_k.clamp(max=vocabulary), vocabulary).long()
    dropped = ranked < ranked.gather(1, count - 1)
    if more is not None:
        dropped |= ranked < ranked[:, :1] + more.min_p[:, None].log()
    probabilities = ranked.double().masked_fill(dropped, -torch.inf).softmax(1)
    dropped |= (probabilities.cumsum(1) - probabilities >= top_p) & (top_p < 1)
    scores = scores.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)

    if noise is None:
        assert seeds is not None
        noise = gumbel_noise(seeds, offsets, vocabulary)
    out.copy_(torch.where(greedy, scores, scores + noise).argmax(1).where(has_token, NO_TOKEN))


def gumbel_noise(seeds: Tensor, offsets: Tensor | None, vocabulary: int) -> Tensor:
    start = mix(mix(seeds.long()) + (0 if offsets is None else offsets))
    steps = torch.arange(1, vocabulary + 1, device=seeds.device)
    bits = shift_right(mix(start[:, None] + steps * GOLDEN), 33)
    uniform = ((bits.double() + 0.5) / 2**31).clamp(max=MAX_UNIFORM)
    return -torch.log(-torch.log1p(-uniform)).float()
