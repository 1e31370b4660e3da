"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values."""

from transformers import PreTrainedConfig

from inferlab.engine.models.config import ModelConfig, windowed_context
from inferlab.engine.models.llama import attention, like_llama

MODEL_TYPES = ("qwen2",)


def describe(config: PreTrainedConfig) -> ModelConfig:
    return like_llama(config, attention(config, qkv_bias=True), context_len=windowed_context(config))
