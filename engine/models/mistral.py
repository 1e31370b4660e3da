"""Mistral and Ministral: a Llama with a sliding window, in all layers or in some."""

from transformers import PreTrainedConfig

from inferlab.engine.models.config import ModelConfig, windowed_context
from inferlab.engine.models.llama import attention, like_llama

MODEL_TYPES = ("mistral", "ministral")  # the second is what transformers makes of the first with layer_types


def describe(config: PreTrainedConfig) -> ModelConfig:
    return like_llama(config, attention(config), context_len=windowed_context(config))
