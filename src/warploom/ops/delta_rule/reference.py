"""The gated delta rule and Gated DeltaNet's mixer in plain PyTorch, a token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from warploom.ops.delta_rule.call import L2_EPS, Deferred, Mixer, Rule, Sequences
from warploom.primitives.reference import normalize, widen


def gated_delta_rule(call: Rule, deferred: Deferred | None = None, decodes: bool = False) -> None:
    group = call.v.shape[1] // call.k.shape[1]
    q, k = (widen(x).repeat_interleave(group, 1) for x in (call.q, call.k))
    v, decay, beta = widen(call.v), widen(call.g).exp(), widen(call.beta)
    call.out.zero_()
    for row, source, token, state in _steps(call.sequences, call.state):
        pending = int(deferred.pending[row]) if deferred else 0
        if defers := deferred and decodes and deferred.defers[row]:
            state = state.clone()
        for update in deferred.updates[source, :, :pending].unbind(1) if deferred else ():
            key, error, g = update.split([*state.shape[1:], 1], 1)
            state.mul_(g.exp()[:, None]).add_(key[:, :, None] * error[:, None])
        state *= decay[token, :, None, None]
        error = beta[token, :, None] * (v[token] - (k[token, :, :, None] * state).sum(1))
        state += k[token, :, :, None] * error[:, None]
        call.out[token] = call.scale * (q[token, :, :, None] * state).sum(1)
        if deferred and defers:
            deferred.updates[source, :, pending] = torch.cat([k[token], error, widen(call.g)[token, :, None]], 1)


def delta_mixer(call: Mixer) -> None:
    rule, taps = call.rule(), call.conv_weight.shape[1]
    x = torch.cat([each.flatten(1) for each in (call.q, call.k, call.v)], 1)
    mixed = torch.zeros_like(widen(x))
    for *_, token, ring in _steps(call.sequences, call.conv_state):
        newest = int(call.positions[token]) % taps
        ring[newest] = x[token]
        mixed[token] = silu((widen(ring).roll(-1 - newest, 0) * call.conv_weight.T).sum(0))
    q, k, v = mixed.split([each.shape[1:].numel() for each in (rule.q, rule.k, rule.v)], 1)
    for target, heads in ((rule.q, q.view_as(rule.q)), (rule.k, k.view_as(rule.k))):
        target.copy_(heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_EPS))
    rule.v.copy_(v.view_as(rule.v))
    rule.g.copy_(-widen(call.a_log).exp() * softplus(widen(call.a).flatten(1) + call.dt_bias))
    rule.beta.copy_(widen(call.b).flatten(1).sigmoid())
    gated_delta_rule(rule, call.deferred, call.decodes)
    call.out.copy_(normalize(widen(call.out), call.norm, call.eps) * silu(widen(call.z).flatten(1, 2)))


def _steps(sequences: Sequences, states: Tensor) -> Iterator[tuple[int, int, int, Tensor]]:
    """Each real token, with its sequence, source and state. The caller changes that, and it is then stored."""
    batch, length, cu_seqlens, counts, slots, sources, checkpoints = sequences
    for row in range(batch):
        start, end = (row * length, (row + 1) * length) if cu_seqlens is None else cu_seqlens[row:row + 2].tolist()
        slot = row if slots is None else int(slots[row])
        if slot < 0:
            continue
        source = slot if sources is None else int(sources[row])
        state = states[source].clone() if source >= 0 else torch.zeros_like(states[0])
        for token in range(start if counts is None else end - int(counts[row]), end):
            yield row, source, token, state
            if checkpoints is not None and checkpoints[token] >= 0:
                states[checkpoints[token]] = state
            if token == end - 1 and sequences.writes:
                states[slot] = state
