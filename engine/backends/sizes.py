"""The sizes that a backend's operators work on."""

from dataclasses import dataclass

GRAIN = 16  # floats that no page boundary parts. Every size in a recurrent state is a multiple of it


@dataclass(frozen=True, kw_only=True)
class DeltaSizes:
    """Of a Gated DeltaNet layer. What it keeps is counted in floats."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.values

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def matrix(self) -> int:
        return self.key_dim * self.value_dim

    @property
    def state(self) -> int:
        """Each head's matrix, and then the convolution's last inputs."""
        return self.value_heads * self.matrix + (self.conv_width - 1) * self.channels

    @property
    def entry(self) -> int:
        """What a token adds to a head's trail: its key, its corrected value and its decay."""
        return self.key_dim + self.value_dim + GRAIN

    @property
    def fold_steps(self) -> int:
        """After so many a trail is as large as a matrix, and is folded into one."""
        return self.matrix // self.entry


@dataclass(frozen=True)
class TrailSizes:
    """What one such layer keeps for a search's beams, in three parts."""

    delta: DeltaSizes
    rows: int
    steps: int

    @property
    def entries_at(self) -> int:
        """Before them lies a ring of the convolution's inputs: [step, row, channel]."""
        return min(self.steps, self.delta.conv_width) * self.rows * self.delta.channels

    @property
    def folded_at(self) -> int:
        """Before them lie the entries since the last fold: [step, row, head, entry]."""
        step = self.rows * self.delta.value_heads * self.delta.entry
        return self.entries_at + min(self.steps, self.delta.fold_steps) * step

    @property
    def total(self) -> int:
        """Only a search that is long enough to fold has matrices: [row, head, matrix]."""
        folds = self.steps > self.delta.fold_steps
        return self.folded_at + folds * self.rows * self.delta.value_heads * self.delta.matrix


@dataclass(frozen=True, kw_only=True)
class Sizes:
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float

    @property
    def group(self) -> int:
        """Query heads for each key-value head."""
        return self.heads // self.kv_heads

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_size(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def row_sizes(self) -> set[int]:
        """The lengths that kernels work through a whole vector at a time."""
        return {self.hidden_size, self.head_dim // 2}
