"""The feed-forward layer, with a gate or without."""

from dataclasses import dataclass

from inferlab.engine.backends.activations import Activation
from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.errors import unsupported
from inferlab.engine.models.layers.base import Forward, Layer, Loader

# By transformers' names.
ACTIVATIONS = {
    "relu": Activation.RELU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
}


@dataclass(frozen=True, kw_only=True)
class FeedForward(Layer):
    size: int
    function: Activation
    up: tuple[str, ...]  # the name of its first projection, or those of a gate and of what it gates
    down: str
    has_bias: bool = False

    @property
    def row_sizes(self) -> set[int]:
        return {self.size}

    def scratch_bytes(self, itemsize: int) -> int:
        return 3 * self.size * itemsize

    def weight_count(self, sizes: Sizes) -> int:
        return (len(self.up) + 1) * self.size * sizes.hidden_size

    def load(self, load: Loader, index: int) -> Forward:
        hidden = load.backend.sizes.hidden_size
        activation = self.function.gated() if len(self.up) > 1 else self.function
        outputs = {f"{self.name}.{part}": self.size for part in self.up}
        up = load.backend.activated_linear(*load.joined(hidden, outputs, has_bias=self.has_bias), activation)
        down = load.linear(self.size, {f"{self.name}.{self.down}": hidden}, has_bias=self.has_bias)
        return lambda x, context: down(up(x))


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise unsupported(f"the activation '{name}'")
    return ACTIVATIONS[name]
