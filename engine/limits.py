"""What this machine's hardware allows a model."""

import json
import subprocess
import sys
from dataclasses import dataclass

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


def measure_limits(
    model: str,
    device: str = "auto",
    dtype: str = "auto",
    quantization: str = "none",
    cache_dtype: str = "auto",
) -> Limits:
    """It takes seconds, in a process of its own, so that the caller never holds torch."""
    settings = device, dtype, quantization, cache_dtype
    command = [sys.executable, "-P", "-m", "inferlab.engine.peaks", model, *settings]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise SetupError(cause or f"measuring the peaks ended with {done.returncode}")
    return Limits(**json.loads(done.stdout))
