"""The checked calls of the delta rule and of the operators round it. Tokens are packed along the first axis."""

from typing import NamedTuple

from torch import Tensor

CHUNK = 64  # Tokens that the tensor cores take at once.
MAX_TAPS = 8  # Of the convolution.
L2_EPS = 1e-6  # Under the root of q's and k's norm.


class Sequences(NamedTuple):
    """Where each sequence's tokens and states lie. Kernels take it as one argument."""

    batch: int
    length: int = 1  # Of each, without `cu_seqlens`.
    cu_seqlens: Tensor | None = None
    counts: Tensor | None = None  # Only so many last tokens of each are real. Padding stands before them, and gives 0.
    slots: Tensor | None = None  # Of the state that it leaves; by default its own index. With -1, all of it is padding.
    # Of the state that it starts from; by default its slot. -1 is a state of zeros. With sources and no slots,
    # sequences leave no state, as when drafts are verified.
    sources: Tensor | None = None
    # For each token, a slot that gets the state after it too, or -1. Only a sequence's every `CHUNK`th may have one.
    checkpoints: Tensor | None = None

    @property
    def writes(self) -> bool:
        return self.sources is None or self.slots is not None


class Deferred(NamedTuple):
    """Lets a decode step leave a state unwritten, which nearly halves its traffic. Only GPUs and the reference take it.

    An *update* is one token's `S = exp(g) * S + outer(key, error)`. A sequence's true state is that of its source after
    its pending updates. Only a sequence with a source may have any, and then it has one real token, or a draft.
    """

    updates: Tensor  # [slots, value heads, most pending, key dim + value dim + 1]: key, error and g.
    pending: Tensor  # [sequences]
    # [sequences]: whether a decode step adds an update in place of writing the state. That needs room for it, and a
    # source that is the slot. All other steps write the true state.
    defers: Tensor


class Rule(NamedTuple):
    q: Tensor  # [tokens, key heads, key dim], as is k.
    k: Tensor
    v: Tensor  # [tokens, value heads, value dim], as is out.
    g: Tensor  # [tokens, value heads], as is beta.
    beta: Tensor
    state: Tensor  # [slots, value heads, key dim, value dim]
    scale: float
    out: Tensor
    batch: int  # This and the rest are a `Sequences`: torch's schemas do not nest.
    length: int
    cu_seqlens: Tensor | None
    counts: Tensor | None
    slots: Tensor | None
    sources: Tensor | None
    checkpoints: Tensor | None

    @property
    def sequences(self) -> Sequences:
        return Sequences._make(self[-len(Sequences._fields):])


class Mixer(NamedTuple):
    """A Gated DeltaNet layer between its projections. Value heads come as `[key heads, group]`, with any strides."""

    q: Tensor  # [tokens, key heads, key dim], as is k.
    k: Tensor
    v: Tensor  # [tokens, key heads, group, value dim], as is z.
    z: Tensor
    a: Tensor  # [tokens, key heads, group], as is b.
    b: Tensor
    conv_weight: Tensor  # [channels, taps]. The channels are all of q's, then k's, then v's.
    a_log: Tensor  # [value heads], as is dt_bias.
    dt_bias: Tensor
    norm: Tensor  # [value dim]
    eps: float
    positions: Tensor  # [tokens]
    # [slots, taps, channels]: a ring, with the input at position p in row `p % taps`. A new token overwrites the one
    # row that its convolution does not read, so programs that share a head need not wait for each other.
    conv_state: Tensor
    state: Tensor
    out: Tensor  # [tokens, value heads, value dim]
    updates: Tensor | None  # These three are a `Deferred`.
    pending: Tensor | None
    defers: Tensor | None
    batch: int
    length: int
    cu_seqlens: Tensor | None
    counts: Tensor | None
    slots: Tensor | None
    sources: Tensor | None
    checkpoints: Tensor | None

    @property
    def sequences(self) -> Sequences:
        return Sequences._make(self[-len(Sequences._fields):])

    @property
    def decodes(self) -> bool:
        return self.cu_seqlens is None and self.length == 1 and self.sequences.writes

    @property
    def deferred(self) -> Deferred | None:
        return None if self.updates is None else Deferred._make((self.updates, self.pending, self.defers))

    def rule(self) -> Rule:
        """The call in its middle, with inputs that the convolution has yet to fill."""
        q, k, v = (x.new_empty(x.shape) for x in (self.q, self.k, self.out))
        g, beta = (self.state.new_empty(self.out.shape[:2]) for _ in range(2))
        return Rule(q, k, v, g, beta, self.state, q.shape[2]**-0.5, self.out, *self.sequences)
