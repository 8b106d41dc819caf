"""What passes between host and device around a step, in plain PyTorch."""

import numpy as np
import torch
from torch import Tensor

from warploom.engine.batch import Inputs, Step
from warploom.ops.sample import NO_TOKEN


def send(array: np.ndarray, target: Tensor) -> Tensor:
    """A copy from pageable memory could wait for the step that the GPU is running."""
    source = torch.from_numpy(array)
    return target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


class InputBuffers:
    """Each step calls `open`, then `take_tokens` if it draws, and `close`. None of them waits.

    A processed step also calls `close` before `take_tokens`, which may never come.
    """
    def __init__(self, words: Tensor, logits: Tensor, seen: Tensor) -> None:
        self._words, self._logits, self._seen = words, logits, seen
        self._true, self._none = (torch.tensor(x, device=words.device) for x in (True, NO_TOKEN))

    def open(self, step: Step, inputs: Inputs, drawn: Tensor) -> None:
        """Fills the words that `inputs` are views of. `drawn` is from the step before.

        A row that drew `NO_TOKEN` there runs once more before the host knows, on token 0.
        """
        send(step.words, self._words[:len(step.words)])
        if step.fed:
            torch.clamp(drawn[inputs.sources[:step.fed]], min=0, out=inputs.ids[:step.fed])

    def take_tokens(self, step: Step, inputs: Inputs, drawn: Tensor) -> Tensor:
        """Marks them as seen, and starts them on their way to the host.

        One whose logit is infinite becomes `NO_TOKEN` too.
        """
        ids = drawn.clamp(min=0)
        if step.penalises:
            lines = inputs.request_slots
            if step.shape.verifies:  # Rejected tokens go to the spare line.
                lines = lines.masked_fill(drawn == NO_TOKEN, len(self._seen) - 1)
            self._seen.index_put_((lines, ids), self._true)
        tokens = torch.where(self._logits.gather(1, ids[:, None])[:, 0].isinf(), self._none, drawn)
        return tokens.to("cpu", non_blocking=True)

    def report(self, rows: int) -> Tensor:
        """Memory on the host for `Accept.report`."""
        return torch.empty((rows, 2), dtype=torch.int64, pin_memory=self._words.is_cuda)

    def close(self) -> torch.cuda.Event | None:
        """On a GPU, an event after all of the step's work."""
        return torch.cuda.current_stream().record_event() if self._words.is_cuda else None
