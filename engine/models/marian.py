"""Marian, as in OPUS-MT: a BART with fixed positions, and no norm on its embeddings."""

from dataclasses import replace

from transformers import PreTrainedConfig

from inferlab.engine.errors import SetupError
from inferlab.engine.models.bart import like_bart
from inferlab.engine.models.config import ModelConfig
from inferlab.engine.models.layers.positions import Sinusoids

MODEL_TYPES = ("marian",)


def describe(config: PreTrainedConfig) -> ModelConfig:
    if not config.share_encoder_decoder_embeddings:
        raise SetupError("a Marian whose encoder has another vocabulary than its decoder is not supported")
    positions = Sinusoids(steps=config.d_model // 2)
    return like_bart(config, lambda stack, name: replace(stack, positions=positions, embedding_norm=None))
