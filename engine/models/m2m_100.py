"""M2M100 and NLLB: a BART with fixed positions, with norms before its layers and none on its embeddings."""

from dataclasses import replace

from transformers import PreTrainedConfig

from inferlab.engine.models.bart import like_bart, with_norms_before
from inferlab.engine.models.config import ModelConfig
from inferlab.engine.models.layers.positions import Sinusoids
from inferlab.engine.models.stack import Stack

MODEL_TYPES = ("m2m_100",)


def describe(config: PreTrainedConfig) -> ModelConfig:
    positions = Sinusoids(steps=config.d_model // 2 - 1, first=config.pad_token_id + 1)

    def change(stack: Stack, name: str) -> Stack:
        return replace(with_norms_before(stack, name), positions=positions, embedding_norm=None)

    return replace(like_bart(config, change), head_bias=None)
