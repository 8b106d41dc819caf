"""Gemma 4's text model. Layers with no window have wider heads, and each layer ends by scaling the stream.

26B-A4B has experts beside each MLP. E2B and E4B have per-layer embeddings, and their last layers share the KV cache of
earlier ones.
"""

from typing import Any

from torch import Tensor

from warploom.layers.attention import Attention
from warploom.layers.cache import Batch
from warploom.layers.embedding import embedding_and_head
from warploom.layers.mlp import MLP, ExpertNames, MoE
from warploom.layers.norm import Projection, Residual, RMSNorm
from warploom.layers.parameter import Scope
from warploom.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInput
from warploom.models.config import Config, check_size, unsupported
from warploom.models.decoder import Decoder
from warploom.models.gemma import Gemma2, softcap
from warploom.ops.rowwise import scale_by_expert
from warploom.runtime import modes
from warploom.runtime.graph import between_kernels

_GATE, _UP, _DOWN = (f"experts.{{}}.{matrix}_proj.weight" for matrix in ("gate", "up", "down"))
_SPELLINGS = (
    ExpertNames("router.proj.weight", (_GATE, _UP), _DOWN),  # In quantised checkpoints.
    ExpertNames("router.proj.weight", ("experts.gate_up_proj",), "experts.down_proj"),
)


class Experts(MoE):
    """The router and the experts each read a norm of their own, and each expert has a scale."""
    def __init__(self, at: Scope, config: Config) -> None:
        width, eps, counts = config.width, config.norm_eps, config.routing("num_experts", "top_k_experts")
        super().__init__(
            at, width, config.size("moe_intermediate_size"), **counts, spellings=_SPELLINGS, act="gelu_tanh"
        )
        self.router_norm = RMSNorm(at / "router", width, eps, width**-0.5, tensor="scale")
        self.scales = at.scales("router.per_expert_scale", self.experts)
        self.norm = RMSNorm(at / "pre_feedforward_layernorm_2", width, eps)
        self.mlp_post_norm, self.post_norm = (RMSNorm(at / f"post_feedforward_layernorm_{n}", width, eps) for n in "12")

    def beside(self, mlp: Projection, x: Residual) -> Tensor:
        """The sum of its norm and the MLP's, which is whole on every rank."""
        total = self.mlp_post_norm.after(mlp).compute()
        _, logits = self.router_norm(x).compute_with_logits(self.router)
        return self.post_norm.after(self.mix(self.norm(x).compute(), logits)).with_norm(total, None, 0.0)

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        ids, weights = super()._route(logits)
        scale_by_expert(weights, ids, self.scales.value)
        return ids, weights


class Block:
    def __init__(self, at: Scope, config: Config, attention: Attention, input_dim: int) -> None:
        width, eps, self.attention = config.width, config.norm_eps, attention
        inner = config.mlp_width * (2 if config.hf.use_double_wide_mlp and not attention.stores else 1)
        self.attention_norm, self.attention_post_norm, self.mlp_norm = (
            RMSNorm(at / f"{name}_layernorm", width, eps) for name in ("input", "post_attention", "pre_feedforward")
        )
        self.mlp = MLP(at / "mlp", width, inner, act="gelu_tanh")
        self.experts = Experts(at, config) if getattr(config.hf, "enable_moe_block", False) else None
        self.mlp_post_norm = RMSNorm(
            (at.replicated() if self.experts else at) / "post_feedforward_layernorm", width, eps
        )
        self.per_layer = PerLayerInput(at, width, input_dim, eps) if input_dim else None
        self.scalar = at.scales("layer_scalar", 1)

    def __call__(self, x: Residual, batch: Batch, own_input: Tensor | None = None) -> None:
        x += self.attention_post_norm.after(self.attention(self.attention_norm(x), batch))
        mlp = self.mlp(self.mlp_norm(x))
        last = self.mlp_post_norm.after(self.experts.beside(mlp, x) if self.experts else mlp)
        if self.per_layer and own_input is not None:
            x += last
            last = self.per_layer(x, own_input)
        x += last._replace(scale=self.scalar.value)


class Gemma4(Decoder, model_type="gemma4_text", wrapped_in="gemma4"):
    windows, hidden_acts, rope_features = "by layer", Gemma2.hidden_acts, ("by layer type", "proportional")
    per_layer_settings = ("head_dim", "num_key_value_heads")
    blocks: list[Block]

    def __init__(self, config: Config, at: Scope) -> None:
        super().__init__(config, at)
        config.expect("use_bidirectional_attention", None, "vision")  # Text is then causal.
        width, eps, layers, model = config.width, config.norm_eps, len(config.windows), at / "model"
        self.embedding, self.head = embedding_and_head(
            model / "embed_tokens", at / "lm_head", config.vocabulary, width, tied=config.tied_head
        )
        self.head.cap = softcap(config, "final_logit_softcapping")
        self.norm = RMSNorm(model / "norm", width, eps, 1 / (self.head.cap or 1))
        dim, shared = (_count(config.hf, name) for name in ("hidden_size_per_layer_input", "num_kv_shared_layers"))
        self.blocks = []
        for layer in range(layers):
            attention = self.attention(model / "layers" / layer / "self_attn", layer, layer >= layers - shared)
            self.blocks.append(Block(model / "layers" / layer, config, attention, dim))
        self.per_layer = None
        if dim:
            config.expect("vocab_size_per_layer_input", config.vocabulary)
            self.per_layer = PerLayerEmbedding(model, config.vocabulary, self.embedding.own, width, layers, dim, eps)

    def attention(self, at: Scope, layer: int, shares_kv: bool) -> Attention:
        config, window, kv_from = self.config, self.config.windows[layer], None
        heads, bias = config.heads if window else config.full_heads or config.heads, config.hf.attention_bias
        if shares_kv:
            alike = [block.attention for block in self.blocks if block.attention.window == window]
            if not alike:
                supported = "few enough to leave a layer of each type with keys of its own"
                raise unsupported("num_kv_shared_layers", config.hf.num_kv_shared_layers, supported)
            kv_from = alike[-1]
            # The releases store these, though nothing reads them.
            at.optional.update(at.name(f"{module}.weight") for module in ("k_proj", "v_proj", "k_norm"))
        norms = [RMSNorm(at / f"{name}_norm", heads.dim, config.norm_eps) for name in ("q" if shares_kv else "qk")]
        return Attention(
            at, config.width, heads, window=window, scale=1.0, qkv_bias=bias, o_bias=bias, qk_norms=norms, v_norm=True,
            rope=config.rope.columns(window), proportional=True, k_eq_v=config.hf.attention_k_eq_v and not window,
            kv_from=kv_from
        )

    def __call__(self, batch: Batch) -> Tensor:
        x = self.embedding(batch.ids)
        inputs = self.per_layer(batch.ids, x.stream) if self.per_layer else None
        stream = x.stream
        between_kernels(lambda: stream.mul_(self.config.width**0.5))
        blocks = [*enumerate(self.blocks)]
        if modes.compiled_only.get() is not None:  # The first, and one of each kind.
            blocks[1:] = {(block.attention.window, block.attention.stores): (at, block)
                          for at, block in blocks}.values()
        for layer, block in blocks:
            block(x, batch, None if inputs is None else inputs[:, layer])
        return self.norm(x).compute()


class Gemma4Unified(Gemma4, model_type="gemma4_unified_text", wrapped_in="gemma4_unified"):
    """The 12B model. transformers would ignore its experts and per-layer embeddings."""
    def __init__(self, config: Config, at: Scope) -> None:
        config.expect("enable_moe_block", False)
        config.expect("hidden_size_per_layer_input", 0)
        super().__init__(config, at)


def _count(hf: Any, name: str) -> int:
    if (count := getattr(hf, name, 0)) != 0:
        check_size(name, count)
    return count
