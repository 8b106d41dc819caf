"""Takes apart the words that checkpoints pack weights into. In all of them the first value has the lowest bits."""

from collections.abc import Sequence

import torch
from torch import Tensor


def as_bytes(stored: Tensor, rows: slice | Tensor, _device: torch.device) -> Tensor:
    """FP8 or int8. They stay on the host, so that a rank moves only its own columns."""
    return stored.view(torch.uint8)[rows]


def biased_bytes(stored: Tensor, rows: slice | Tensor, device: torch.device) -> Tensor:
    """int8 plus 128, packed along K."""
    return _bytes(stored[rows], device) ^ 128


def nibbles(stored: Tensor, rows: slice | Tensor, device: torch.device) -> Tensor:
    """Packed along K. Each byte is spread over two, which is far quicker than interleaving two tensors."""
    pairs = _bytes(stored[rows], device).to(torch.int16)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def on_device(words: Tensor, device: torch.device) -> Tensor:
    """Part of a transposed matrix travels in the order of its memory, or the host would transpose it."""
    return words.T.to(device).T if words.stride(0) < words.stride(1) else words.to(device)


def _bytes(words: Tensor, device: torch.device) -> Tensor:
    return on_device(words, device).contiguous().view(-1).view(torch.uint8).view(len(words), -1)


def split_rows(words: Tensor, bits: int, places: Sequence[int] | None = None) -> Tensor:
    """int32 words that are packed along N, as uint8 `[..., N, columns]`. A word's row i lies at `places[i]`."""
    words = words.contiguous()
    rows = [(words >> bits * place).to(torch.uint8) for place in places or range(32 // bits)]
    return torch.stack(rows, -2).flatten(-3, -2).bitwise_and_(2**bits - 1)
