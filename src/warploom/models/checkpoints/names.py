"""What transformers' families call their tensors: see `Checkpoint.names`.

A mixture has two spellings: that of the hub's checkpoints, and that of transformers' modules. An
"experts_" role holds the matrices of all experts in one tensor, and an "expert_" role only one's.
"""

import re
from collections.abc import Iterable, Mapping

Names = Mapping[str, str]


def _in_layer(block: str, **modules: str) -> dict[str, str]:
    return {role: f"model.layers.{{}}.{block}.{module}" for role, module in modules.items()}


def _one_by_one(block: str, gate: str, up: str, down: str) -> dict[str, str]:
    experts = _in_layer(block + ".experts.{}", expert_gate=gate, expert_up=up, expert_down=down)
    return DENSE | experts | _in_layer(block, router="gate")


def _fused(block: str, router: str) -> dict[str, str]:
    experts = _in_layer(
        block + ".experts", experts_gate_up="gate_up_proj", experts_down="down_proj"
    )
    return DENSE | experts | _in_layer(block, router=router)


DENSE = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "model.layers.{}.input_layernorm",
    "mlp_norm": "model.layers.{}.post_attention_layernorm",
    **_in_layer("self_attn", q="q_proj", k="k_proj", v="v_proj", o="o_proj"),
    **_in_layer("self_attn", q_norm="q_norm", k_norm="k_norm"),
    **_in_layer("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
}

MIXTRAL = (_one_by_one("block_sparse_moe", "w1", "w3", "w2"), _fused("mlp", "gate"))
QWEN3_MOE = (_one_by_one("mlp", "gate_proj", "up_proj", "down_proj"), _fused("mlp", "gate"))

_GRANITE_SHARED = _in_layer("shared_mlp", gate_up="input_linear", down="output_linear")
_GRANITE_ON_THE_HUB = _in_layer(
    "block_sparse_moe",
    router="router.layer", experts_gate_up="input_linear", experts_down="output_linear",
)  # fmt: skip
GRANITE_MOE = (
    DENSE | _GRANITE_ON_THE_HUB | _GRANITE_SHARED,
    _fused("block_sparse_moe", "router") | _GRANITE_SHARED,
)


def best_spelling(spellings: Iterable[Names], tensors: Iterable[str]) -> Names:
    """The one that finds the most roles among these tensors."""
    modules = {re.sub(r"\.\d+\.", ".{}.", name).removesuffix(".weight") for name in tensors}
    return max(spellings, key=lambda names: len(modules.intersection(names.values())))
