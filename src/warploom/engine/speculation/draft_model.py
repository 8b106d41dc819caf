"""What `LLM` takes as `draft`: its checks, and the size of a draft model's cache."""

import dataclasses
import math
import os
from typing import Any

from warploom.engine.cache_layout import pages_for
from warploom.engine.limits import Drafter, EngineArgs, Limits
from warploom.engine.speculation.draft_cache import FIRST_WIDTH
from warploom.engine.text.loading import load_tokenizer
from warploom.models.checkpoints import open_checkpoint
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.decoder import Decoder
from warploom.models.loading import declare
from warploom.runtime import device
from warploom.runtime.errors import CheckpointError, InputError

_FOR_THE_DRAFT = 0.4  # Of the memory that the model's cache has left, which its activations need too.
_STEP_TOKENS = 1024


def drafter_of(draft: Any) -> Drafter | None:
    if draft is None:
        return None
    if not isinstance(draft, str | os.PathLike | Checkpoint) or draft == "":
        raise InputError(f"draft: expected 'lookup', a model's hub name or path, or None, got {draft!r}")
    return "lookup" if draft == "lookup" else "model"


def open_draft(draft: Any, model: Checkpoint, revision: str | None, ranks: int) -> Checkpoint:
    """Refuses one that cannot draft for this model, at this revision."""
    try:
        own = draft if isinstance(draft, Checkpoint) else open_checkpoint(draft)
    except CheckpointError as error:
        raise CheckpointError(f"draft: expected 'lookup', a model or None: {error}") from error
    if declare(own)[0].states:
        raise InputError(f"draft: {own.source} has recurrent layers, which a draft model may not have")
    if ranks > 1 and declare(model)[0].states:
        raise InputError(f"draft: {model.source} has recurrent layers, and so takes no drafts with tensor_parallel")
    refusal = f"draft: expected a model with the vocabulary of {model.source}, but {own.source} has"
    if own.config.vocabulary != model.config.vocabulary:
        raise InputError(f"{refusal} {own.config.vocabulary:,} tokens, and not {model.config.vocabulary:,}")
    if ours := _tokens(own, None):
        for id, token in sorted(_tokens(model, revision).items()):
            if ours.get(id, token) != token:
                raise InputError(f"{refusal} {ours[id]!r} as token {id}, and not {token!r}")
    return own


def draft_limits(decoder: Decoder, model: Limits, prefix_cache: bool) -> Limits:
    """A draft model's cache holds as many tokens as the model's, if memory allows."""
    rows = min(model.policy.max_batch, model.policy.verified_tokens // model.policy.widths[0])
    free = int(_FOR_THE_DRAFT * device.free_memory(decoder.device))
    limits = EngineArgs(max_batch=rows, prefix_cache=prefix_cache).limits(decoder, free)
    policy = limits.policy._replace(
        step_tokens=min(limits.policy.step_tokens, _STEP_TOKENS), shared_pages=math.inf, widths=(FIRST_WIDTH,),
        verified_tokens=FIRST_WIDTH * rows
    )
    pages = min(limits.pages, limits.layout.groups * pages_for(model.cache_tokens))
    return dataclasses.replace(limits, context=min(limits.context, model.context), pages=pages, policy=policy)


def _tokens(checkpoint: Checkpoint, revision: str | None) -> dict[int, str]:
    """By id, or none if it has no tokenizer. Added ones are left out: a fine-tune may rename those."""
    if not checkpoint.may_have_tokenizer:
        return {}
    try:
        tokenizer = load_tokenizer(checkpoint.tokenizer, revision)
    except CheckpointError:
        return {}
    added = set(tokenizer.added_tokens_decoder)
    return {id: token for token, id in tokenizer.get_vocab().items() if id not in added}
