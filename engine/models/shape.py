"""What a decoder is made of. A family's file says how to read that from a Hugging Face config."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from inferlab.engine.backends.sizes import Sizes


@dataclass(frozen=True, kw_only=True)
class Shape(Sizes):
    layers: int
    vocab_size: int
    context_len: int
    tied_head: bool = False
    head_norms: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    attention_gate: bool = False  # a sigmoid of the layer's input scales what attention gives
    rotary_share: float = 1.0  # of a head
    recurrent_layers: frozenset[int] = frozenset()  # those that are Gated DeltaNet, not attention

    @property
    def attention_layers(self) -> int:
        return self.layers - len(self.recurrent_layers)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_share)

    @property
    def layer_weights(self) -> int:
        """Of all matrices but the embedding and the head."""
        attention = ((2 + self.attention_gate) * self.heads + 2 * self.kv_heads) * self.head_dim
        outputs = self.layers * 3 * self.feed_forward + self.attention_layers * attention
        if delta := self.delta:
            outputs += len(self.recurrent_layers) * (delta.channels + 2 * (delta.values + delta.value_heads))
        return self.width * outputs

    @property
    def state_floats(self) -> int:
        """Of one sequence's recurrent state."""
        return len(self.recurrent_layers) * self.delta.state if self.delta else 0

    def token_bytes(self, itemsize: int) -> int:
        """Of one token's keys and values."""
        return 2 * self.attention_layers * self.kv_heads * self.head_dim * itemsize


def dense_shape(config: PreTrainedConfig, **differences: Any) -> Shape:
    """From the keys that families have in common. It reads any config well enough to size a cache."""
    heads = getattr(config, "num_attention_heads", 1)
    common = {
        "layers": config.num_hidden_layers,
        "width": config.hidden_size,
        "feed_forward": getattr(config, "intermediate_size", 0),
        "heads": heads,
        "kv_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "vocab_size": config.vocab_size,
        "context_len": scaled_context(config),
        "norm_eps": float(getattr(config, "rms_norm_eps", 0)),
        "tied_head": getattr(config, "tie_word_embeddings", False),
    }
    return Shape(**common | differences)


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
