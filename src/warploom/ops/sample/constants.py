"""The numbers that every backend of `sample` must share to draw the same tokens.

A row's noise is a SplitMix64 stream that starts at `mix(mix(seed) + offset)`. Token t gets its
output number t + 1, whose top 31 bits give `u = (bits + 0.5) / 2 ** 31`, and from that the Gumbel
value `-log(-log(1 - u))`. Winners have a small u, which is where a float32 is finest.
"""

NO_TOKEN = -1  # For a row that has a NaN, or no score above -inf.
MAX_UNIFORM = 1 - 2**-24  # The last float32 below 1.
MAX_SCORE = 1e38  # Stands in for +inf, whose differences are NaN.
GREEDY_BELOW = 1e-6

# Kernels add probabilities as integers, with the best token worth this much, so that a sum does
# not depend on the order of its terms.
UNIT_MASS = 2.0**36
