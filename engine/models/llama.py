"""Llama, and the many models that are saved as one, such as SmolLM2."""

from transformers import PreTrainedConfig

from inferlab.engine.models.shape import Shape, dense_shape


def shape_of(config: PreTrainedConfig) -> Shape:
    bias = config.attention_bias
    return dense_shape(config, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)
