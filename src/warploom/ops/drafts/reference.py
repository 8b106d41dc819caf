"""`gather_drafts` and `accept_drafts` in plain PyTorch, a row at a time."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.ops.drafts.call import LENGTH, LONGEST_NGRAM, MAX_WIDTH, Accept, Gather


def gather_drafts(call: Gather) -> None:
    for row, (line, count) in enumerate(zip(call.lines.tolist(), call.counts.tolist(), strict=True)):
        start = int(call.cursors[line, LENGTH]) - 1 + call.shift
        end, draws_end = int(call.offsets[row + 1]), int(call.draw_offsets[row + 1])
        real, positions = slice(end - count, end), torch.arange(start, start + count, device=call.ids.device)
        call.ids[real], call.positions[real] = call.tokens[line, positions], positions
        call.noise_offsets[draws_end - count:draws_end], call.kv_lens[row] = positions + 1, start + count
        pages = call.page_table[:, row, positions // call.page_size]
        call.slots[:, real] = pages * call.page_size + positions % call.page_size


def accept_drafts(call: Accept) -> None:
    for row, line in enumerate(call.lines.tolist()):
        tokens, own = call.tokens[line], call.drawn[slice(*call.draw_offsets[row:row + 2].tolist())]
        count = min(int(call.counts[row]), len(own))
        known, drawn = int(call.kv_lens[row]) - count + 1, own[-count:].clone()
        accepted = int(((drawn[:-1] == tokens[known:known + count - 1]) & (drawn[1:] >= 0)).cumprod(0).sum())
        own[:] = -1
        own[-count:][:accepted + 1] = drawn[:accepted + 1]

        (length_before, source, matched), length = call.cursors[line].tolist(), known + accepted + 1
        token = max(int(drawn[accepted]), 0)
        goes_on = length_before == known and matched > 0 and int(tokens[length - 1]) == token
        tokens[length - 1] = token
        if call.looks_up:
            # A match that goes on is still the longest.
            source, matched = (source + accepted + 1, matched + accepted + 1) if goes_on else _match(tokens[:length])
            tokens[length:length + MAX_WIDTH] = tokens[source:length][:MAX_WIDTH].repeat(MAX_WIDTH)[:MAX_WIDTH]
        call.cursors[line] = torch.tensor([length, source, matched])
        call.report[row] = torch.tensor([accepted, matched])


def _match(tokens: Tensor) -> tuple[int, int]:
    """Where the longest earlier match of their last ones ends, and its length."""
    ngrams = pad(tokens, (LONGEST_NGRAM - 1, 0), value=-1).unfold(0, LONGEST_NGRAM, 1).flip(1)
    lengths = (ngrams[:-1] == ngrams[-1]).cumprod(1).sum(1)
    return len(lengths) - int(lengths.flip(0).argmax()), int(lengths.max())
