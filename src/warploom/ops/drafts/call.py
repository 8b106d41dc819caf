"""What the operators of speculative decoding take.

A request's *history* is a line of `tokens`: its prompt and its answer, and behind them its draft. The last
`counts[row]` of a row's tokens in a step are real: the request's last token, and then its draft. So are as many of its
last draws.
"""

from typing import NamedTuple

from torch import Tensor

MAX_WIDTH = 16
LONGEST_NGRAM = 16  # Matches that reach so far back tie, and the latest wins.

# The columns of `cursors`: the tokens before the draft; where n-gram lookup copied the draft from; and how many tokens
# before that place equal those before the draft.
LENGTH, SOURCE, MATCHED, CURSOR_FIELDS = range(4)


class Gather(NamedTuple):
    tokens: Tensor  # int32 [lines, longest + MAX_WIDTH]
    cursors: Tensor  # int32 [lines, CURSOR_FIELDS], contiguous.
    lines: Tensor  # [rows]. This and all that follow are int64.
    counts: Tensor  # [rows]
    offsets: Tensor  # [rows + 1]: where each row's tokens start, and where the last row's end.
    draw_offsets: Tensor  # The same for its draws.
    page_table: Tensor  # [groups, rows, pages]
    page_size: int
    shift: int  # A row's first real token is so many after the request's last.
    ids: Tensor  # [tokens], as are the positions.
    positions: Tensor
    noise_offsets: Tensor  # [draws]
    slots: Tensor  # [groups, tokens]
    kv_lens: Tensor  # [rows]


class Accept(NamedTuple):
    tokens: Tensor
    cursors: Tensor
    lines: Tensor
    counts: Tensor  # A prompt's row has more than it has draws, and only its last token counts.
    kv_lens: Tensor
    draw_offsets: Tensor
    looks_up: bool
    drawn: Tensor  # [draws]: what the sampler drew after each token, or a negative id if it could not.
    report: Tensor  # [rows, 2], contiguous, on the host, and for a GPU pinned: drafts accepted, and `MATCHED`.
