"""transformers' attention interface on `attention` and `paged_attention`."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from warploom.integrations.transformers.mask import Mask
from warploom.ops.attention import attention, paged_attention
from warploom.runtime.autograd import forward_only
from warploom.runtime.errors import InputError

# Keywords that change the result. Models also pass on many that are not meant for attention.
_UNSUPPORTED = ("position_bias", "sinks", "indices", "block_indices", "head_mask", "cu_seq_lens_q")


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask | None, dropout: float = 0.0,
    scaling: float | None = None, is_causal: bool | None = None, sliding_window: int | None = None,
    softcap: float | None = None, s_aux: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    """From `[batch, heads, length, dim]` to `[batch, length, heads, dim]`.

    As in eager attention, a mask decides who sees whom. `is_causal` and `sliding_window` count only without one.
    """
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            _refuse(name)
    if dropout:
        _refuse("dropout, which model.eval() turns off")
    if kwargs.get("output_attentions"):
        _refuse("output_attentions")
    mask, sizes = attention_mask, (query.shape[0], query.shape[2], key.shape[2])
    if mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = Mask(sizes, bool(causal), sliding_window)
    elif not isinstance(mask, Mask):
        _refuse("a ready-made attention_mask, only one of padding, [batch, length]")
    elif mask.sizes != sizes:
        _refuse(f"a mask for {mask.sizes} requests, queries and keys in a layer that has {sizes}")

    tensors = [x.transpose(1, 2) for x in (query, key, value)]
    tensors = [x if x.stride(3) == 1 else x.contiguous() for x in tensors]
    if torch.is_autocast_enabled(query.device.type):
        tensors = [x.to(torch.get_autocast_dtype(query.device.type)) for x in tensors]
    q, k, v = tensors
    return _attend_forward(q, k, v, s_aux, mask=mask, scale=scaling, softcap=softcap), None


def _attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *, mask: Mask, **options: Any) -> Tensor:
    options |= {"causal": mask.causal, "window": mask.window, "sinks": sinks}
    if mask.packings is not None:
        queries, keys = mask.packings
        packed = attention(
            queries.pack(q), keys.pack(k), keys.pack(v), cu_seqlens_q=queries.offsets, cu_seqlens_k=keys.offsets,
            max_seqlen_q=q.shape[1], **options
        )
        return queries.unpack(packed)
    if mask.kv_lens is not None:  # Each request's cache is one page.
        table = torch.arange(q.shape[0], device=q.device)[:, None]
        out = paged_attention(q.flatten(0, 1), k, v, table, mask.kv_lens, **options)
        return out.unflatten(0, q.shape[:2])
    return attention(q, k, v, **options)


_attend_forward = forward_only(_attend, 'attn_implementation="warploom" has no backward pass. Train with another one.')


def _refuse(what: str) -> NoReturn:
    raise InputError(f'attn_implementation="warploom" does not take {what}. Use another one.')
