"""The cache's memory on the device, and what the layers read of it in each step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inferlab.engine.backends.batch import Batch, buffer_length
from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.cache.coordinator import CacheLayout
from inferlab.engine.cache.groups import LayerSpec, Memory
from inferlab.engine.cache.packing import Packer
from inferlab.engine.jobs import PAGE_TOKENS, pages_for
from inferlab.engine.steps import CancelFlag, Ints, StepInput


class Form(NamedTuple):
    """All that a forward pass's launches depend on, if its layers are static."""

    tokens: int
    prompt_tiles: bool = False


@dataclass(frozen=True)
class Context:
    """What a forward pass's tokens see of those before them."""

    batch: Batch
    metadata: Mapping[LayerSpec, Any]  # from each group's builder
    cancel: CancelFlag


class DeviceCache:
    def __init__(
        self,
        layout: CacheLayout,
        backend: PlainBackend,
        pages: int,
        seats: int,
        tokens: int,
        context_len: int,
    ) -> None:
        """`seats` and `tokens` are the most of a step."""
        self._backend, self._spare_slot = backend, pages * PAGE_TOKENS
        sizes, device = layout.sizes, backend.device
        # Zeroed, so that all of the memory is taken now and no page is first touched while being timed.
        size = (layout.planes, 2, sizes.kv_heads, self._spare_slot + PAGE_TOKENS, sizes.head_dim)
        length = buffer_length(tokens, seats * pages_for(context_len))
        self.memory = Memory(backend, backend.zeroed_cache(size), length)
        self.buffer = torch.empty(length, dtype=torch.int32, device=device)
        # For the beam in each seat, the slots of its ancestors and then its own.
        self._trails = torch.empty(seats, context_len, dtype=torch.int32, device=device)
        self._last: tuple[Form, Batch] | None = None  # most steps are as large as the one before
        self._builders = {spec: spec.builder(self.memory, layers) for spec, layers in layout.groups.items()}

    def pack(self, step: StepInput, form: Form) -> Ints:
        """What `buffer` must hold for the step."""
        larger = self._backend.prompt_tile_tokens if form.prompt_tiles else None
        packer = Packer(form.tokens, larger or self._backend.tile_tokens, self._spare_slot)
        if step.entries:
            packer.add_step(step.entries, step.allocations[0])
        return packer.buffer()

    def context(self, step: StepInput, form: Form, cancel: CancelFlag) -> Context:
        """For the step that is in `buffer`. A graph is recorded with an empty one."""
        if self._last is None or self._last[0] != form:
            self._last = form, Batch.view(self.buffer, form.tokens, self._trails, form.prompt_tiles)
        _, batch = self._last
        if not step.entries or any(entry.key.job.is_search for entry in step.entries):
            self._extend_trails(batch)
        allocations = step.allocations or [()] * len(self._builders)
        pairs = zip(self._builders.items(), allocations, strict=True)
        return Context(batch, {spec: build(step.entries, own, batch) for (spec, build), own in pairs}, cancel)

    def fork(self, seats: Tensor, parents: Tensor, steps: Tensor) -> None:
        """Let new beams descend from those in the parents' seats. That copies indices, and no KV cache."""
        self._backend.inherit_trails(self._trails, seats, parents, steps)

    def _extend_trails(self, batch: Batch) -> None:
        """End each beam's trail with the slot that this step fills. Other tokens write to the last seat's."""
        lengths = batch.trail_lengths
        ends = torch.where(lengths > 0, batch.seats.long() * self._trails.shape[1] + lengths, 0) - 1
        self._trails.view(-1)[ends] = batch.slots
