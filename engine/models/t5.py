"""T5, mT5 and Flan-T5: encoder-decoders with no biases, whose attention has a bias for each distance."""

from functools import partial

from torch import Tensor
from transformers import PreTrainedConfig

from inferlab.engine.models.config import HEAD, ModelConfig, model_config
from inferlab.engine.models.layers.attention import CrossAttention, Projections, SelfAttention
from inferlab.engine.models.layers.base import Layer
from inferlab.engine.models.layers.feed_forward import FeedForward, activation_named
from inferlab.engine.models.layers.positions import RelativeBias
from inferlab.engine.models.stack import Stack
from inferlab.engine.models.weights import Weights

MODEL_TYPES = ("t5", "mt5")
TRAINED_CONTEXT = {"t5": 512, "mt5": 1024}  # for a config with no n_positions
PARTS = Projections("q", "k", "v", "o")


def describe(config: PreTrainedConfig) -> ModelConfig:
    encoder, decoder = _stack(config, "encoder"), _stack(config, "decoder")
    return model_config(
        config,
        encoder=encoder,
        decoder=decoder,
        norm_eps=config.layer_norm_epsilon,
        context_len=getattr(config, "n_positions", None) or TRAINED_CONTEXT[config.model_type],
        has_position_limit=False,
        tied=("shared.weight", encoder.embedding, decoder.embedding, HEAD),
        convert=partial(_converted, config),
        overflows_float16=True,
    )


def _stack(config: PreTrainedConfig, name: str) -> Stack:
    is_encoder = name == "encoder"
    bias = RelativeBias(
        f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        config.relative_attention_num_buckets,
        config.relative_attention_max_distance,
        sees_ahead=is_encoder,
    )

    def block(number: int) -> list[Layer]:
        def names(place: int, kind: str) -> tuple[str, str]:
            layer = f"{name}.block.{number}.layer.{place}"
            return f"{layer}.{kind}", f"{layer}.layer_norm"

        layers: list[Layer] = [SelfAttention(*names(0, "SelfAttention"), parts=PARTS, relative_bias=bias)]
        if not is_encoder:
            layers.append(CrossAttention(*names(1, "EncDecAttention"), parts=PARTS))
        feed_forward = FeedForward(
            *names(len(layers), "DenseReluDense"),
            size=config.d_ff,
            function=activation_named(config.dense_act_fn),
            up=("wi_0", "wi_1") if config.is_gated_act else ("wi",),
            down="wo",
        )
        return [*layers, feed_forward]

    blocks = list(map(block, range(config.num_layers if is_encoder else config.num_decoder_layers)))
    return Stack(embedding=f"{name}.embed_tokens.weight", blocks=blocks, last_norm=f"{name}.final_layer_norm")


def _converted(config: PreTrainedConfig, stored: Weights) -> Weights:
    """T5 does not divide its scores by the root of the head size. The first T5s scale what the head reads."""
    scales_outputs = config.model_type == "t5" and config.scale_decoder_outputs

    def load(name: str, size: tuple[int, ...]) -> Tensor:
        tensor = stored(name, size)
        if name.endswith(".q.weight"):
            return tensor.float().mul(config.d_kv**0.5)
        if name == "decoder.final_layer_norm.weight" and scales_outputs:
            return tensor.float().mul(config.d_model**-0.5)
        return tensor

    return load
