"""The two operators around latent attention."""

import pytest
import torch

from tests.ops.harness import EXACT, assert_close, assert_matches_reference, in_float64, targets
from warploom.ops.head_linear import head_linear
from warploom.ops.store_latent import store_latent
from warploom.runtime.checks import FP8


def storing(t, heads, latent_dim, rope_dim, fp8):
    q, width = t.randn(3, heads, 8 + rope_dim), latent_dim + rope_dim
    kwargs = {
        "kv": t.randn(3, 16 + width)[:, 16:], "q_rope": q[..., 8:], "norm": t.randn(latent_dim), "eps": 0.1,
        "cos_sin": t.randn(9, rope_dim, dtype=torch.float32), "positions": t.tensor([8, 0, 3]),
        "cache": t.nan(2, 4, 1, width), "slots": t.tensor([6, -1, 1]), "q_out": t.nan(3, heads, width)[..., latent_dim:]
    }
    if fp8:
        return kwargs | {
            "cache": kwargs["cache"].to(FP8), "scale": t.nan(2, 4, 1, dtype=torch.float32), "interleaved": True
        }
    return kwargs | {"k_out": t.nan(*q.shape)[..., 8:]}


@targets(torch.bfloat16, backends=("cpu", "portable"))
@pytest.mark.parametrize("sizes", [(20, 512, 64, True), (3, 37, 6, False)])
def test_store_latent(target, sizes):
    kwargs = storing(target, *sizes)
    exact = in_float64(kwargs)
    exact.pop("scale", None)
    EXACT(store_latent, **exact)
    target(store_latent, **kwargs)
    if "scale" in kwargs:
        assert_close(kwargs["scale"], exact["cache"].abs().amax(-1) / 448)
        exact["cache"] /= kwargs["scale"].cpu()[..., None]
    for name in kwargs.keys() & {"kv", "q_rope", "cache", "q_out", "k_out"}:
        assert_close(kwargs[name], exact[name])


@targets(torch.bfloat16, backends=("cpu", "portable"))
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("tokens", "size_n", "size_k"), [(0, 8, 8), (1, 512, 128), (70, 37, 133)])
def test_head_linear(target, transposed, tokens, size_n, size_k):
    rows, columns = (size_k, size_n) if transposed else (size_n, size_k)
    kwargs = {
        "x": target.randn(tokens, 2, size_k + 16)[..., :size_k], "weight": target.randn(2, rows + 1, columns)[:, 1:],
        "transposed": transposed, "out": target.nan(tokens, 2, size_n + 16)[..., :size_n]
    }
    assert_matches_reference(target, head_linear, kwargs)
