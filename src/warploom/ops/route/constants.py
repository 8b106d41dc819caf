"""Numbers that every backend of `route` shares."""

LARGEST = 3.4028234663852886e38  # Of float32. An infinite logit counts as this.
EPSILON = 1e-20  # Added to a sum of scores before dividing by it, as in DeepSeek-V3.
