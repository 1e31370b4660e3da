"""What a model is made of. A family's file says how to read that from a Hugging Face config."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from transformers import PreTrainedConfig

from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.cache.coordinator import CacheLayout
from inferlab.engine.errors import SetupError
from inferlab.engine.models.layers.base import Layer
from inferlab.engine.models.stack import Stack
from inferlab.engine.models.weights import Weights

HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Sizes):
    vocab_size: int
    context_len: int  # of a source too
    decoder: Stack
    encoder: Stack | None = None
    head_bias: str | None = None
    tied: tuple[str, ...] = ()  # the names of one tensor, unless the checkpoint has different ones
    # Turns a checkpoint's tensors into those that the layers take, where the two differ.
    convert: Callable[[Weights], Weights] = lambda stored: stored
    has_position_limit: bool = True  # otherwise `context_len` is only what it was trained on
    overflows_float16: bool = False

    @property
    def layers(self) -> list[Layer]:
        return [*(self.encoder.layers if self.encoder else ()), *self.decoder.layers]

    @property
    def row_sizes(self) -> set[int]:
        return super().row_sizes.union(*(layer.row_sizes for layer in self.layers))

    @property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout.of((layer.cache for layer in self.decoder.layers if layer.cache), self)

    @property
    def is_static(self) -> bool:
        """Whether its decoder makes the same calls in all steps of one size."""
        return all(spec.is_static for spec in self.cache_layout.groups)

    @property
    def can_be_recorded(self) -> bool:
        """A CUDA graph is chosen by the count of tokens alone, and an encoder runs in only some steps."""
        return self.is_static and self.encoder is None

    def with_context(self, max_model_len: int | None) -> "ModelConfig":
        limit = self.context_len if self.has_position_limit else 0
        return replace(self, context_len=checked_context(max_model_len, limit) or self.context_len)

    def smallest(self) -> "ModelConfig":
        """With one layer of each static kind, to test kernels on."""

        def cut(stack: Stack) -> Stack:
            static = (layer for layer in stack.layers if not layer.cache or layer.cache.is_static)
            firsts: dict[type[Layer], Layer] = {}
            for layer in static:
                firsts.setdefault(type(layer), layer)
            return replace(stack, blocks=[sorted(firsts.values(), key=lambda layer: not layer.cache)])

        stacks = [stack for stack in (self.encoder, self.decoder) if stack]
        tied = (*(stack.embedding for stack in stacks), HEAD)
        return replace(self, decoder=cut(self.decoder), encoder=self.encoder and cut(self.encoder), tied=tied)


def checked_context(max_model_len: int | None, limit: int) -> int:
    """The context to serve. A limit of 0 is none."""
    if 0 < limit < (max_model_len or 0):
        raise SetupError(f"max_model_len is {max_model_len}, but this model's context is {limit} tokens")
    return max_model_len or limit


def sizes_of(config: PreTrainedConfig) -> Sizes:
    """From the keys that families have in common. It reads any config well enough to size a cache."""
    heads = getattr(config, "num_attention_heads", 1)
    return Sizes(
        hidden_size=config.hidden_size,
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        norm_eps=float(getattr(config, "rms_norm_eps", 0)),
    )


def model_config(config: PreTrainedConfig, **parts: Any) -> ModelConfig:
    """With the config's own sizes, where `parts` gives no others."""
    usual = {"vocab_size": config.vocab_size, "context_len": scaled_context(config)}
    return ModelConfig(**asdict(sizes_of(config)) | usual | parts)


def scaled_context(config: PreTrainedConfig) -> int:
    """RoPE scaling stretches the trained context by its factor. A config may state either length."""
    stated = getattr(config, "max_position_embeddings", None) or 0
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("yarn", "linear"):
        return stated
    trained = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(trained * (rope.get("factor") or 1)))


def windowed_context(config: PreTrainedConfig) -> int:
    """Inside its window, sliding attention is full attention; so the window bounds the context."""
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None
    return min(scaled_context(config), window or 2**31)
