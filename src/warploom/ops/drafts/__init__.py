"""Speculative decoding on the device: a step's inputs from the requests' histories, acceptance, and n-gram lookup.

Both calls are the engine's own, and check nothing. `call` has their shapes.
"""

from warploom.ops.drafts import reference
from warploom.ops.drafts.call import Accept, Gather
from warploom.runtime.operator import Operator

_gather = Operator(
    reference.gather_drafts, writes=("ids", "positions", "noise_offsets", "slots", "kv_lens"), is_listed=False
)
_accept = Operator(reference.accept_drafts, writes=("tokens", "cursors", "drawn", "report"), is_listed=False)


def gather_drafts(call: Gather) -> None:
    """Fills the inputs of each row's real tokens, whose places only the device knows. It leaves those of padding."""
    _gather(call)


def accept_drafts(call: Accept) -> None:
    """Keeps each row's draft as far as it equals what was drawn, and appends the token that was drawn after that.

    A draft's token is also rejected if nothing could be drawn after it. All in `drawn` but the request's new tokens
    become -1.

    With `looks_up`, the next `MAX_WIDTH` tokens of draft follow the longest earlier match of the history's end. Where
    they would run past that end, they repeat. With no match they repeat the last token. So the history has them all.
    """
    _accept(call)
