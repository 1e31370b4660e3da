"""Qwen3: a Llama that normalizes each head's queries and keys."""

from transformers import PreTrainedConfig

from inferlab.engine.models.config import ModelConfig, windowed_context
from inferlab.engine.models.llama import attention, like_llama

MODEL_TYPES = ("qwen3",)


def describe(config: PreTrainedConfig) -> ModelConfig:
    bias = config.attention_bias
    mixer = attention(config, head_norms=True, qkv_bias=bias, out_bias=bias)
    return like_llama(config, mixer, context_len=windowed_context(config))
