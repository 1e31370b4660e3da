"""What this machine's hardware allows a model."""

import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, Literal

from inferlab.engine.errors import SetupError


@dataclass(frozen=True)
class Limits:
    """The hardware's peak rates, and the model's sizes."""

    operations_per_s: float
    bytes_per_s: float
    layer_weights: float
    head_weights: float
    attention_width: float  # of all layers together
    weight_bytes: float
    token_bytes: float  # of one token's KV cache
    state_floats: float  # of a sequence's recurrent state
    attention_operations_per_s: float  # it stays in floats where the weights are int8
    # Of an encoder. Its weights include those that make cross-attention's keys and values.
    encoder_weights: float = 0
    encoder_attention_width: float = 0


@dataclass(frozen=True)
class Placement:
    """Where a model can run in float32."""

    folder: str  # with its weights
    device: str
    core: Literal["builtin", "transformers"]
    encoder_decoder: bool


def measure_limits(
    model: str,
    device: str = "auto",
    dtype: str = "auto",
    quantization: str = "none",
    cache_dtype: str = "auto",
) -> Limits:
    return Limits(**_ask("peaks", model, device, dtype, quantization, cache_dtype))


def place_in_float32(model: str, device: str = "auto") -> Placement:
    """Raise SetupError if it does not fit. Otherwise its weights are fetched."""
    return Placement(**_ask("placing", model, device))


def _ask(module: str, *arguments: str) -> Any:
    """It takes seconds, in a process of its own, so that the caller never holds torch."""
    command = [sys.executable, "-P", "-m", f"inferlab.engine.{module}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise SetupError(cause or f"inferlab.engine.{module} ended with {done.returncode}")
    return json.loads(done.stdout)
