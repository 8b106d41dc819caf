"""HPC-Ops' sampler, in which 0 turns a setting off and the seen tokens are a table of bits."""

import enum
import functools

import torch
from torch import Tensor

from warploom.ops.sample import check_setting, sample
from warploom.runtime.checks import FLOATS, INDICES, check_range, check_tensor
from warploom.runtime.errors import InputError

Setting = Tensor | float

_NAMES_IN_SAMPLE = {"topk": "top_k", "topp": "top_p"}


class SoftmaxPolicy(enum.IntEnum):
    """Whose probability top-p adds up: the whole vocabulary's, or the top k's."""

    NONE = 0
    BEFORE_TOPK = 1
    AFTER_TOPK = 2


def fused_sampler(
    logits: Tensor, *, penalty_mask: Tensor | None = None, slot_id: Tensor | None = None,
    repetition_penalty: Setting = 0.0, temperature: Setting = 0.0, softmax_policy: int = SoftmaxPolicy.NONE,
    topk: Tensor | int = 0, topp: Setting = 0.0, max_topk: int = 32, gumbel_noise: Tensor | None = None,
    draft_token_ids: Tensor | None = None, seed: int = 0
) -> Tensor:
    """int32 ids `[batch, 1]`. Each setting is a number or one value a row.

    A call that sets only `temperature` draws from the whole vocabulary. Any other draws from at most `max_topk` tokens.

    Args:
        penalty_mask: uint8 `[slots, vocabulary / 8]`: token t is bit `t % 8` of byte `t // 8`. Row b is penalised by
            the bits of `slot_id[b]`, and sets the bit of what it draws.
        draft_token_ids: `[batch]`: a token that the row must not draw, or -1.
        seed: Above 0, unless `gumbel_noise` is given. Each call draws new noise from it.
    """
    check_tensor("logits", logits, ("batch", "vocabulary"), FLOATS)
    if softmax_policy not in tuple(SoftmaxPolicy):
        raise InputError(f"softmax_policy: expected 0, 1 or 2, got {softmax_policy!r}")
    if max_topk not in (32, 64):
        raise InputError(f"max_topk: expected 32 or 64, got {max_topk!r}")
    if _is_set(topp) and not (_is_set(topk) and softmax_policy):
        raise InputError("topp: expected 0, unless topk and softmax_policy are set")
    if gumbel_noise is None and not (isinstance(seed, int) and 0 < seed < 2**63):
        raise InputError(f"seed: expected a whole number from 1, or gumbel_noise, got {seed!r}")
    seen = _seen_tokens(penalty_mask, slot_id, logits)
    others = (repetition_penalty, softmax_policy, topk, topp)
    is_plain = _is_set(temperature) and seen is None and not any(map(_is_set, others))
    if draft_token_ids is not None:
        if not is_plain:
            raise InputError("draft_token_ids: expected None, unless temperature alone is set")
        check_tensor("draft_token_ids", draft_token_ids, logits.shape[:1], INDICES, logits.device)
        tokens = torch.arange(logits.shape[1], device=logits.device)
        logits = logits.masked_fill(tokens == draft_token_ids[:, None], -torch.inf)

    penalty = _per_row("repetition_penalty", repetition_penalty, 1.0, logits)
    temperature = _per_row("temperature", temperature, 1.0, logits)
    top_p = _per_row("topp", topp, 1.0, logits)
    top_k = _per_row("topk", topk, 0 if is_plain else max_topk, logits).clamp(max=max_topk)
    if softmax_policy == SoftmaxPolicy.BEFORE_TOPK and _is_set(topp):
        top_p = top_p / _share_of_top_k(logits, seen, penalty, temperature, top_k, max_topk)
    seeds, offsets = _next_draws(seed, logits) if gumbel_noise is None else (None, None)
    ids = sample(
        logits,
        temperature=temperature.where(top_k != 1, 0.0),  # Of tied best tokens, the first.
        top_k=top_k,
        top_p=top_p.clamp(max=1),
        seen=seen,
        repetition_penalty=1.0 if seen is None else penalty,
        seeds=seeds,
        offsets=offsets,
        noise=gumbel_noise
    )
    if penalty_mask is not None and slot_id is not None:
        _set_bits(penalty_mask, slot_id, ids)
    return ids.int()[:, None]


def _is_set(setting: Setting) -> bool:
    return isinstance(setting, Tensor) or setting != 0


def _per_row(name: str, setting: Setting, off: float, logits: Tensor) -> Tensor:
    """One value a row, with `off` in place of 0."""
    dtypes = INDICES if name == "topk" else (torch.float32,)
    if isinstance(setting, Tensor):
        check_tensor(name, setting, logits.shape[:1], dtypes, logits.device)
        return setting.where(setting > 0, off)
    check_setting(_NAMES_IN_SAMPLE.get(name, name), setting or off, name)
    return logits.new_full(logits.shape[:1], setting or off, dtype=dtypes[-1])


def _share_of_top_k(
    logits: Tensor, seen: Tensor | None, penalty: Tensor, temperature: Tensor, top_k: Tensor, max_topk: int
) -> Tensor:
    """The probability that top-k keeps. `sample`'s top-p counts in parts of it."""
    scores, penalty = logits.float(), penalty[:, None]
    if seen is not None:
        scores = scores.where(~seen, torch.where(scores > 0, scores / penalty, scores * penalty))
    probabilities = (scores / temperature[:, None]).softmax(1)
    best = probabilities.topk(min(max_topk, probabilities.shape[1])).values
    last = best.gather(1, top_k.long().clamp(max=best.shape[1])[:, None] - 1)
    return probabilities.where(probabilities >= last, 0.0).sum(1).nan_to_num(1.0)


def _seen_tokens(mask: Tensor | None, slot_id: Tensor | None, logits: Tensor) -> Tensor | None:
    if mask is None and slot_id is None:
        return None
    if mask is None or slot_id is None:
        raise InputError("penalty_mask and slot_id: expected both or neither, got one")
    (batch, vocabulary), device = logits.shape, logits.device
    check_tensor("penalty_mask", mask, ("slots", "vocabulary / 8"), torch.uint8, device)
    if 8 * mask.shape[1] < vocabulary:
        raise InputError(f"penalty_mask: expected {vocabulary} bits a row, got {8 * mask.shape[1]}")
    check_tensor("slot_id", slot_id, (batch,), INDICES, device)
    if mask.is_cpu and not torch.compiler.is_compiling():
        check_range("slot_id", slot_id, 0, mask.shape[0] - 1)
    bits = mask[slot_id, :, None] >> torch.arange(8, dtype=torch.uint8, device=device)
    return (bits & 1).view(torch.bool).flatten(1)[:, :vocabulary]


def _set_bits(mask: Tensor, slot_id: Tensor, ids: Tensor) -> None:
    """Rows that meet in one byte all write the bits of all of them. An id of -1 has none."""
    byte, bit = ids.clamp(min=0) // 8, torch.arange(8, device=ids.device)
    meet = (slot_id[:, None] == slot_id) & (byte[:, None] == byte)
    drawn = (meet[..., None] & (ids[:, None] - 8 * byte[:, None] == bit)).any(1)
    mask[slot_id, byte] |= (drawn.long() << bit).sum(1).to(torch.uint8)


def _next_draws(seed: int, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Seeds and offsets. The count lives on the device, so each replay of a graph moves on."""
    count, batch = _count_of_draws(logits.device), logits.shape[0]
    offsets = count + torch.arange(batch, device=logits.device)
    count += batch
    return torch.full_like(offsets, seed), offsets


@functools.cache
def _count_of_draws(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Later calls may come from outside that mode.
        return torch.zeros((), dtype=torch.int64, device=device)
