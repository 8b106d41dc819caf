"""Runs steps on the device. It knows nothing of requests, and only `SamplerOutput.read` waits."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from warploom.engine.batch import Inputs, Shape, Step, padded_shapes
from warploom.engine.cache.tensors import allocate_caches, allocate_states
from warploom.engine.cache_layout import pages_for
from warploom.engine.input_buffers import InputBuffers, send
from warploom.engine.limits import Limits
from warploom.engine.processors import ProcessorInputs
from warploom.engine.sampler import Sampler, SamplerOutput
from warploom.engine.speculation.history import History
from warploom.engine.speculation.states import StateCommits
from warploom.layers.cache import Batch
from warploom.models.decoder import Decoder
from warploom.ops.attention import SharedPrefixes
from warploom.ops.attention.select import SHORT_CONTEXT
from warploom.ops.delta_rule.call import Sequences
from warploom.ops.rowwise import embed
from warploom.runtime import backends, modes
from warploom.runtime.backends import forced_backend
from warploom.runtime.checks import checks_values
from warploom.runtime.device import needs_memory
from warploom.runtime.errors import CheckpointError
from warploom.runtime.graph import Graph


class ModelRunner:
    """For one thread at a time. On a GPU, all work goes to the stream on which it was made.

    It can verify drafts once `speculate` has been called.
    """
    @torch.inference_mode()
    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self.decoder, self.limits = decoder, limits
        self.caches, self._cos_sin = allocate_caches(decoder, limits)
        self.states, fields = allocate_states(decoder, limits), (limits.layout.groups, limits.states > 0)
        device, rows, vocabulary = decoder.device, limits.policy.max_batch, limits.vocabulary
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        what, draws = f"batches of {rows:,} requests (max_batch)", limits.policy.draws
        with needs_memory(what, device, (9 * rows + 4 * draws) * vocabulary):
            zeros = functools.partial(torch.zeros, dtype=torch.int64, device=device)
            largest = Shape(max(limits.policy.step_tokens, draws), rows, False, packed_draws=draws)
            size = largest.words(*fields) + ProcessorInputs.words(draws)
            self._words = words = zeros(size)
            self._page_table = zeros((limits.layout.groups, rows, pages_for(limits.context)))
            self._sampler = Sampler(rows, draws, vocabulary, device)
        self._buffers = _input_buffers_for(device)(self._words, self._sampler.logits, self._sampler.seen)
        self._drawn = zeros(1)  # By the latest step. Any replay may overwrite it.
        self._sent_table: np.ndarray | None = None
        self._inputs = functools.lru_cache(256)(lambda shape: Inputs.of(words, shape, torch.float32, *fields))
        self._processor_inputs = functools.lru_cache(256)(
            lambda shape: ProcessorInputs.of(words[shape.words(*fields):], shape.draws, torch.float32)
        )
        self._graphs: dict[Shape, Graph[Tensor]] = {}
        self._history: History | None = None
        self._commits = StateCommits(limits, device) if limits.states and limits.drafter else None
        self.draft: ModelRunner | None = None
        self._compile(self._run_every_shape)

    def speculate(self, draft: "ModelRunner | None") -> None:
        """Drafts will come from this runner, or else from n-gram lookup. Of several ranks, only the first needs it."""
        with self._working("the requests' tokens (max_batch, max_context)"):
            self._history = history = History(self.limits, self.decoder.device)
        self.draft, inputs = draft, self._inputs(Shape(1, 1, True))
        if draft is not None:
            draft._history = history
        self._compile(lambda: history.compile(inputs, self._page_table, self._buffers.report(1)))

    def launch(self, step: Step) -> SamplerOutput:
        """A processed step has no tokens until `draw`. With masks for drafts, it has the id before each draw."""
        with self._working("the model's activations (max_batch)"):
            inputs, scores, ids, arrival = self._load(step), [], torch.empty(0), None
            if step.shape.verifies and step.processing and step.processing.masked:
                ids = inputs.ids.index_select(0, inputs.last_tokens).to("cpu", non_blocking=True)
                arrival = self._stream and self._stream.record_event()
            if step.scoring is None:
                self._drawn = self._run(step.shape, inputs)
            else:  # A graph keeps no hidden states.
                hidden = self._hidden(step.shape, inputs)
                scores = self._sampler.score(step.scoring, hidden, self.decoder.head)
                self._drawn = self._sample(step.shape, inputs, hidden)
            if step.processing is None:
                return self._output(step, inputs, scores)
            done = self._buffers.close()
            return SamplerOutput(ids, {}, [], arrival or done, scores)

    def propose(self, step: Step) -> None:
        """As a draft model: adds a token to the drafts of the rows that are tracked."""
        with self._working("the draft model's activations"):
            drawn = self._run(step.shape, inputs := self._load(step))
            if self._history and step.speculation:
                self._history.propose(step.speculation, step.shape, inputs, drawn)
            self._buffers.close()

    def empty_bitmask(self, lines: int, words: int) -> np.ndarray:
        """For `draw`. Every call gives the same memory, so the step before must have been read."""
        return self._sampler.empty_bitmask(lines, words)

    def draw(self, step: Step, launched: SamplerOutput, bitmask: np.ndarray) -> SamplerOutput:
        """The tokens of the processed step that was just launched, in place of those that its graph drew."""
        with self._working("the sampler (max_batch)"):
            inputs, more = self._inputs(step.shape), self._processor_inputs(step.shape)
            self._drawn = self._sampler.draw_processed(inputs, more, step, bitmask)
            return self._output(step, inputs, launched.scores)

    def score(self, steps: Iterator[Step], tokens: int) -> Tensor:
        """The logits of every token of one row's steps: float32 `[tokens, vocabulary]`."""
        shape, device = (tokens, self.limits.vocabulary), self.decoder.device
        with self._working(f"the logits of {tokens:,} tokens", 4 * shape[0] * shape[1]):
            with torch.inference_mode(False):  # The caller may want to change them in place.
                logits = torch.empty(shape, dtype=torch.float32, device=device)
            for step, out in zip(steps, logits.split(self.limits.chunk_tokens), strict=True):
                self.decoder.head(self._hidden(step.shape, self._load(step))[-len(out):], out)
                self._buffers.close()
            if not all(map(math.isfinite, logits.aminmax())):  # It waits, so any stream may read.
                raise self.nan_error()
            return logits

    def forget_graphs(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
        self._clear_graphs()

    def nan_error(self) -> CheckpointError:
        return CheckpointError(
            f"the model's output is NaN or infinite: its weights are damaged, or it overflows "
            f"{self.decoder.dtype} and needs another dtype"
        )

    def _compile(self, launch: Callable[[], None]) -> None:
        """On a GPU, the kernels that this launches. It runs none of them."""
        device = self.decoder.device
        if device.type != "cuda" or backends.declines("portable", device, self.decoder.dtype):
            return
        from warploom.runtime import gpu_kernel  # Imports Triton.

        if gpu_kernel.precompiles and self.limits.policy.pads:
            with self._working("the model's activations (max_batch)"), gpu_kernel.compile_side_by_side():
                launch()

    def _run_every_shape(self) -> None:
        """Every kernel that a padded step can need, and no other. So no new shape waits for the compiler."""
        for shape in padded_shapes(self.limits.policy):
            self._forward(shape, self._inputs(shape))
            self._sampler(self._inputs(shape), self._processor_inputs(shape))
            if commits := self._commits_of(shape):
                commits.commit(self._drawn)

    @contextlib.contextmanager
    def _working(self, what: str, size: int = 0) -> Iterator[None]:
        stream = torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
        padded = modes.setting(modes.fixed_lengths, self.limits.policy.pads)
        with torch.inference_mode(), stream, padded, needs_memory(what, self.decoder.device, size):
            yield

    def _load(self, step: Step) -> Inputs:
        inputs, table = self._inputs(step.shape), step.page_table
        if self.draft and step.speculation:
            for draft_step in step.speculation.draft_steps:
                self.draft.propose(draft_step)
        self._buffers.open(step, inputs, self._drawn)
        if self._sent_table is None or not np.array_equal(table, self._sent_table):
            self._sent_table = None
            sent = send(table, self._words.new_empty(table.shape))
            self._page_table[:, :table.shape[0], :table.shape[2]] = sent.transpose(0, 1)
            self._sent_table = table
        for slot, tokens in step.seen.items():
            self._sampler.reset(slot, tokens)
        if self._history and step.speculation:
            self._history.load(step, step.speculation, inputs, self._page_table)
        return inputs

    def _output(self, step: Step, inputs: Inputs, scores: Sequence[Tensor]) -> SamplerOutput:
        report = None
        if self._history and step.speculation:
            self._history.accept(inputs, self._drawn, report := self._buffers.report(step.speculation.tracked))
            if commits := self._commits_of(step.shape):
                commits.commit(self._drawn)
        if step.processing and step.processing.counts_tokens:
            self._sampler.count(self._processor_inputs(step.shape), self._drawn, has_rejected=step.shape.verifies)
        tokens = self._buffers.take_tokens(step, inputs, self._drawn)
        logprobs = self._sampler.logprobs(step.logprobs, self._drawn) if step.logprobs else []
        return SamplerOutput(tokens, step.logprobs, logprobs, self._buffers.close(), scores, report)

    def _run(self, shape: Shape, inputs: Inputs) -> Tensor:
        forward, device = functools.partial(self._forward, shape, inputs), self.decoder.device
        pads, commits = self.limits.policy.pads, self._commits_of(shape)
        if forced_backend() is not None or checks_values() or not (pads or shape.decodes):
            return forward()
        if shape in self._graphs:
            if commits:
                commits.replayed(shape)
            return self._graphs[shape].replay()
        # Shapes are many, and a recording holds on to all of its activations.
        if not pads and any(other.rows != shape.rows for other in self._graphs):
            self._clear_graphs()
        graph = Graph(forward, device, beside=next(iter(self._graphs.values()), None))
        self._graphs[shape] = graph
        if commits:
            commits.capture(shape, graph)
            if graph.result is not graph.first_result:  # The commit reads what only a replay writes.
                return graph.replay()
        return graph.first_result  # A second run would update recurrent states twice.

    def _commits_of(self, shape: Shape) -> StateCommits | None:
        return self._commits if shape.width > 1 else None

    def _clear_graphs(self) -> None:
        self._graphs.clear()
        if self._commits:
            self._commits.forget_graphs()

    def _forward(self, shape: Shape, inputs: Inputs) -> Tensor:
        """Only operators and views, so that the CPU can record it."""
        with modes.setting(modes.verifying, shape.width > 1):
            return self._sample(shape, inputs, self._hidden(shape, inputs))

    def _sample(self, shape: Shape, inputs: Inputs, hidden: Tensor) -> Tensor:
        """`embed` serves to pick rows."""
        last = hidden if shape.decodes else embed(inputs.last_tokens, hidden)
        self.decoder.head(last, self._sampler.logits[:shape.draws])
        return self._sampler(inputs)

    def _hidden(self, shape: Shape, inputs: Inputs) -> Tensor:
        tables = self._page_table[:, :shape.rows, :pages_for(SHORT_CONTEXT) if shape.is_short else None].unbind()
        slots, groups = inputs.slots.unbind(), [place.group for place in self.limits.layout.places]
        sequences, mixers = Sequences(shape.rows, slots=inputs.state_slots, sources=inputs.state_sources), None
        if commits := self._commits_of(shape):
            sequences, mixers = commits.verifying(shape, inputs)
        elif not shape.decodes:
            sequences = sequences._replace(
                cu_seqlens=inputs.offsets, counts=inputs.counts, checkpoints=inputs.checkpoints
            )
        batch = Batch(
            inputs.ids, inputs.positions, [slots[group] for group in groups], [tables[group] for group in groups],
            inputs.kv_lens, self.caches, self._cos_sin, self.states, sequences,
            deferred=(inputs.pending, inputs.defers), mixers=mixers
        )
        if shape.rows > 1 and not shape.decodes:
            batch = batch._replace(cu_seqlens_q=inputs.offsets, max_seqlen_q=shape.tokens)
        return self.decoder(batch._replace(prefixes=SharedPrefixes()) if shape.shares else batch)


def _input_buffers_for(device: torch.device) -> type[InputBuffers]:
    """It outlives any `with backend(...)`, so a forced backend does not count."""
    if device.type != "cuda" or backends.declines("portable", device, torch.float32):
        return InputBuffers
    from warploom.engine.mapped_buffers import MappedInputBuffers  # Imports Triton.

    return MappedInputBuffers
