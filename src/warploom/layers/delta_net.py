"""Gated DeltaNet: linear attention over a recurrent state. Ranks split the key heads, each with its value heads."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers.cache import Batch, StateSpec
from warploom.layers.linear import ColumnParallelLinear, RowParallelLinear
from warploom.layers.norm import Normed, Projection
from warploom.layers.parameter import Parameter, Scope
from warploom.layers.shard import Cut, Part
from warploom.ops.delta_rule import delta_mixer
from warploom.ops.delta_rule.call import Deferred


class DeltaHeads(NamedTuple):
    keys: int
    values: int
    key_dim: int
    value_dim: int


class DeltaNet:
    """One product gives q, k, v, the norm's gate z, and the gates b and a.

    Args:
        taps: The tokens that the convolution spans.
        interleaved: Whether each key head's rows are stored together, in `in_proj_qkvz` and `in_proj_ba`.
    """
    def __init__(self, at: Scope, width: int, heads: DeltaHeads, taps: int, eps: float, interleaved: bool) -> None:
        own, group = at.shard.span(heads.keys, "key heads of linear attention"), heads.values // heads.keys
        self.key_heads, self.group, self.eps, self.interleaved = len(own), group, eps, interleaved
        values = group * heads.value_dim
        self.widths = qkvz, ba = [heads.key_dim, heads.key_dim, values, values], [group, group]  # For each key head.

        def rows(*widths: int) -> tuple[int, list[range]]:
            """Of a tensor that has all key heads' rows of each width in turn: how many, and this rank's."""
            starts = [heads.keys * start for start in itertools.accumulate(widths, initial=0)]
            return starts[-1], [
                range(start + own.start * each, start + own.stop * each)
                for start, each in zip(starts, widths, strict=False)
            ]

        if interleaved:
            inputs, gates = {"in_proj_qkvz": rows(sum(qkvz))}, {"in_proj_ba": rows(sum(ba))}
        else:
            inputs = {"in_proj_qkv": rows(*qkvz[:3]), "in_proj_z": rows(values)}
            gates = {"in_proj_b": rows(group), "in_proj_a": rows(group)}
        # Quantised checkpoints often leave the gates as they were. One matrix would then hold all in 16 bits.
        stored = {name: at.encoding((at / name).name(), (size, width)) for name, (size, _) in (inputs | gates).items()}
        is_alike = len({encoding and encoding.name for encoding in stored.values()}) == 1
        modules = [inputs | gates] if is_alike else [inputs, gates]
        self.projections = [ColumnParallelLinear(at, each, width, bias=False) for each in modules]
        self.out = RowParallelLinear(at / "out_proj", width, heads.keys * values, rows(values)[1][0], bias=False)

        def float32(name: str, part: Part) -> Parameter:
            parameter = at.parameter({at.name(name): part})
            parameter.dtype = torch.float32
            return parameter

        (stored_channels, spans), channels = rows(*qkvz[:3]), len(own) * sum(qkvz[:3])
        conv = Part((stored_channels, 1, taps), Cut(0, tuple(spans)))
        self.conv = at.parameter({at.name("conv1d.weight"): conv}, (channels, taps))
        by_head = Part((heads.values,), Cut(0, tuple(rows(group)[1])))
        self.a_log, self.dt_bias = float32("A_log", by_head), float32("dt_bias", by_head)
        self.norm = float32("norm.weight", Part((heads.value_dim,)))
        self.state = at.state(StateSpec(len(own) * group, heads.key_dim, heads.value_dim, taps, channels))

    def __call__(self, x: Normed, batch: Batch) -> Projection:
        if len(self.projections) == 1:
            products = self.projections[0](x).split([self.key_heads * sum(each) for each in self.widths], 1)
        else:
            normed = x.compute()
            products = tuple(projection(normed) for projection in self.projections)
        (q, k, v, z), (b, a) = map(self._split, products, self.widths)
        v, z = (each.unflatten(2, (self.group, -1)) for each in (v, z))
        conv_state, state, updates = batch.states[self.state]
        mixer = functools.partial(
            delta_mixer, q, k, v, z, a, b, conv_weight=self.conv.value, a_log=self.a_log.value,
            dt_bias=self.dt_bias.value, norm=self.norm.value, eps=self.eps, positions=batch.positions,
            conv_state=conv_state, state=state,
            deferred=None if updates is None else Deferred(updates, *batch.deferred)
        )
        if batch.mixers is not None:
            batch.mixers.append(mixer)
        return self.out(mixer(sequences=batch.sequences).flatten(1))

    def _split(self, product: Tensor, widths: list[int]) -> list[Tensor]:
        """Views of `[tokens, key heads, width]`."""
        if self.interleaved:
            return [*product.unflatten(1, (self.key_heads, -1)).split(widths, 2)]
        parts = product.split([self.key_heads * width for width in widths], 1)
        return [part.unflatten(1, (self.key_heads, -1)) for part in parts]
