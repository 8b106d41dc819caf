"""Gemma 2, with GELU, norms on both sides of each block, and capped scores and logits; and Gemma 3's text model."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from warploom.layers.attention import Attention
from warploom.layers.cache import Batch
from warploom.layers.mlp import MLP
from warploom.layers.norm import Residual, RMSNorm
from warploom.layers.parameter import Scope
from warploom.models.config import Config
from warploom.models.llama import Llama


@dataclass
class Block:
    attention_norm: RMSNorm
    attention: Attention
    attention_post_norm: RMSNorm
    mlp_norm: RMSNorm
    mlp: MLP
    mlp_post_norm: RMSNorm

    def __call__(self, x: Residual, batch: Batch) -> None:
        x += self.attention_post_norm.after(self.attention(self.attention_norm(x), batch))
        x += self.mlp_post_norm.after(self.mlp(self.mlp_norm(x)))


class Gemma2(Llama, model_type="gemma2"):
    """Gemma multiplies its embedding by the root of its width, which would cost a tied head a copy of its own.

    Here the residual stream is divided by that root instead: through the weights of the norms that add to it, and the
    epsilon of those that read it.
    """

    windows, norm_offset, hidden_acts = "by layer", 1.0, ("gelu_pytorch_tanh", "gelu_new")

    def __init__(self, config: Config, at: Scope) -> None:
        config.expect("use_bidirectional_attention", False, None)
        cap = softcap(config, "final_logit_softcapping")
        config = dataclasses.replace(config, norm_eps=config.norm_eps / config.width)
        super().__init__(config, at, logits_gain=1 / (cap or 1))
        self.head.cap = cap

    def block(self, at: Scope, layer: int) -> Block:
        config = self.config

        def post_norm(name: str) -> RMSNorm:
            return RMSNorm(at / name, config.width, config.hf.rms_norm_eps, config.width**-0.5, self.norm_offset)

        return Block(
            self.rms_norm(at / "input_layernorm"),
            self.attention(at / "self_attn", config, layer),
            post_norm("post_attention_layernorm"),
            self.rms_norm(at / "pre_feedforward_layernorm"),
            MLP(at / "mlp", config.width, config.mlp_width, act="gelu_tanh"),
            post_norm("post_feedforward_layernorm"),
        )

    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        return _attention(at, config, layer, softcap=softcap(config, "attn_logit_softcapping"))


class Gemma3(Gemma2, model_type="gemma3_text", wrapped_in="gemma3"):
    rope_features = ("by layer type",)

    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        config.expect("attn_logit_softcapping", None)  # transformers would ignore it.
        return _attention(
            at, config, layer, qk_norms=self.qk_norms(at), rope=config.rope.columns(config.windows[layer])
        )


def _attention(at: Scope, config: Config, layer: int, **options: Any) -> Attention:
    bias, scale = config.hf.attention_bias, config.number("query_pre_attn_scalar")**-0.5
    return Attention(
        at, config.width, config.heads, window=config.windows[layer], scale=scale, qkv_bias=bias, o_bias=bias, **options
    )


def softcap(config: Config, name: str) -> float | None:
    return None if getattr(config.hf, name) is None else config.number(name)
