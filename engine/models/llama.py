"""Llama, and the many models that are saved as one, such as SmolLM2. Other decoders differ a little."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

from inferlab.engine.models.config import HEAD, ModelConfig, model_config, sizes_of
from inferlab.engine.models.layers.attention import SelfAttention
from inferlab.engine.models.layers.base import Layer
from inferlab.engine.models.layers.feed_forward import FeedForward, activation_named
from inferlab.engine.models.layers.positions import Rope
from inferlab.engine.models.stack import Stack

MODEL_TYPES = ("llama",)
EMBEDDING = "model.embed_tokens.weight"

# Gives the first layer of a block, from the block's number and the name of the layer's norm.
Mixer = Callable[[int, str], Layer]


def describe(config: PreTrainedConfig) -> ModelConfig:
    bias = config.attention_bias
    return like_llama(config, attention(config, qkv_bias=bias, out_bias=bias), mlp_bias=config.mlp_bias)


def attention(config: PreTrainedConfig, rotary_dim: int | None = None, **differences: Any) -> Mixer:
    rope = Rope.of(config, rotary_dim or sizes_of(config).head_dim)
    return lambda block, norm: SelfAttention(
        f"model.layers.{block}.self_attn", norm, rope=rope, **differences
    )


def like_llama(
    config: PreTrainedConfig, mixer: Mixer, *, mlp_bias: bool = False, **differences: Any
) -> ModelConfig:
    def block(number: int) -> list[Layer]:
        name = f"model.layers.{number}"
        feed_forward = FeedForward(
            f"{name}.mlp",
            f"{name}.post_attention_layernorm",
            size=config.intermediate_size,
            function=activation_named(config.hidden_act),
            up=("gate_proj", "up_proj"),
            down="down_proj",
            has_bias=mlp_bias,
        )
        return [mixer(number, f"{name}.input_layernorm"), feed_forward]

    blocks = list(map(block, range(config.num_hidden_layers)))
    decoder = Stack(embedding=EMBEDDING, blocks=blocks, last_norm="model.norm")
    tied = (EMBEDDING, HEAD) if config.tie_word_embeddings else ()
    return model_config(config, decoder=decoder, tied=tied, **differences)
