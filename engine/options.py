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
    # On a CPU these two trade exact answers for speed.
    quantization: Literal["none", "int8"] = "none"
    cache_dtype: Literal["auto", "float16"] = "auto"  # auto: the same as dtype

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_batch_rows", "max_prefill_tokens", "cache_gb"):
            value = getattr(self, name)
            if value is not None and not 0 < value < float("inf"):
                raise SetupError(f"{name} must be a positive number, not {value}")
        if self.quantization not in ("none", "int8"):
            raise SetupError(f"quantization must be none or int8, not {self.quantization!r}")
        if self.cache_dtype not in ("auto", "float16"):
            raise SetupError(f"cache_dtype must be auto or float16, not {self.cache_dtype!r}")
