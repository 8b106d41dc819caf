"""What every step computes: causal attention over q, k and v of [batch, length, heads, 128]."""

import torch
from torch import Tensor

from tutorials.running import require

CASES = {"4 x 4096": (4, 4096, 32), "16 x 512": (16, 512, 32)}  # Batch, length and heads.
UNIT = "FLOP"


def sizes_of(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int, int]:
    """Batch, length and heads. Refuses what the steps do not handle."""
    if q.ndim != 4 or q.shape[1] % 256:
        wanted = "[batch, length, heads, 128] with a length that is a multiple of 256"
        raise ValueError(f"q: expected {wanted}, got {list(q.shape)}")
    batch, length, heads, _ = q.shape
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        require(name, tensor, (batch, length, heads, 128), torch.bfloat16)
    return batch, length, heads


def make(batch: int, length: int, heads: int, device: str = "cuda") -> dict[str, Tensor]:
    shape = (batch, length, heads, 128)
    return {name: torch.randn(shape, dtype=torch.bfloat16, device=device) for name in "qkv"}


def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In float64, a head at a time."""
    position = torch.arange(q.shape[1], device=q.device)
    is_later = position[None, :] > position[:, None]
    heads = []
    for queries, keys, values in zip(*(x.double().unbind(2) for x in (q, k, v)), strict=True):
        scores = queries @ keys.mT / 128**0.5
        heads.append(scores.masked_fill(is_later, -torch.inf).softmax(-1) @ values)
    return torch.stack(heads, 2)


def work(batch: int, length: int, heads: int) -> int:
    """Two products, of a multiply and an add for each term, over half of the square."""
    return 2 * 2 * batch * heads * length * length * 128 // 2
