"""The sizes that a backend's operators work on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Sizes:
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float

    @property
    def group(self) -> int:
        """Query heads for each key-value head."""
        return self.heads // self.kv_heads
