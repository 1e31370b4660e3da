"""Mistral: a Llama with a sliding window."""

from transformers import PreTrainedConfig

from inferlab.engine.models.shape import Shape, dense_shape, windowed_context


def shape_of(config: PreTrainedConfig) -> Shape:
    return dense_shape(config, context_len=windowed_context(config))
