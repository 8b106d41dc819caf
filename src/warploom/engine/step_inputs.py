"""The tensors that a replayed decode step reads, and how the host fills them."""

import numpy as np
import torch

from warploom.engine.kv_cache import PAGE_SIZE
from warploom.engine.params import SamplingParams
from warploom.models.decoder import Batch

_INTEGERS, _FLOAT_WORDS = 6, 2


class StepInputs:
    """Views of one buffer of int64 words, so that a step costs a single copy to the device."""

    def __init__(self, pages: int, vocabulary: int, device: torch.device) -> None:
        self._host = np.zeros(_INTEGERS + _FLOAT_WORDS + pages, np.int64)
        self._integers, floats, self._pages = np.split(self._host, [_INTEGERS, -pages])
        self._floats = floats.view(np.float32)
        self._staged = torch.from_numpy(self._host)
        self._words = self._staged.to(device)  # On the CPU, the same memory.

        integers, float_words, page_table = self._words.split([_INTEGERS, _FLOAT_WORDS, pages])
        token, position, slot, length, seed, top_k = integers.split(1)
        temperature, top_p, penalty, _ = float_words.view(torch.float32).split(1)
        self._seen = torch.zeros((1, vocabulary), dtype=torch.bool, device=device)
        self._marked: tuple[list[int] | None, int] = (None, 0)  # A list, and how much of it.

        self.batch = Batch(token, position, slot, page_table[None], length)
        self.sampling = {
            "temperature": temperature, "top_k": top_k, "top_p": top_p,
            "repetition_penalty": penalty, "seen": self._seen, "seeds": seed, "offsets": length,
        }  # fmt: skip

    def write(self, tokens: list[int], pages: list[int], seed: int, params: SamplingParams) -> None:
        """Sets up the step that runs the last of `tokens`, and draws the one after it."""
        position = len(tokens) - 1
        slot = pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
        top_k = min(params.top_k, self._seen.shape[1])
        self._integers[:] = (tokens[-1], position, slot, len(tokens), int(seed) % 2**63, top_k)
        self._floats[:3] = (params.temperature, params.top_p, params.repetition_penalty)
        self._pages[: len(pages)] = pages
        if self._words.is_cuda:  # From pageable memory, the driver has its own copy on return.
            self._words.copy_(self._staged, non_blocking=True)

    def mark_seen(self, tokens: list[int]) -> None:
        """Makes `seen` hold just these tokens. Cheap if the list has only grown since last time."""
        marked, count = self._marked
        self._marked = (None, 0)
        if marked is tokens:
            for token in tokens[count:]:
                self._seen[0, token].fill_(True)
        else:
            seen = np.zeros(self._seen.shape, bool)
            seen[0, tokens] = True
            self._seen.copy_(torch.from_numpy(seen))
        self._marked = (tokens, len(tokens))
