"""Qwen3: a Llama that normalizes each head's queries and keys."""

from transformers import PreTrainedConfig

from inferlab.engine.models.shape import Shape, dense_shape, windowed_context


def shape_of(config: PreTrainedConfig) -> Shape:
    bias, context_len = config.attention_bias, windowed_context(config)
    return dense_shape(config, context_len=context_len, head_norms=True, qkv_bias=bias, out_bias=bias)
