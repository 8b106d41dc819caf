"""Arguments of the delta rule and of its mixer, as views of one projection, and their check."""

import torch
from torch.nn.functional import normalize

import warploom
from tests.ops.attention_cases import offsets
from tests.ops.harness import assert_close, in_float64
from warploom.ops.delta_rule.call import CHUNK, Sequences


def rule(t, lengths, heads=(1, 2), dims=(32, 16), slots=True, decay=0.1, alike=0.0):
    """A list of lengths is packed, and a tuple is `(batch, length)`. `alike` draws the keys towards one."""
    (key_heads, value_heads), (key_dim, value_dim), is_packed = heads, dims, isinstance(lengths, list)
    leading, batch = ((sum(lengths),), len(lengths)) if is_packed else (lengths, lengths[0])
    keys = torch.randn(*leading, 2 * key_heads, key_dim) + alike * torch.randn(key_dim)
    q, k = t.tensor(normalize(keys, dim=-1), t.dtype).split(key_heads, -2)
    kwargs = {
        "q": q, "k": k, "v": t.randn(*leading, value_heads + 1, value_dim)[..., 1:, :],
        "g": t.tensor(-decay * torch.rand(*leading, value_heads), torch.float32),
        "beta": t.tensor(torch.rand(*leading, value_heads + 1), t.dtype)[..., 1:],
        "state": t.randn(batch + 2 * slots, value_heads + 1, key_dim, value_dim, dtype=torch.float32)[:, 1:]
    }
    kwargs |= {"cu_seqlens": offsets(t, lengths)} if is_packed else {}
    return kwargs | ({"slots": t.tensor(torch.randperm(batch + 2)[:batch])} if slots else {})


def mixer(t, lengths, heads=(2, 4), dims=(16, 32), taps=4):
    """A step as the engine packs it, of a list of lengths, or of so many requests that decode.

    Padding stands before the first row, and one more row is all padding. Rows take turns to start from a state of their
    own, from zeros and from another slot. Each whole chunk leaves a checkpoint.
    """
    (key_heads, value_heads), (key_dim, value_dim), decodes = heads, dims, isinstance(lengths, int)
    counts = [*([1] * lengths if decodes else lengths), 0]
    spans = [1] * len(counts) if decodes else [counts[0] + 70, *counts[1:]]
    rows, tokens, group = len(counts), sum(spans), value_heads // key_heads
    positions, checkpoints, slots = torch.zeros(tokens), torch.full((tokens,), -1), 2 * rows
    for row, (count, end) in enumerate(zip(counts, torch.tensor(spans).cumsum(0).tolist(), strict=True)):
        positions[end - count:end] = torch.arange(count) + (0 if row % 3 == 1 else 61 + row)
        for token in range(end - count + CHUNK - 1, end, CHUNK):
            checkpoints[token], slots = slots, slots + 1
    sources = [(row, -1, rows + row)[row % 3] for row in range(rows)]
    indices = {"slots": [*range(rows - 1), -1], "sources": sources}
    if not decodes:
        indices |= {"cu_seqlens": offsets(t, spans), "counts": counts, "checkpoints": checkpoints}
    sequences = Sequences(rows, **{name: t.tensor(each, torch.int64) for name, each in indices.items()})

    widths = [key_dim, key_dim, group * value_dim, group * value_dim]
    q, k, v, z = t.randn(tokens, key_heads, sum(widths)).split(widths, 2)
    b, a = (3 * t.randn(tokens, key_heads, 2 * group)).split(group, 2)
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    return {
        "q": q, "k": k, "v": v.unflatten(2, (group, -1)), "z": z.unflatten(2, (group, -1)), "a": a, "b": b,
        "conv_weight": t.randn(channels, taps), "a_log": t.randn(value_heads, dtype=torch.float32) - 2,
        "dt_bias": t.randn(value_heads, dtype=torch.float32), "norm": t.randn(value_dim, dtype=torch.float32),
        "eps": 1e-2, "positions": t.tensor(positions, torch.int64), "conv_state": t.randn(slots, taps, channels),
        "state": t.randn(slots, value_heads, key_dim, value_dim, dtype=torch.float32), "sequences": sequences
    }


def drafts(t):
    """A step that verifies three rows of 8 tokens, of which the last is all padding."""
    sequences = Sequences(3, 8, counts=t.tensor([8, 3, 0], torch.int64), sources=t.tensor([5, 1, 0], torch.int64))
    return mixer(t, 23) | {"sequences": sequences, "positions": t.tensor(range(60, 84), torch.int64)}


def assert_matches_float64(t, operator, kwargs):
    """The result and every slot of the states."""
    exact = in_float64(kwargs)
    if "sequences" in kwargs:
        exact["sequences"] = Sequences(**in_float64(kwargs["sequences"]._asdict()))
    with warploom.backend("reference"):
        expected = operator(**exact)
    actual = t(operator, **kwargs)
    assert actual.dtype == t.dtype
    is_rounded = t.dtype != torch.float32 and (t.backend in ("portable", "hopper") or "sequences" in kwargs)
    for result, wanted in ((actual, expected), (kwargs["state"], exact["state"])):
        if is_rounded:
            assert_close_in_rows(result, wanted, torch.finfo(t.dtype).eps)
        else:
            assert_close(result, wanted)
    if "conv_state" in kwargs:
        assert torch.equal(kwargs["conv_state"].cpu().double(), exact["conv_state"])


def assert_close_in_rows(actual, expected, unit):
    """For results whose terms were rounded to 16 bits, between kernels or on tensor cores.

    A value has some six roundings of a fifth of a unit behind it. The whole may be off by a unit, and a row by two.
    """
    error, sizes = (actual.cpu().double() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert error.norm() <= unit * sizes.norm()
    assert (error <= 2 * unit * sizes.maximum(sizes.square().mean().sqrt())).all()
