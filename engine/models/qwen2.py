"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values."""

from transformers import PreTrainedConfig

from inferlab.engine.models.shape import Shape, dense_shape, windowed_context


def shape_of(config: PreTrainedConfig) -> Shape:
    return dense_shape(config, context_len=windowed_context(config), qkv_bias=True)
