"""The settings that an engine starts with."""

from dataclasses import dataclass, field
from typing import Literal

from inferlab.engine.errors import SetupError


@dataclass(frozen=True)
class EngineOptions:
    """Where a model runs and how much work it takes on at once. None picks a value for the hardware."""

    device: str = "auto"  # auto, cpu, cuda or cuda:N
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    weights: Literal["pretrained", "random"] = "pretrained"
    kernels: Literal["auto", "plain"] = "auto"  # plain: PyTorch's own operators only
    cuda_graphs: bool = True
    prefix_caching: bool = True
    max_model_len: int | None = None
    max_batch_rows: int = 1280  # a sample takes one row, a beam search its width
    max_prefill_tokens: int | None = None  # prompt tokens per step
    cache_gb: float | None = None
    catalogs: dict[str, str] = field(default_factory=dict, hash=False)  # each name's file

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_batch_rows", "max_prefill_tokens", "cache_gb"):
            value = getattr(self, name)
            if value is not None and not 0 < value < float("inf"):
                raise SetupError(f"{name} must be a positive number, not {value}")
