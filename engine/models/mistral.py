"""Mistral and Ministral: a Llama with a sliding window, in all layers or in some."""

from transformers import PreTrainedConfig

from inferlab.engine.models.shape import Shape, dense_shape, windowed_context


def shape_of(config: PreTrainedConfig) -> Shape:
    return dense_shape(config, context_len=windowed_context(config))
