"""The blocks that attention works in, chosen to fit a card's registers and shared memory."""

from dataclasses import dataclass

import torch
from triton import next_power_of_2

from inferlab.engine.backends.sizes import Sizes

HOPPER = 9


@dataclass(frozen=True)
class Card:
    generation: int  # the major number of its compute capability
    processors: int


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int
    warps: int
    stages: int  # with three, two blocks of keys and values are on their way while one is used

    def programs(self, card: Card) -> int:
        """As many as run at once: a processor's registers hold eight warps of this kernel."""
        return card.processors * 8 // self.warps

    def merge_stages(self, card: Card) -> int:
        """On other cards, Triton 3.6 has no registers or shared memory left to load a tile's parts ahead."""
        return self.stages if card.generation == HOPPER else 1


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter runs the kernels on the CPU
        return Card(HOPPER, processors=8)
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise NotImplementedError(
            "its GPU kernels need compute capability 8.0 (Ampere) or later, and this GPU has "
            f"{major}.{minor}."
        )
    return Card(major, torch.cuda.get_device_properties(device).multi_processor_count)


def usual_tiling(sizes: Sizes, dtype: torch.dtype, card: Card) -> Tiling:
    stages_of_large_blocks = 3 if card.generation == HOPPER else 1
    if dtype == torch.float32:  # exact products get no help from the tensor cores
        return Tiling(max(32, next_power_of_2(sizes.group)), 16, 8, stages_of_large_blocks)
    if sizes.head_dim == 256:
        return Tiling(64, 32, 8, stages_of_large_blocks)
    return Tiling(64, 32 if sizes.head_dim == 128 else 64, 4, 3)


def prompt_tiling(sizes: Sizes, dtype: torch.dtype, card: Card) -> Tiling:
    """With twice the queries, a prompt's keys are read half as often. A sample would leave more rows idle."""
    if card.generation != HOPPER or dtype == torch.float32 or sizes.head_dim == 256:
        return usual_tiling(sizes, dtype, card)  # the registers are full already
    return Tiling(128, 64, 8, 3)
