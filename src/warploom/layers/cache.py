"""What a layer keeps between steps, and how a step finds it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from warploom.ops.attention import SharedPrefixes
from warploom.ops.delta_rule.call import Sequences

Mixing = Callable[..., Tensor]  # `delta_mixer`, with all arguments but `sequences`.


class CacheSpec(NamedTuple):
    """What a layer of attention keeps between steps: each token's keys and values, in pages."""

    kv_heads: int
    head_dim: int
    window: int | None  # The most tokens that a query reads. Pages behind it are given back.
    latent_dim: int | None = None  # If the values are so many first columns of the keys, and not stored.

    @property
    def width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def planes(self) -> int:
        """Keys and values, or only keys."""
        return 1 if self.latent_dim else 2


class StateSpec(NamedTuple):
    """What a recurrent layer keeps for each request, whatever its length."""

    heads: int
    key_dim: int
    value_dim: int
    taps: int  # Of its convolution, as are the channels.
    channels: int

    @property
    def elements(self) -> int:
        """Of its matrices."""
        return self.heads * self.key_dim * self.value_dim

    @property
    def update_width(self) -> int:
        """Of a head's deferred update."""
        return self.key_dim + self.value_dim + 1


class State(NamedTuple):
    """One recurrent layer's."""

    conv: Tensor  # [slots, taps, channels]
    matrices: Tensor  # float32 [slots, heads, key_dim, value_dim]
    updates: Tensor | None  # Those of `Deferred`.


class KVCache(NamedTuple):
    """One layer's `[pages, page_size, kv_heads, head_dim]`. FP8 and int4 have scales for each token and head."""

    keys: Tensor
    values: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


class Batch(NamedTuple):
    """The new tokens of one step, the caches, and where the tokens' requests lie in them."""

    ids: Tensor
    positions: Tensor
    slots: list[Tensor]  # One for each of `caches`, as are the page tables.
    page_tables: list[Tensor]
    kv_lens: Tensor
    caches: list[KVCache]
    cos_sin: Tensor
    states: list[State]
    sequences: Sequences  # Where the requests lie in the states, and which of their tokens are padding.
    cu_seqlens_q: Tensor | None = None  # Without it, all requests have equally many new tokens.
    max_seqlen_q: int | None = None
    prefixes: SharedPrefixes | None = None  # If requests share enough pages for attention to read them once.
    deferred: tuple[Tensor, ...] = ()  # `Deferred.pending` and `defers`, if the states have updates.
    mixers: list[Mixing] | None = None  # In a step with drafts, recurrent layers add theirs, to be run again.

    @property
    def decodes(self) -> bool:
        """Whether each request has one new token."""
        return self.cu_seqlens_q is None and len(self.ids) == len(self.kv_lens)
