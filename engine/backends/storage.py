"""What a backend on a CPU keeps in fewer bits than the float32 that it computes in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Storage:
    int8_weights: bool = False
    float16_cache: bool = False


EXACT = Storage()
