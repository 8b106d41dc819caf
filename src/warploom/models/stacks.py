"""Which of a checkpoint's tensors make up each of the decoder's weights, and in what dtype."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.config import Experts
from warploom.ops.grouped_gemm.weights import INT4, INT8, PACK
from warploom.runtime.checks import FP8
from warploom.runtime.errors import CheckpointError

Shape = tuple[int, ...]


class Stack(NamedTuple):
    """One of the decoder's weights: these stored tensors, one after the other in its memory."""

    parts: dict[str, Shape]
    shape: Shape
    dtype: torch.dtype | None = None  # None is the model's.
    gain: float = 1.0  # Multiplies what is stored.
    takes_fp8: bool = False  # Parts may be stored as FP8. Unless it is FP8 too, they are widened.
    rounded: bool = False  # Loading quantises it to `dtype`.


def plan_stacks(checkpoint: Checkpoint) -> dict[str, Stack]:
    """By the names that `Decoder` knows. The checkpoint may lack the parts, or not fit them."""
    config = checkpoint.config
    shape, tables = (config.vocabulary, config.width), _vocabulary_tables(checkpoint)
    stacks = {
        "embedding": _whole(tables["embedding"], shape)._replace(gain=config.embedding_gain),
        "norm": _whole(_weight_name(checkpoint, "norm"), (config.width,)),
    }
    if "head" in tables:
        stacks["head"] = _matrix(checkpoint, {tables["head"]: shape}, shape)
    if config.logits_gain != 1:
        stacks["norm"] = stacks["norm"]._replace(dtype=torch.float32, gain=config.logits_gain)
    for layer in range(config.layers):
        stacks |= {f"{layer}.{role}": stack for role, stack in _layer(checkpoint, layer).items()}
    return stacks


def with_quantization(stacks: dict[str, Stack], dtype: torch.dtype) -> dict[str, Stack]:
    """The same plan, in which every matrix but the routers is in this format of `quantize_weight`.

    A tied embedding stays as it is for its lookups, and the head becomes a copy. The head loses far
    more than any other matrix, so it is int8. So is a matrix whose K does not fit int4.
    """
    stacks = {"head": stacks["embedding"]._replace(takes_fp8=True)} | stacks

    def format_of(name: str) -> torch.dtype:
        layer, experts, _ = name.partition("experts_")  # `fused_moe` takes both in one format.
        names = [f"{layer}experts_gate_up", f"{layer}experts_down"] if experts else [name]
        fits = dtype != INT4 or all(stacks[each].shape[-1] % PACK == 0 for each in names)
        return dtype if fits and name != "head" else INT8

    return stacks | {
        name: stack._replace(dtype=format_of(name), rounded=True)
        for name, stack in stacks.items()
        if stack.takes_fp8 and not name.endswith(".router") and stack.dtype != dtype
    }


def table_names(checkpoint: Checkpoint) -> dict[str, str]:
    """What the embedding and the head are called, if they are stored."""
    roles = [role for role in ("embedding", "head") if role in checkpoint.names]
    return {role: _weight_name(checkpoint, role) for role in roles}


def _vocabulary_tables(checkpoint: Checkpoint) -> dict[str, str]:
    """The stored names of the embedding and, unless that serves as the head too, of the head.

    As in transformers, a tied pair may be stored under either name, and is untied if both are
    stored and differ. An embedding with a gain cannot serve as the head, so it is loaded twice.
    """
    tables, tensors = table_names(checkpoint), checkpoint.tensors
    if not checkpoint.config.tied_head:
        return tables
    stored = [name for name in tables.values() if name in tensors]
    if len(stored) == 2:
        is_fp8 = FP8 in _stored_dtypes(checkpoint, stored)
        if is_fp8 or not torch.equal(*(tensors[name].read() for name in stored)):
            return tables
    roles = ["embedding"] if checkpoint.config.embedding_gain == 1 else ["embedding", "head"]
    return dict.fromkeys(roles, stored[0] if stored else tables["embedding"])


def _layer(checkpoint: Checkpoint, layer: int) -> dict[str, Stack]:
    config, experts = checkpoint.config, checkpoint.config.experts_of(layer)
    width, mlp_width = config.width, config.mlp_width
    q_rows, kv_rows = config.q_heads * config.head_dim, config.kv_heads * config.head_dim
    norms = {"attention_norm": width, "mlp_norm": width}
    if config.qk_norm:
        norms |= {"q_norm": config.head_dim, "k_norm": config.head_dim}
    products = {  # Each one's parts with their rows, its columns, and whether it has a bias.
        "qkv": ({"q": q_rows, "k": kv_rows, "v": kv_rows}, width, config.qkv_bias),
        "o": ({"o": width}, q_rows, config.o_bias),
    }
    if experts is None or experts.shared:
        halves = {"gate": mlp_width, "up": mlp_width}
        gate_up = {"gate_up": 2 * mlp_width} if "gate_up" in checkpoint.names else halves
        products["gate_up"] = (gate_up, width, config.mlp_bias)
        products["down"] = ({"down": width}, mlp_width, config.mlp_bias)

    stacks = {
        role: _whole(_weight_name(checkpoint, role, layer), (size,)) for role, size in norms.items()
    }
    for role, (rows, columns, has_bias) in products.items():
        parts: dict[str, Shape] = {
            _weight_name(checkpoint, part, layer): (n, columns) for part, n in rows.items()
        }
        stacks[role] = _matrix(checkpoint, parts, (sum(rows.values()), columns))
        if has_bias:
            biases: dict[str, Shape] = {
                f"{checkpoint.names[part].format(layer)}.bias": (n,) for part, n in rows.items()
            }
            stacks[f"{role}_bias"] = Stack(biases, (sum(rows.values()),))
    return stacks if experts is None else stacks | _mixture(checkpoint, layer, experts)


def _mixture(checkpoint: Checkpoint, layer: int, experts: Experts) -> dict[str, Stack]:
    count, inner, width = experts.count, experts.width, checkpoint.config.width
    # Only the files' own size bounds the work of naming every expert's tensors.
    if "expert_down" in checkpoint.names and count * len(experts.layers) > len(checkpoint.tensors):
        raise CheckpointError(
            f"{checkpoint.source} holds {len(checkpoint.tensors):,} tensors, too few for its "
            f"config's {count:,} experts in each of {len(experts.layers):,} layers"
        )

    def matrices(role: str, halves: list[str], rows: int, columns: int) -> Stack:
        shape = (count, len(halves) * rows, columns)
        if role in checkpoint.names:
            return _matrix(checkpoint, {_weight_name(checkpoint, role, layer): shape}, shape)
        names = [_weight_name(checkpoint, h, layer, e) for e in range(count) for h in halves]
        return _matrix(checkpoint, dict.fromkeys(names, (rows, columns)), shape)

    gate_up = matrices("experts_gate_up", ["expert_gate", "expert_up"], inner, width)
    down = matrices("experts_down", ["expert_down"], width, inner)
    if gate_up.dtype != down.dtype:  # `fused_moe` takes both as FP8, or neither.
        gate_up, down = gate_up._replace(dtype=None), down._replace(dtype=None)

    name = _weight_name(checkpoint, "router", layer)
    router = _matrix(checkpoint, {name: (count, width)}, (count, width))
    if _stored_dtypes(checkpoint, [name]) & {torch.float32, torch.float64}:
        router = router._replace(dtype=torch.float32)  # Rounding it would change close choices.
    return {"router": router, "experts_gate_up": gate_up, "experts_down": down}


def _whole(name: str, shape: Shape) -> Stack:
    return Stack({name: shape}, shape)


def _matrix(checkpoint: Checkpoint, parts: dict[str, Shape], shape: Shape) -> Stack:
    all_fp8 = _stored_dtypes(checkpoint, parts) == {FP8}
    return Stack(parts, shape, FP8 if all_fp8 else None, takes_fp8=True)


def _stored_dtypes(checkpoint: Checkpoint, names: Iterable[str]) -> set[torch.dtype]:
    return {checkpoint.tensors[name].dtype for name in names if name in checkpoint.tensors}


def _weight_name(checkpoint: Checkpoint, role: str, *numbers: int) -> str:
    """Fused experts are no module in transformers, so their names may have no ".weight"."""
    module = checkpoint.names[role].format(*numbers)
    is_bare = role.startswith("experts_") and module.endswith("_proj")
    return module if is_bare else f"{module}.weight"
