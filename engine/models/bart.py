"""BART, the original Transformer with learned positions. mBART, Marian and M2M100 differ from it a little."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from inferlab.engine.errors import unsupported
from inferlab.engine.models.config import HEAD, ModelConfig, model_config
from inferlab.engine.models.layers.attention import CrossAttention, Projections, SelfAttention
from inferlab.engine.models.layers.base import Layer
from inferlab.engine.models.layers.feed_forward import FeedForward, activation_named
from inferlab.engine.models.layers.positions import LearnedPositions
from inferlab.engine.models.stack import Norms, Stack

MODEL_TYPES = ("bart",)
NORM_EPS = 1e-5
ATTENTION: dict[str, Any] = {"parts": Projections(out="out_proj"), "qkv_bias": True, "out_bias": True}


def describe(config: PreTrainedConfig) -> ModelConfig:
    return like_bart(config, lambda stack, name: stack)


def like_bart(config: PreTrainedConfig, change: Callable[[Stack, str], Stack]) -> ModelConfig:
    """`change` is given BART's encoder and its decoder, each with the name that its weights are under."""
    if not config.is_encoder_decoder:
        raise unsupported(f"a '{config.model_type}' with no encoder")
    if config.encoder_attention_heads != config.decoder_attention_heads:
        raise unsupported("an encoder with another number of heads than its decoder")
    encoder, decoder = (change(_stack(config, side), f"model.{side}") for side in ("encoder", "decoder"))
    tied = ("model.shared.weight", encoder.embedding, decoder.embedding, HEAD)
    return model_config(
        config,
        encoder=encoder,
        decoder=decoder,
        norm_eps=NORM_EPS,
        head_bias="final_logits_bias",
        tied=tied if config.tie_word_embeddings else (),
    )


def with_norms_before(stack: Stack, name: str) -> Stack:
    return replace(stack, norms=Norms.LAYER_BEFORE, last_norm=f"{name}.layer_norm")


def _stack(config: PreTrainedConfig, side: str) -> Stack:
    def block(number: int) -> list[Layer]:
        name = f"model.{side}.layers.{number}"
        layers: list[Layer] = [
            SelfAttention(f"{name}.self_attn", f"{name}.self_attn_layer_norm", **ATTENTION)
        ]
        if side == "decoder":
            layers.append(
                CrossAttention(f"{name}.encoder_attn", f"{name}.encoder_attn_layer_norm", **ATTENTION)
            )
        feed_forward = FeedForward(
            name,
            f"{name}.final_layer_norm",
            size=getattr(config, f"{side}_ffn_dim"),
            function=activation_named(config.activation_function),
            up=("fc1",),
            down="fc2",
            has_bias=True,
        )
        return [*layers, feed_forward]

    return Stack(
        embedding=f"model.{side}.embed_tokens.weight",
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
        positions=LearnedPositions(
            f"model.{side}.embed_positions.weight", config.max_position_embeddings, first=2
        ),
        embedding_norm=f"model.{side}.layernorm_embedding",
        blocks=list(map(block, range(getattr(config, f"{side}_layers")))),
        norms=Norms.LAYER_AFTER,
    )
