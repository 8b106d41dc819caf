"""What an engine may do to logits beside the settings of the public `sample`."""

from typing import Any, NamedTuple

MASK_BITS = 32  # Tokens in a word of a bitmask.


class Processors(NamedTuple):
    """In the order: bias, repetition penalty, the other two penalties, bitmask, temperature, min-p, top-k, top-p.

    The three tables are contiguous. A row reads only the lines that it needs.
    """

    min_p: Any  # float32 [batch]. Keeps the scores from the best one plus its logarithm.
    frequency_penalty: Any  # float32 [batch]
    presence_penalty: Any  # float32 [batch]
    count_rows: Any  # [batch]: each row's line of `counts`.
    bias_rows: Any  # [batch]: of `bias`, or -1 for none.
    mask_rows: Any  # [batch]: of `bitmask`, or -1 for none.
    counts: Any  # int32 [lines, vocabulary]: how often an answer has each token.
    bias: Any  # float32 [lines, vocabulary]
    bitmask: Any  # int32 [lines, cdiv(vocabulary, 32)]. Token t is allowed if bit t % 32 of word t // 32 is set.
