"""`InferenceEngine`: XingLing's token-at-a-time interface, on the same runner as `LLM`."""

import os
from numbers import Integral

import torch

from warploom.engine.params import SamplingParams
from warploom.engine.prompts import as_python, checked_ids
from warploom.engine.runner import Runner, Sequence, random_seed
from warploom.models.checkpoints import open_checkpoint, xingling
from warploom.models.loading import load_decoder, move_decoder, resolve_dtype
from warploom.runtime.device import resolve_device
from warploom.runtime.errors import InputError


class InferenceEngine:
    """One sequence, as ids, with no tokenizer. A call that raises changes nothing.

    The `*_id` attributes are for building chat turns: `im_start_id`, a role, `nl_id`, the text,
    `im_end_id`, `nl_id`. They can be set, and the engine itself does not read them.
    """

    def __init__(
        self, device: str | torch.device = "cpu", dtype: str | torch.dtype | None = None
    ) -> None:
        self._device, self._dtype = resolve_device(device), resolve_dtype(dtype)
        self._runner: Runner | None = None
        self._sequence: Sequence | None = None
        self.im_start_id = xingling.IM_START
        self.im_end_id = xingling.IM_END
        self.nl_id = xingling.NEWLINE
        self.role_id_user = xingling.USER
        self.role_id_assistant = xingling.ASSISTANT

    def load(self, path: str | os.PathLike[str]) -> None:
        """Loads any model that `LLM` takes, and forgets the current sequence."""
        runner = Runner(load_decoder(open_checkpoint(path), self._device, self._dtype))
        self._runner, self._sequence = runner, None

    def device(self) -> str:
        """Either "cpu" or "cuda"."""
        return self._device.type

    def to(self, device: str | torch.device) -> "InferenceEngine":
        """Moves the model. A sequence goes on where it was: its next step rebuilds the cache."""
        target = resolve_device(device)
        if target != self._device and self._runner is not None:
            runner = Runner(move_decoder(self._runner.decoder, target))
            if self._sequence is not None:
                self._sequence.lease.release()
            self._runner = runner
        self._device = target
        return self

    def next_token(
        self,
        input_ids: list[int] | int | None = None,
        temperature: float = 0.7,
        top_p: float = 0.9,
        repetition_penalty: float = 1.1,
        *,
        token: int | None = None,
    ) -> int:
        """Draws one id. A list starts a new sequence; one id, or `token=`, extends the current one.

        The penalty covers the ids drawn since the last list, and not the prompt. A temperature of
        0 is greedy. `torch.manual_seed` makes the draws repeatable.
        """
        if self._runner is None:
            raise InputError("no model is loaded: call load(path) first")
        if (input_ids is None) == (token is None):
            raise InputError("expected either input_ids or token")
        runner, given = self._runner, as_python(token if input_ids is None else input_ids)
        vocabulary = runner.decoder.config.vocabulary
        params = SamplingParams(
            temperature=temperature, top_p=top_p, repetition_penalty=repetition_penalty
        )

        current = self._sequence
        if isinstance(given, Integral):
            added = checked_ids([given], vocabulary, 1)
            current = current or Sequence([], [], random_seed())
            if len(current.tokens) >= runner.context:
                raise InputError(
                    f"the context of {runner.context:,} tokens is full: start again with a list"
                )
            sequence = Sequence(
                current.tokens + added, current.penalised, current.seed, current.lease
            )
        else:
            sequence = Sequence(checked_ids(given, vocabulary, runner.context), [], random_seed())
            if current is not None:
                current.lease.release()

        # If this raises, the cache may hold the new token. The next step overwrites it.
        drawn = runner.draw(sequence, params).token
        sequence.penalised.append(drawn)
        self._sequence = sequence
        return drawn
