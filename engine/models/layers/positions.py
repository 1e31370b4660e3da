"""The ways in which a model knows where its tokens stand. Each is a table, in float32."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from inferlab.engine.errors import unsupported
from inferlab.engine.models.layers.base import Loader

# Dynamic scaling changes nothing inside the trained context, and no more than that is served with it.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")
SINUSOID_BASE = 10_000


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary position embeddings. They turn two dimensions of a head for each frequency."""

    frequencies: Tensor
    scale: float = 1.0

    @classmethod
    def of(cls, config: PreTrainedConfig, rotary_dim: int) -> "Rope":
        rope = config.rope_parameters
        if rope["rope_type"] not in ROPE_TYPES:
            raise unsupported(f"the RoPE scaling '{rope['rope_type']}'")
        if rope["rope_type"] != "default":
            return cls(*ROPE_INIT_FUNCTIONS[rope["rope_type"]](config))
        return cls(1.0 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim))

    def table(self, load: Loader) -> Tensor:
        """The cosines and then the sines at each position: [context_len, head_dim]."""
        angles = torch.outer(torch.arange(load.context_len).float(), self.frequencies)
        still = 0, load.backend.sizes.head_dim // 2 - len(self.frequencies)
        cosines = functional.pad(angles.cos() * self.scale, still, value=1)
        sines = functional.pad(angles.sin() * self.scale, still)
        return torch.cat([cosines, sines], dim=-1).to(load.backend.device)


@dataclass(frozen=True)
class RelativeBias:
    """T5's learned bias for each head and distance. Far distances share buckets, which grow geometrically."""

    name: str
    buckets: int
    max_distance: int  # from here on, all share the last bucket
    sees_ahead: bool  # then half of the buckets are for keys after the query

    def table(self, load: Loader) -> Tensor:
        """What `attend` takes: [heads, 2 * max_distance + 1]."""
        offsets = torch.arange(-self.max_distance, self.max_distance + 1)
        each_way = self.buckets // 2 if self.sees_ahead else self.buckets
        distances, exact = offsets.abs(), each_way // 2
        share = (distances.clamp(min=exact) / exact).log() / math.log(self.max_distance / exact)
        far = (exact + (share * (each_way - exact)).long()).clamp(max=each_way - 1)
        buckets = torch.where(distances < exact, distances, far) + (offsets > 0) * (self.buckets - each_way)
        learned = load.floats(self.name, self.buckets, load.backend.sizes.heads)
        return learned[buckets.to(learned.device)].T.contiguous()


@dataclass(frozen=True)
class LearnedPositions:
    """A vector for each position, which is added to its token's embedding."""

    name: str
    count: int
    first: int = 0  # the row of position 0

    def table(self, load: Loader) -> Tensor:
        return load.floats(self.name, self.first + self.count, load.backend.sizes.hidden_size)[self.first :]


@dataclass(frozen=True)
class Sinusoids:
    """The same, but fixed: all the sines, and then all the cosines."""

    steps: int  # in which the frequencies would fall from 1 to 1 / SINUSOID_BASE
    first: int = 0  # the number that position 0 has

    def table(self, load: Loader) -> Tensor:
        exponents = torch.arange(load.backend.sizes.hidden_size // 2, dtype=torch.float64) / self.steps
        angles = torch.outer(self.first + torch.arange(load.context_len), SINUSOID_BASE**-exponents)
        return torch.cat([angles.sin(), angles.cos()], dim=-1).to(load.backend.device, torch.float32)
