"""Granite: a Llama with four multipliers; its mixtures of experts, with or without a shared one; and Granite 4."""

import dataclasses

from warploom.layers.attention import ALL_OF_THE_TABLE, NO_ROPE, Attention
from warploom.layers.mlp import MLP, ExpertNames, MoE
from warploom.layers.parameter import Scope
from warploom.models.config import Config
from warploom.models.llama import Llama

_SPELLINGS = (
    ExpertNames(
        "block_sparse_moe.router.layer.weight", ("block_sparse_moe.input_linear.weight",),
        "block_sparse_moe.output_linear.weight"
    ),
    ExpertNames.fused("block_sparse_moe", "router"),
)


class Granite(Llama, model_type="granite"):
    """Granite multiplies each block's output by r before it adds it into the residual stream.

    Here that stream is divided by r. Blocks then add in as they are, and the norms that read the stream give the same,
    with their epsilon divided by r squared.
    """
    def __init__(self, config: Config, at: Scope) -> None:
        r = config.number("residual_multiplier")
        gains = config.number("embedding_multiplier") / r, 1 / config.number("logits_scaling")
        super().__init__(dataclasses.replace(config, norm_eps=config.norm_eps / r**2), at, *gains)

    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        bias, scale = config.hf.attention_bias, config.number("attention_multiplier")
        return Attention(
            at, config.width, config.heads, scale=scale, qkv_bias=bias, o_bias=bias, rope=self.rope(config)
        )

    def rope(self, config: Config) -> slice:
        config.expect("position_embedding_type", "rope", None)
        return ALL_OF_THE_TABLE


class GraniteMoe(Granite, model_type="granitemoe"):
    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        shared = _shared_mlp(at, config) if getattr(config.hf, "shared_intermediate_size", 0) else None
        return MoE(at, config.width, config.mlp_width, **config.routing(), spellings=_SPELLINGS, shared=shared)


class GraniteMoeShared(GraniteMoe, model_type="granitemoeshared"):
    pass


class GraniteMoeHybrid(GraniteMoe, model_type="granitemoehybrid"):
    """Without Mamba layers. It may have the shared expert alone."""

    other_layer_types = ("attention",)

    def rope(self, config: Config) -> slice:
        config.expect("position_embedding_type", "rope", "nope", None)
        return ALL_OF_THE_TABLE if config.hf.position_embedding_type == "rope" else NO_ROPE

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        return _shared_mlp(at, config) if config.hf.num_local_experts == 0 else super().mlp(at, config, layer)


def _shared_mlp(at: Scope, config: Config) -> MLP:
    inner = config.size("shared_intermediate_size")
    return MLP(at / "shared_mlp", config.width, inner, names=("input_linear", "output_linear"))
