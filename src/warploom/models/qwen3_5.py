"""Qwen3.5 and Qwen3-Next: most layers are Gated DeltaNet, and the others attention with a gate on its result."""

from collections.abc import Callable

from warploom.layers.attention import Attention
from warploom.layers.cache import Batch
from warploom.layers.delta_net import DeltaHeads, DeltaNet
from warploom.layers.mlp import MLP, MoE
from warploom.layers.norm import Residual
from warploom.layers.parameter import Scope
from warploom.models.config import Config, check_size, unsupported
from warploom.models.llama import Block, Llama
from warploom.models.qwen import has_experts, moe_with_gated_shared_expert
from warploom.ops.delta_rule.call import MAX_TAPS
from warploom.runtime.checks import MAX_HEAD_DIM

# Released configs state these, and transformers does not read them.
_GATES = {"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")}
_MOST = {"linear_key_head_dim": MAX_HEAD_DIM, "linear_value_head_dim": MAX_HEAD_DIM, "linear_conv_kernel_dim": MAX_TAPS}


class Qwen3_5(Llama, model_type="qwen3_5_text", wrapped_in="qwen3_5"):
    """For text, all three sections of its M-RoPE have the same position, which makes that plain RoPE."""

    other_layer_types = ("linear_attention",)
    rope_features = ("partial",)
    norm_offset = 1.0
    interleaves_projections = False

    def __init__(self, config: Config, at: Scope) -> None:
        for name, allowed in _GATES.items():
            if (value := getattr(config.hf, name, allowed[0])) not in allowed:
                raise unsupported(name, value, allowed[0])
        super().__init__(config, at)

    def block(self, at: Scope, layer: int) -> Callable[[Residual, Batch], None]:
        config = self.config
        if config.hf.layer_types[layer] != "linear_attention":
            return super().block(at, layer)
        return Block(
            self.rms_norm(at / "input_layernorm"),
            self.delta_net(at / "linear_attn", config),
            self.rms_norm(at / "post_attention_layernorm"),
            self.mlp(at, config, layer),
        )

    def delta_net(self, at: Scope, config: Config) -> DeltaNet:
        for name, most in _MOST.items():
            check_size(name, getattr(config.hf, name), most)
        key_dim, value_dim, taps = map(config.size, _MOST)
        keys, values = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
        if values % keys:
            raise unsupported("linear_num_value_heads", values, f"a multiple of the {keys} key heads")
        heads = DeltaHeads(keys, values, key_dim, value_dim)
        return DeltaNet(at, config.width, heads, taps, config.norm_eps, self.interleaves_projections)

    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        bias = config.hf.attention_bias
        return Attention(
            at, config.width, config.heads, qkv_bias=bias, o_bias=bias, qk_norms=self.qk_norms(at), gated=True
        )

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        return MLP(at / "mlp", config.width, config.mlp_width)


class Qwen3_5Moe(Qwen3_5, model_type="qwen3_5_moe_text", wrapped_in="qwen3_5_moe"):
    def mlp(self, at: Scope, config: Config, layer: int) -> MoE:
        return moe_with_gated_shared_expert(at, config, renormalize=True)


class Qwen3Next(Qwen3_5, model_type="qwen3_next"):
    interleaves_projections = True

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        if has_experts(config, layer):
            return moe_with_gated_shared_expert(at, config, config.hf.norm_topk_prob)
        return super().mlp(at, config, layer)
