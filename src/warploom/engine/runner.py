"""Runs steps on the device. It knows nothing of requests, and only `Draws.read` waits."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from warploom.engine.handover import handover_for, send
from warploom.engine.kv_cache import allocate_cache
from warploom.engine.limits import Limits, pages_for
from warploom.engine.request import LOGPROB
from warploom.engine.step import Inputs, Shape, Step
from warploom.models.decoder import Batch, Decoder
from warploom.ops.embed import embed
from warploom.ops.sample import sample
from warploom.runtime.backends import forced_backend
from warploom.runtime.checks import checks_values
from warploom.runtime.device import needs_memory
from warploom.runtime.errors import CheckpointError
from warploom.runtime.graph import Graph


class Arrival(Protocol):
    """A CUDA event, or what waits for one."""

    def synchronize(self) -> None: ...


class Draws(NamedTuple):
    """A step's results, on their way to the host."""

    tokens: Tensor
    wanted: dict[int, int]  # `Step.logprobs`.
    logprobs: list[Tensor]  # Ids and values for those rows: the drawn token, and then the best.
    arrival: Arrival | None

    def read(self) -> tuple[list[int], dict[int, bytes]]:
        """Each row's token, and the `LOGPROB` entries of the rows that report them."""
        if self.arrival is not None:
            self.arrival.synchronize()
        if not self.wanted:
            return self.tokens.tolist(), {}
        entries = np.rec.fromarrays([part.numpy() for part in self.logprobs], LOGPROB).view(LOGPROB)
        rows = zip(self.wanted.items(), np.asarray(entries), strict=True)
        return self.tokens.tolist(), {row: all[: 1 + best].tobytes() for (row, best), all in rows}


class Runner:
    """For one thread at a time. On a GPU, all work goes to the stream on which it was made."""

    @torch.inference_mode()
    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self.decoder, self.limits, self.cache = decoder, limits, allocate_cache(decoder, limits)
        device, rows, vocabulary = decoder.device, limits.pace.max_batch, limits.vocabulary
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        what = f"batches of {rows:,} requests (max_batch)"
        with needs_memory(what, device, 5 * rows * vocabulary):
            zeros = functools.partial(torch.zeros, dtype=torch.int64, device=device)
            self._words = zeros(Shape(limits.pace.step_tokens, rows, False).words)
            self._page_table = zeros((rows, pages_for(limits.context)))
            self._seen = zeros((rows + 1, -(-vocabulary // 16) * 16), dtype=torch.bool)
            self._logits = torch.empty((rows, vocabulary), dtype=torch.float32, device=device)
        self._handover = handover_for(device)(self._words, self._logits, self._seen)
        self._drawn = zeros(1)  # By the latest step. Any replay may overwrite it.
        self._sent_table: np.ndarray | None = None
        self._inputs = functools.lru_cache(256)(
            functools.partial(Inputs.of, self._words, float32=torch.float32)
        )
        self._graphs: dict[Shape, Graph[Tensor]] = {}

    def launch(self, step: Step) -> Draws:
        with self._working("the model's activations (max_batch)"):
            inputs = self._load(step)
            self._drawn = drawn = self._run(step.shape, inputs)
            tokens = self._handover.take_tokens(step, inputs, drawn)
            reports = self._logprobs(step.logprobs, drawn) if step.logprobs else []
            # From a GPU these go to pinned memory, which torch lends until each copy is done.
            logprobs = [report.to("cpu", non_blocking=True) for report in reports]
            return Draws(tokens, step.logprobs, logprobs, self._handover.close())

    def score(self, steps: Iterator[Step], tokens: int) -> Tensor:
        """The logits of every token of one row's steps: float32 `[tokens, vocabulary]`."""
        shape, device = (tokens, self.limits.vocabulary), self.decoder.device
        with self._working(f"the logits of {tokens:,} tokens", 4 * shape[0] * shape[1]):
            with torch.inference_mode(False):  # The caller may want to change them in place.
                logits = torch.empty(shape, dtype=torch.float32, device=device)
            for step, out in zip(steps, logits.split(self.limits.pace.step_tokens), strict=True):
                self.decoder.logits(self._hidden(step.shape, self._load(step))[-len(out) :], out)
                self._handover.close()
            if not all(map(math.isfinite, logits.aminmax())):  # It waits, so any stream may read.
                raise self.nan_error()
            return logits

    def nan_error(self) -> CheckpointError:
        return CheckpointError(
            f"the model's output is NaN or infinite: its weights are damaged, or it overflows "
            f"{self.decoder.dtype} and needs another dtype"
        )

    @contextlib.contextmanager
    def _working(self, what: str, size: int = 0) -> Iterator[None]:
        stream = torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
        with torch.inference_mode(), stream, needs_memory(what, self.decoder.device, size):
            yield

    def _load(self, step: Step) -> Inputs:
        inputs, table = self._inputs(step.shape), step.page_table
        self._handover.open(step, inputs, self._drawn)
        if self._sent_table is None or not np.array_equal(table, self._sent_table):
            self._sent_table = None
            self._page_table[: table.shape[0], : table.shape[1]] = self._uploaded(table)
            self._sent_table = table
        for seat, tokens in step.seen.items():
            line = np.zeros(self._seen.shape[1], bool)
            line[tokens] = True
            # As words it is too short for torch to wake its own threads, which would then spin.
            send(line.view(np.int64), self._seen[seat].view(torch.int64))
        return inputs

    def _uploaded(self, array: np.ndarray) -> Tensor:
        return send(array, self._words.new_empty(array.shape))

    def _run(self, shape: Shape, inputs: Inputs) -> Tensor:
        forward, device = functools.partial(self._forward, shape, inputs), self.decoder.device
        pads = self.limits.pace.pads
        if forced_backend() is not None or checks_values() or not (pads or shape.decodes):
            return forward()
        if shape in self._graphs:
            return self._graphs[shape].replay()
        if not pads:  # Shapes are many, and a recording holds on to all of its activations.
            self._graphs.clear()
        graph = Graph(forward, device, beside=next(iter(self._graphs.values()), None))
        self._graphs[shape] = graph
        return graph.replay() if device.type == "cuda" else graph.result

    def _forward(self, shape: Shape, inputs: Inputs) -> Tensor:
        """Only operators and views, so that the CPU can record it. `embed` serves to pick rows."""
        seen = embed(inputs.seats, self._seen.view(torch.float32)).view(torch.bool)
        hidden = self._hidden(shape, inputs)
        last = hidden if shape.decodes else embed(inputs.last_tokens, hidden)
        logits = self.decoder.logits(last, self._logits[: shape.rows])
        return sample(
            logits, temperature=inputs.temperature, top_k=inputs.top_k, top_p=inputs.top_p,
            repetition_penalty=inputs.penalty, seen=seen[:, : logits.shape[1]],
            seeds=inputs.seeds, offsets=inputs.kv_lens,
        )  # fmt: skip

    def _hidden(self, shape: Shape, inputs: Inputs) -> Tensor:
        table = self._page_table[: shape.rows]
        batch = Batch(inputs.ids, inputs.positions, inputs.slots, table, inputs.kv_lens)
        if shape.rows > 1 and not shape.decodes:
            batch = batch._replace(cu_seqlens_q=inputs.offsets, max_seqlen_q=shape.tokens)
        return self.decoder.hidden_states(batch, self.cache)

    def _logprobs(self, wanted: dict[int, int], drawn: Tensor) -> list[Tensor]:
        rows = self._uploaded(np.array(list(wanted), np.int64))
        logprobs = self._logits[rows].log_softmax(1)
        best = logprobs.topk(max(wanted.values())).indices
        ids = torch.cat([drawn[rows, None].clamp(min=0), best], 1)
        return [ids, logprobs.gather(1, ids)]
