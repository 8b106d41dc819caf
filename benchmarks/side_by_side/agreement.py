"""Whether two engines compute the same model.

Random weights give logits with a standard deviation near 1, and many tokens that are nearly the best. So right engines
soon draw different tokens, and what is compared is their log-probabilities up to there.
"""

import math

PROMPT_LENGTHS = [*range(3, 40, 3), 100, 200, 300]  # In short prompts, attention weighs more.
TOKENS, BEST = 4, 20
_LEAST_SHARED = 0.4  # Unrelated models share next to none.


def compare(ours, theirs, tolerance):
    """Each has, for each prompt, the tokens drawn and for each of those a dict of the best log-probabilities.

    "shared" is the share of the best tokens that both name, and "error" the RMS difference over those.
    """
    differences, positions = [], 0
    for our_answer, their_answer in zip(ours, theirs, strict=True):
        for our_token, our_best, their_token, their_best in zip(*our_answer, *their_answer, strict=True):
            positions += 1
            differences += [our_best[token] - their_best[token] for token in our_best.keys() & their_best.keys()]
            if our_token != their_token:
                break
    shared = len(differences) / positions / BEST
    figures = {"positions": positions, "shared": shared, "tolerance": tolerance}
    error = math.sqrt(sum(each**2 for each in differences) / len(differences)) if differences else math.inf
    agrees = error <= tolerance and shared >= _LEAST_SHARED
    return figures | ({"error": error} if math.isfinite(error) else {}) | {"agrees": agrees}
