"""On the device: each request's tokens, and its draft behind them."""

import torch
from torch import Tensor

from warploom.engine.batch import Inputs, Shape, Speculation, Step
from warploom.engine.cache_layout import PAGE_SIZE
from warploom.engine.input_buffers import send
from warploom.engine.limits import Limits
from warploom.ops.drafts import accept_drafts, gather_drafts
from warploom.ops.drafts.call import CURSOR_FIELDS, MAX_WIDTH, Accept, Gather


class History:
    """It has a line for each request slot. A model shares it with its draft model."""
    def __init__(self, limits: Limits, device: torch.device) -> None:
        lines, longest = limits.policy.max_batch, limits.context + 1  # A prompt that fills the context still draws.
        self._tokens = torch.empty((lines, longest + MAX_WIDTH), dtype=torch.int32, device=device)
        self._cursors = torch.zeros((lines, CURSOR_FIELDS), dtype=torch.int32, device=device)
        self._looks_up = limits.drafter == "lookup"

    def load(self, step: Step, speculation: Speculation, inputs: Inputs, page_table: Tensor) -> None:
        """Before a step's model, and after its inputs and pages have come."""
        if speculation.gathered:
            self._gather(speculation.gathered, speculation.shift, inputs, page_table)
        for line, start, tokens in speculation.uploads:
            if start == 0:
                self._cursors[line].zero_()
            if len(tokens):
                send(tokens, self._tokens[line, start:start + len(tokens)])
        if speculation.uploads and (fed := step.fed):  # The host has yet to see these.
            self._write(inputs.histories[:fed], inputs.positions[:fed], inputs.ids[:fed])

    def propose(self, speculation: Speculation, shape: Shape, inputs: Inputs, drawn: Tensor) -> None:
        """After a draft model's step."""
        rows = speculation.tracked
        self._write(inputs.histories[:rows], inputs.kv_lens[:rows], drawn.view(shape.rows, -1)[:rows, -1].clamp(min=0))

    def accept(self, inputs: Inputs, drawn: Tensor, report: Tensor) -> None:
        """After a step's sampler, for as many first rows as `report` has."""
        rows = [each[:len(report)] for each in (inputs.histories, inputs.counts, inputs.kv_lens)]
        accept_drafts(
            Accept._make((self._tokens, self._cursors, *rows, inputs.draw_offsets, self._looks_up, drawn, report))
        )

    def compile(self, inputs: Inputs, page_table: Tensor, report: Tensor) -> None:
        """Launches each kernel, for a caller that only compiles them."""
        self._gather(1, 0, inputs, page_table)
        self.accept(inputs, inputs.ids, report)

    def _gather(self, rows: int, shift: int, inputs: Inputs, page_table: Tensor) -> None:
        gather_drafts(
            Gather(
                self._tokens, self._cursors, inputs.histories[:rows], inputs.counts, inputs.offsets,
                inputs.draw_offsets, page_table, PAGE_SIZE, shift, inputs.ids, inputs.positions, inputs.noise_offsets,
                inputs.slots, inputs.kv_lens
            )
        )

    def _write(self, lines: Tensor, positions: Tensor, tokens: Tensor) -> None:
        self._tokens.view(-1).index_copy_(0, positions.add(lines, alpha=self._tokens.shape[1]), tokens.int())
