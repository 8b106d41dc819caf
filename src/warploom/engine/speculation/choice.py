"""Chooses the lengths of a step's drafts, and its shape, from their chances and the time that they would take."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from warploom.engine.batch import Rows, Shape, packed_shapes, verifying_shapes
from warploom.engine.limits import StepPolicy
from warploom.engine.speculation.cost import DecodeCost

_LEAST_GAIN = 1.03  # In tokens a second, for a step to have drafts. Both its tokens and its time are estimates.
_LEAST_PACKED_CHANCE = 0.1  # That a packed draft's last token is accepted. It may cost the host a grammar's mask.


class DraftCosts(NamedTuple):
    model: DecodeCost
    draft_model: DecodeCost | None


class Choice(NamedTuple):
    packed: Shape | None  # Without it, rows are padded to one width.
    drafts: list[int]  # Their lengths. It may be empty if there are none.


class DraftChooser:
    def __init__(self, policy: StepPolicy, costs: DraftCosts) -> None:
        self._policy, self._costs = policy, costs
        self._shapes = functools.cache(functools.partial(verifying_shapes, policy))
        self._packed_shapes = packed_shapes(policy) if policy.pads else []
        self._packed_rows = max((shape.rows - 1 for shape in self._packed_shapes), default=0)

    def may_draft(self, rows: int) -> bool:
        return rows > 0 and (rows <= self._packed_rows or bool(self._shapes(rows)))

    def choose(self, chances: list[list[float]], lengths: list[int], rows: Rows, lag: float) -> Choice:
        """The drafts that give the most tokens a second, which may be none. The time of prompts does not count.

        `chances` are those of each row's draft, token by token. A draft model must first compute `lag` tokens for each
        that is left to draw.
        """
        count, policy = len(lengths), self._policy
        plain = Shape(count, count, True).padded(policy).tokens if policy.pads else count
        seconds = self._costs.model.seconds(plain, 1, lengths, rows.shared_pages)
        rated = [(_LEAST_GAIN * count / seconds, Choice(None, []))]
        if count == len(rows.slots):
            rated += self._of_one_width(chances, lengths, rows.shared_pages, plain, lag)
        if 1 < len(rows.slots) <= self._packed_rows:
            rated += self._packed(chances, lengths, rows, plain, seconds)
        return max(rated, key=operator.itemgetter(0))[1]

    def _of_one_width(self, chances: list[list[float]], lengths: list[int], shared_pages: int, plain: int,
                      lag: float) -> Iterator[tuple[float, Choice]]:
        """Choices in which rows are padded to one width, with their rates. A step with no drafts has `plain` tokens."""
        count, (model, draft_model), longest, narrower = len(lengths), self._costs, max(map(len, chances)), 1
        drafting = draft_model.seconds(plain, 1, lengths) if draft_model else 0
        catching_up = lag * draft_model.token if draft_model else 0
        for shape in self._shapes(count):
            if narrower > longest:
                break
            verifying = model.seconds(shape.tokens, shape.width, lengths, shared_pages)
            most = min(shape.width - 1, longest)
            for length in range(narrower if draft_model else most, most + 1):
                tokens = count + sum(sum(own[:length]) for own in chances)
                rate = tokens / (verifying + length * drafting + catching_up * tokens / count)
                yield rate, Choice(None, [min(length, len(own)) for own in chances])
            narrower = shape.width

    def _packed(self, chances: list[list[float]], lengths: list[int], rows: Rows, plain: int,
                seconds: float) -> Iterator[tuple[float, Choice]]:
        """For each packed shape, the likeliest tokens that fit. Without drafts and prompts, a step takes `seconds`."""
        count, model, used, policy = len(lengths), self._costs.model, sum(rows.counts), self._policy
        each, has_prompts = model.drafted_token(lengths, rows.shared_pages), count < len(rows.slots)
        least = max(_LEAST_PACKED_CHANCE, each * count / seconds)
        ranked = sorted(
            ((chance, row) for row, own in enumerate(chances) for chance in own if chance >= least), reverse=True
        )
        plain = Shape(used, len(rows.slots), False).padded(policy).tokens if has_prompts else plain
        spare = (policy.stream_seconds or math.inf) - seconds
        for shape in (shape for shape in self._packed_shapes if shape.tokens >= used):
            if shape.tokens > plain and shape.tokens * model.limits.cost.token > spare:
                break
            taken, drafts = ranked[:min(shape.tokens - used, shape.draws - len(rows.slots))], [0] * count
            for _, row in taken:
                drafts[row] += 1
            time = seconds + model.packed_seconds(shape.tokens, plain, has_prompts) + len(taken) * each
            yield (count + sum(chance for chance, _ in taken)) / time, Choice(shape, drafts)
            if len(taken) < shape.tokens - used:
                break
