"""XingLing: a Llama with a bias on every matrix, heads of 64 and a tied head, whose RoPE turns the other way."""

from warploom.layers.attention import Attention, Heads
from warploom.layers.embedding import embedding_and_head
from warploom.layers.mlp import MLP
from warploom.layers.norm import RMSNorm
from warploom.layers.parameter import Scope
from warploom.models.config import Config, Rope, RopeTable
from warploom.models.decoder import Decoder
from warploom.models.llama import Block

HEAD_DIM, _CONTEXT, _ROPE_THETA = 64, 768, 10000.0
_NORM_EPS = 2.0**-23  # What it was trained with: torch's default in float32.


def config_for(vocabulary: int, width: int, mlp_width: int, layers: int) -> Config:
    heads = Heads(width // HEAD_DIM, width // HEAD_DIM, HEAD_DIM)
    rope = Rope(tuple(-frequency for frequency in Rope.plain(_ROPE_THETA, HEAD_DIM).frequencies))
    return Config(
        vocabulary, width, mlp_width, heads, (None,) * layers, _CONTEXT, RopeTable(rope), _NORM_EPS, tied_head=True
    )


class XingLing(Decoder):
    def __init__(self, config: Config, at: Scope) -> None:
        super().__init__(config, at)
        width, eps = config.width, config.norm_eps

        def block(at: Scope) -> Block:
            return Block(
                RMSNorm(at / "norm1", width, eps),
                Attention(at / "attn", width, config.heads, qkv_bias=True, o_bias=True, names=("Q", "K", "V", "W")),
                RMSNorm(at / "norm2", width, eps),
                MLP(at / "ffn", width, config.mlp_width, bias=True, names=("W1", "V", "W2")),
            )

        self.embedding, self.head = embedding_and_head(
            at / "embedding", at / "embedding", config.vocabulary, width, tied=True
        )
        self.blocks = [block(at / "blocks" / layer) for layer in range(len(config.windows))]
        self.norm = RMSNorm(at / "norm", width, eps)
