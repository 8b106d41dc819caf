"""The gated delta rule, Gated DeltaNet's linear attention; and the whole mixer round it, which the engine runs."""

import functools

import torch
from torch import Tensor

from warploom.ops.delta_rule import reference
from warploom.ops.delta_rule.call import MAX_TAPS, Deferred, Mixer, Rule, Sequences
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import (
    FLOATS,
    INDICES,
    as_eps,
    check_head_dim,
    check_output,
    check_positive,
    check_range,
    check_rising,
    check_tensor,
    refuse_any,
    values_of,
)
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned


def _check_indices(call: Rule | Mixer) -> None:
    if call.cu_seqlens is not None:
        tokens = len(call.q)
        check_rising("cu_seqlens", call.cu_seqlens, tokens)
        if call.counts is None:  # Or padding may follow too.
            last = values_of(call.cu_seqlens)[-1:]
            refuse_any("cu_seqlens", last != tokens, lambda: f"expected offsets that end at {tokens}, got {last[0]}")
    for name in ("slots", "sources", "checkpoints"):
        if (indices := getattr(call, name)) is not None:
            check_range(name, indices, -1, len(call.state) - 1)
    if call.slots is not None:
        slots = values_of(call.slots.sort().values)
        repeats = (slots[1:] == slots[:-1]) & (slots[1:] >= 0)
        refuse_any("slots", repeats, lambda: f"expected each slot once, got {slots[1:][repeats][0]} again")


# The Hopper backend takes every call, and leaves to Triton what its own kernels do not fit.
_on_gpus = functools.partial(Operator, check_values=_check_indices, sm90_declines=lambda _: None)
_rule = _on_gpus(reference.gated_delta_rule, writes=("state", "out"))
_mixer = _on_gpus(reference.delta_mixer, writes=("conv_state", "state", "out", "updates"), is_listed=False)


@forward_only
@planned
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Runs each sequence's tokens through its state, and returns what they read from it, in v's shape.

    For each token and value head, in this order:

        S = exp(g) * S
        S = S + outer(k, beta * (v - k @ S))
        out = scale * q @ S

    Args:
        q: `[batch, length, key_heads, key_dim]`. With `cu_seqlens`, the batch axis is 1 or absent.
        k: Like q. Its heads should have a norm of at most 1, or the state can grow without bound.
        v: `[batch, length, value_heads, value_dim]`. Each key head serves as many neighbouring value heads.
        g: `[batch, length, value_heads]`, the log of the decay, at most 0. In q's dtype or float32.
        beta: Like g: how much of the error is written.
        state: float32 `[slots, value_heads, key_dim, value_dim]`, **updated in place**. Zeros start a sequence.
        slots: `[sequences]`, each one's index in `state`; by default its own. No slot may be given twice. A sequence
            with -1 is skipped, and gives zeros.
        cu_seqlens: `[sequences + 1]`, the offsets of packed sequences, from 0 to the count of tokens.
        scale: `key_dim ** -0.5` by default.
    """
    if cu_seqlens is None:
        leading: tuple[int | str, ...] = ("batch", "length")
    else:
        leading = (1, "tokens") if isinstance(q, Tensor) and q.ndim == 4 else ("tokens",)
    check_tensor("q", q, (*leading, "key_heads", "key_dim"), FLOATS)
    leading, dtype, device = tuple(q.shape[:-2]), q.dtype, q.device
    check_tensor("k", k, q.shape, dtype, device)
    check_tensor("v", v, (*leading, "value_heads", "value_dim"), dtype, device)
    if q.shape[-2] == 0 or v.shape[-2] == 0 or v.shape[-2] % q.shape[-2]:
        raise InputError(f"v: expected a multiple of q's {q.shape[-2]} heads, got {v.shape[-2]}")
    for name, gate in (("g", g), ("beta", beta)):
        check_tensor(name, gate, v.shape[:-1], (dtype, torch.float32), device)
    if scale is not None:
        check_positive("scale", scale)
    if cu_seqlens is None:
        sequences = Sequences(q.shape[0], q.shape[1], slots=slots)
    else:
        check_tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), INDICES, device)
        if cu_seqlens.shape[0] == 0:
            raise InputError("cu_seqlens: expected sequences + 1 offsets, got none")
        sequences = Sequences(cu_seqlens.shape[0] - 1, 0, cu_seqlens, slots=slots)
    _check_state(q, v, state, sequences)
    out = v.new_empty(v.shape)
    q, k, v, g, beta, packed = (x.flatten(0, len(leading) - 1) for x in (q, k, v, g, beta, out))
    _rule(Rule(q, k, v, g, beta, state, q.shape[2]**-0.5 if scale is None else float(scale), packed, *sequences))
    return out


def delta_mixer(
    q: Tensor, k: Tensor, v: Tensor, z: Tensor, a: Tensor, b: Tensor, *, conv_weight: Tensor, a_log: Tensor,
    dt_bias: Tensor, norm: Tensor, eps: float, positions: Tensor, conv_state: Tensor, state: Tensor,
    sequences: Sequences, deferred: Deferred | None = None
) -> Tensor:
    """All of a Gated DeltaNet layer between its projections. `Mixer` has the shapes.

    q, k and v pass a causal convolution and SiLU, and q and k an L2 norm. They then meet in `gated_delta_rule`, with
    `g = -exp(a_log) * softplus(a + dt_bias)` and `beta = sigmoid(b)`. Each head of that passes an RMSNorm, and is
    multiplied by `silu(z)`. Both states are updated in place.
    """
    check_tensor("q", q, ("tokens", "key_heads", "key_dim"), FLOATS)
    (tokens, key_heads, key_dim), dtype, device = q.shape, q.dtype, q.device
    check_tensor("k", k, q.shape, dtype, device)
    check_tensor("v", v, (tokens, key_heads, "group", "value_dim"), dtype, device)
    for name, tensor, shape in (("z", z, v.shape), ("a", a, v.shape[:3]), ("b", b, v.shape[:3])):
        check_tensor(name, tensor, shape, dtype, device)
    heads, value_dim = key_heads * v.shape[2], v.shape[3]
    channels, floats = 2 * key_heads * key_dim + heads * value_dim, (dtype, torch.float32)
    check_tensor("conv_weight", conv_weight, (channels, "taps"), floats, device)
    if not 1 <= (taps := conv_weight.shape[1]) <= MAX_TAPS:
        raise InputError(f"conv_weight: expected 1 to {MAX_TAPS} taps, got {taps}")
    for name, tensor, size in (("a_log", a_log, heads), ("dt_bias", dt_bias, heads), ("norm", norm, value_dim)):
        check_tensor(name, tensor, (size,), floats, device)
    check_tensor("positions", positions, (tokens,), INDICES, device)
    out = q.new_empty((tokens, heads, value_dim))
    _check_state(q, out, state, sequences)
    check_output("conv_state", conv_state, (state.shape[0], taps, channels), dtype, device)
    if deferred:
        sizes = (len(state), heads, "most pending", key_dim + value_dim + 1)
        check_tensor("updates", deferred.updates, sizes, state.dtype, device)
    tensors = q, k, v, z, a, b, conv_weight, a_log, dt_bias, norm
    written = conv_state, state, out, *(deferred or (None, None, None))
    _mixer(Mixer._make((*tensors, as_eps(eps), positions, *written, *sequences)))
    return out


def _check_state(q: Tensor, v: Tensor, state: Tensor, sequences: Sequences) -> None:
    check_head_dim("q", q)
    check_head_dim("v", v)
    shape = (
        sequences.batch if sequences.slots is None and sequences.writes else "slots", v.shape[-2], q.shape[-1],
        v.shape[-1]
    )
    check_output("state", state, shape, torch.float64 if q.dtype == torch.float64 else torch.float32, q.device)
    if sequences.slots is not None:
        check_tensor("slots", sequences.slots, (sequences.batch,), INDICES, q.device)
