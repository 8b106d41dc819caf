"""Draws a step's tokens on the device, and reports log-probabilities: theirs, and those of prompts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from warploom.engine.batch import Inputs, Scoring, Step
from warploom.engine.input_buffers import send
from warploom.engine.processors import ProcessorInputs
from warploom.engine.request import LOGPROB
from warploom.ops.drafts.call import MAX_WIDTH
from warploom.ops.sample import NO_TOKEN, sample_step
from warploom.ops.sample.processors import MASK_BITS, Processors
from warploom.primitives.integers import cdiv

_FEWEST_SCORED_ROWS = 32  # A prompt's logits are made so many at a time, or as many as a step may draw.


class Arrival(Protocol):
    """A CUDA event, or what waits for one."""
    def synchronize(self) -> None:
        ...


class SamplerOutput(NamedTuple):
    """A step's results, on their way to the host."""

    tokens: Tensor
    wanted: dict[int, int]  # `Step.logprobs`.
    logprobs: list[Tensor]  # Ids and values for those rows: the drawn token, and then the best.
    arrival: Arrival | None
    scores: Sequence[Tensor] = ()  # The same for `Step.scoring`.
    report: Tensor | None = None  # After `read`: `Accept.report`, of the rows that are tracked.

    def read(self) -> tuple[list[int], dict[int, bytes]]:
        """Each draw's token, and the `LOGPROB` entries of the draws that report them."""
        if self.arrival is not None:
            self.arrival.synchronize()
        if not self.wanted:
            return self.tokens.tolist(), {}
        rows = zip(self.wanted.items(), _entries(self.logprobs), strict=True)
        return self.tokens.tolist(), {row: all[:1 + best].tobytes() for (row, best), all in rows}

    def read_scores(self) -> np.ndarray:
        """After `read`: a row of `LOGPROB` entries for each scored token."""
        return _entries(self.scores)


class Sampler:
    """`logits` has a row for each draw of a step. `seen` has a line for each request slot: the tokens to penalise.

    So have the tables of counts and biases, whose lines are written only for requests that read them.
    """
    def __init__(self, rows: int, draws: int, vocabulary: int, device: torch.device) -> None:
        self.logits = torch.empty((draws, vocabulary), dtype=torch.float32, device=device)
        self.seen = torch.zeros((rows + 1, cdiv(vocabulary, 16) * 16), dtype=torch.bool, device=device)
        self._counts = torch.empty((rows + 1, vocabulary), dtype=torch.int32, device=device)
        self._bias = torch.empty((rows, vocabulary), dtype=torch.float32, device=device)
        self._unread_bitmask = self._counts.new_empty((1, cdiv(vocabulary, MASK_BITS)))
        self._host_bitmask = np.empty(0, np.int32)
        # torch hands streams out in turn. Those of this priority are never one that a graph is being captured on.
        self._copy_stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def reset(self, slot: int, tokens: list[int]) -> None:
        line = np.zeros(self.seen.shape[1], bool)
        line[tokens] = True
        # As words it is too short for torch to wake its own threads, which would then spin.
        send(line.view(np.int64), self.seen[slot].view(torch.int64))

    def __call__(
        self, inputs: Inputs, more: ProcessorInputs | None = None, bitmask: Tensor | None = None,
        tables: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """`tables` stand in for `seen` and the counts."""
        logits, temperature, processors = self.logits[:len(inputs.seeds)], inputs.temperature, None
        seen, counts = tables or (self.seen, self._counts)
        if more is not None:
            temperature, processors = more.temperature, Processors(
                more.min_p, more.frequency_penalty, more.presence_penalty, more.count_rows, more.bias_rows,
                more.mask_rows, counts, self._bias, self._unread_bitmask if bitmask is None else bitmask
            )
        settings, seen = [temperature, inputs.top_k, inputs.top_p, inputs.penalty], seen[:, :logits.shape[1]]
        return sample_step(logits, settings, seen, inputs.request_slots, inputs.seeds, inputs.noise_offsets, processors)

    def empty_bitmask(self, lines: int, words: int) -> np.ndarray:
        """On the host, and for a GPU pinned. Its lines may be longer than the vocabulary needs."""
        if len(self._host_bitmask) < lines * words:
            size, is_pinned = len(self.logits) * words, self._copy_stream is not None
            self._host_bitmask = torch.empty(size, dtype=torch.int32, pin_memory=is_pinned).numpy()
        return self._host_bitmask[:lines * words].reshape(lines, words)

    def draw_processed(self, inputs: Inputs, more: ProcessorInputs, step: Step, bitmask: np.ndarray) -> Tensor:
        """Also starts the tables of counts and biases, for slots that start anew."""
        assert step.processing is not None
        for slot, bias in step.processing.biases.items():
            _write(self._bias[slot], bias, np.float32)
        for slot, answer in step.processing.answers.items():
            _write(self._counts[slot], Counter(answer), np.int32)
        tables = None
        if step.shape.verifies and (step.penalises or step.processing.counts_tokens):
            tables, own = self._with_drafts(inputs, more), torch.arange(step.shape.draws, device=self.logits.device)
            inputs, more = inputs._replace(request_slots=own), more._replace(count_rows=own)
        return self(inputs, more, self._send_bitmask(bitmask) if len(bitmask) else None, tables)

    def count(self, more: ProcessorInputs, drawn: Tensor, has_rejected: bool) -> None:
        """Adds a processed step's tokens to the table of counts."""
        places = drawn.clamp(min=0).add_(more.count_rows, alpha=self._counts.shape[1])
        ones = (drawn != NO_TOKEN).int() if has_rejected else self._counts.new_ones(len(places))
        self._counts.view(-1).index_add_(0, places, ones)

    def logprobs(self, wanted: dict[int, int], drawn: Tensor) -> list[Tensor]:
        rows = send(np.array(list(wanted), np.int64), drawn.new_empty(len(wanted)))
        return _to_host(_logprobs(self.logits[rows], drawn[rows].clamp(min=0), max(wanted.values())))

    def score(self, scoring: Scoring, hidden: Tensor, head: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
        """`logprobs` for prompts' tokens. However many they are, it takes about the memory of a batch's."""
        both = send(scoring.tokens, hidden.new_empty(scoring.tokens.shape, dtype=torch.int64))
        size = min(max(len(self.logits), _FEWEST_SCORED_ROWS), both.shape[1])
        logits = self.logits.new_empty((size, self.logits.shape[1]))
        parts = [
            _logprobs(head(hidden[places], logits[:len(places)]), targets, scoring.best)
            for places, targets in both.split(size, 1)
        ]
        return _to_host([torch.cat(each) for each in zip(*parts, strict=True)])

    def _with_drafts(self, inputs: Inputs, more: ProcessorInputs) -> tuple[Tensor, Tensor]:
        """A line of `seen` and of the counts for each draw. It includes the draft's tokens before that draw."""
        vocabulary, back = self._counts.shape[1], torch.arange(MAX_WIDTH, device=self.logits.device)
        ids = inputs.ids[(inputs.last_tokens[:, None] - back).clamp_(min=0)]
        drafted = self._counts.new_zeros((len(ids), vocabulary))
        drafted.scatter_add_(1, ids, (back < inputs.drafted[:, None]).int())
        seen = self.seen[inputs.request_slots]
        seen[:, :vocabulary].logical_or_(drafted > 0)
        return seen, drafted.add_(self._counts[more.count_rows])

    def _send_bitmask(self, bitmask: np.ndarray) -> Tensor:
        """A GPU copies it while the step's graph still runs: 64 lines over 128K tokens are a megabyte."""
        sent = torch.from_numpy(bitmask)
        if self._copy_stream is not None:
            stream = torch.cuda.current_stream()
            with torch.cuda.stream(self._copy_stream):
                sent = sent.to(self.logits.device, non_blocking=True)
            stream.wait_stream(self._copy_stream)
            sent.record_stream(stream)  # Or the next step's copy could take its memory before the sampler has read it.
        return sent[:, :self._unread_bitmask.shape[1]].contiguous()


def _write(line: Tensor, values: Mapping[int, float], dtype: type) -> None:
    """Zeros, but for these tokens."""
    line.zero_()
    if values:
        tokens = send(np.fromiter(values, np.int64), line.new_empty(len(values), dtype=torch.int64))
        line.index_copy_(0, tokens, send(np.fromiter(values.values(), dtype), line.new_empty(len(values))))


def _logprobs(logits: Tensor, tokens: Tensor, best: int) -> list[Tensor]:
    """Ids and values: of each row's own token, and then of its best."""
    logprobs = logits.log_softmax(1)
    ids = torch.cat([tokens[:, None], logprobs.topk(best).indices], 1)
    return [ids, logprobs.gather(1, ids)]


def _to_host(parts: list[Tensor]) -> list[Tensor]:
    """From a GPU they go to pinned memory, which torch lends until each copy is done."""
    return [part.to("cpu", non_blocking=True) for part in parts]


def _entries(parts: Sequence[Tensor]) -> np.ndarray:
    return np.asarray(np.rec.fromarrays([part.numpy() for part in parts], LOGPROB).view(LOGPROB))
