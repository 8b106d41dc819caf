"""Draws ids one at a time, with no tokenizer: python examples/next_token.py MODEL ID..."""

import sys

from warploom import InferenceEngine

if len(sys.argv) < 3:
    sys.exit(__doc__)

engine = InferenceEngine("cpu")
engine.load(sys.argv[1])
drawn = [engine.next_token([int(token) for token in sys.argv[2:]])]  # A list starts a sequence.
while drawn[-1] != engine.im_end_id and len(drawn) < 16:
    drawn.append(engine.next_token(drawn[-1]))  # One id extends it.
print(*drawn)
