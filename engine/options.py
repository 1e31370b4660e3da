"""The settings that an engine starts with."""

from dataclasses import dataclass, field
from typing import Literal

from inferlab.engine.errors import SetupError


@dataclass(frozen=True)
class EngineOptions:
    """Where a model runs and how much work it takes on at once. None picks a value for the hardware."""

    device: str = "auto"
    """Where the model runs: `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The number type of the weights. `auto` takes the one that is fastest on the device."""
    weights: Literal["pretrained", "random"] = "pretrained"
    """`random` initializes the weights at random, so that only the model's config is needed."""
    kernels: Literal["auto", "plain"] = "auto"
    """`auto` uses inferlab's C++ or Triton kernels where they work, and `plain` only PyTorch's operators."""
    cuda_graphs: bool = True
    """Whether a GPU replays the forward pass and the sampling as CUDA graphs."""
    prefix_caching: bool = True
    """Whether a prompt reuses the KV cache of an earlier one that begins in the same way."""
    max_model_len: int | None = None
    """The context length in tokens. Null takes the model's own."""
    max_batch_rows: int = 1280
    """The most sequences in a batch. A sample takes one row, and a beam search one for each beam."""
    max_prefill_tokens: int | None = None
    """The most prompt tokens in one step. Null takes 768 on a CPU, and up to 4096 on a GPU."""
    cache_gb: float | None = None
    """The memory for the KV cache in GiB, all taken at start-up. Null chooses it for the hardware."""
    catalogs: dict[str, str] = field(default_factory=dict, hash=False)
    """The catalogs to load at start-up, each as `engine.catalogs.NAME=FILE`."""
    quantization: Literal["none", "int8"] = "none"
    """`int8` quantizes the weights, which trades exact answers for speed on a CPU."""
    cache_dtype: Literal["auto", "float16"] = "auto"
    """The KV cache's number type. `auto` is `engine.dtype`; `float16` is faster on a CPU, and less exact."""

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_batch_rows", "max_prefill_tokens", "cache_gb"):
            value = getattr(self, name)
            if value is not None and not 0 < value < float("inf"):
                raise SetupError(f"{name} must be a positive number, not {value}")
        if self.quantization not in ("none", "int8"):
            raise SetupError(f"quantization must be none or int8, not {self.quantization!r}")
        if self.cache_dtype not in ("auto", "float16"):
            raise SetupError(f"cache_dtype must be auto or float16, not {self.cache_dtype!r}")
