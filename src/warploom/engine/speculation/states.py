"""On the device: recurrent states in a step with drafts. A state cannot take back a rejected token.

So the step's mixers run twice. To verify, they only read the requests' states. To *commit*, after
acceptance, they run again on the same inputs, as far as those were accepted, and write the states.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from warploom.engine.batch import Inputs, Shape
from warploom.engine.limits import Limits
from warploom.layers.cache import Mixing
from warploom.ops.delta_rule.call import Sequences
from warploom.runtime import modes
from warploom.runtime.graph import Graph, between_kernels


class StateCommits:
    def __init__(self, limits: Limits, device: torch.device) -> None:
        tokens = limits.policy.verified_tokens
        self._is_accepted = torch.zeros(tokens, dtype=torch.bool, device=device)
        self._counts, self._offsets = (torch.zeros(tokens + 1, dtype=torch.int64, device=device) for _ in range(2))
        self._rows = torch.arange(1, tokens + 1, device=device)
        self._graphs: dict[Shape, Graph[None]] = {}
        self._latest: Callable[[], None] = lambda: None

    def verifying(self, shape: Shape, inputs: Inputs) -> tuple[Sequences, list[Mixing]]:
        """For a step's model: its sequences, and the list in which its layers leave their mixers."""
        mixers = list[Mixing]()
        self._latest = lambda: self._commit(shape, inputs, mixers)
        return Sequences(shape.rows, shape.width, counts=inputs.counts, sources=inputs.state_sources), mixers

    def capture(self, shape: Shape, beside: Graph[Tensor]) -> None:
        """Right after that of the step. Its inputs may then go back to the pool: no graph replays between the two."""
        self._is_accepted.zero_()  # Making a graph runs it.
        self._graphs[shape] = Graph(self._latest, self._rows.device, beside)
        self.replayed(shape)

    def replayed(self, shape: Shape) -> None:
        self._latest = self._graphs[shape].replay

    def commit(self, drawn: Tensor) -> None:
        """Of the latest step. `drawn` is as `accept_drafts` leaves it."""
        torch.ge(drawn, 0, out=self._is_accepted[:len(drawn)])
        self._latest()

    def forget_graphs(self) -> None:
        self._graphs.clear()

    def _commit(self, shape: Shape, inputs: Inputs, mixers: Sequence[Mixing]) -> None:
        """A row's rejected tokens become padding of the next."""
        rows, counts, offsets = shape.rows, self._counts[:shape.rows], self._offsets[:shape.rows + 1]

        def count() -> None:
            torch.minimum(self._is_accepted[:shape.tokens].view(rows, -1).sum(1), inputs.counts, out=counts)
            torch.add(counts - inputs.counts, self._rows[:rows], alpha=shape.width, out=offsets[1:])

        between_kernels(count)
        with modes.setting(modes.verifying, True):
            for mixer in mixers:
                mixer(sequences=Sequences(rows, 0, offsets, counts, inputs.state_slots, inputs.state_sources))
