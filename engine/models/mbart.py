"""mBART: a BART whose norms stand before its layers."""

from transformers import PreTrainedConfig

from inferlab.engine.models.bart import like_bart, with_norms_before
from inferlab.engine.models.config import ModelConfig

MODEL_TYPES = ("mbart",)


def describe(config: PreTrainedConfig) -> ModelConfig:
    return like_bart(config, with_norms_before)
