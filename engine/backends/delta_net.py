"""Gated DeltaNet in PyTorch's own operators. None of them waits for the device.

A head's state is a matrix S. A token decays it, and corrects what it holds for the token's key:

    S *= decay;  u = beta * (v - k S);  S += outer(k, u);  out = q S

So after some tokens S is an earlier S, decayed, plus their decayed outer products. A run is worked in
chunks that way. Beams keep only k, u and the decay of each token, and share the prompt's S.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inferlab.engine.backends.recurrence import DeltaWeights, Paged, Runs, Search
from inferlab.engine.backends.sizes import GRAIN, DeltaSizes

CHUNK = 64
LENGTH_EPS = 1e-6  # the family's own, for the lengths of queries and keys


@dataclass(frozen=True)
class Tokens:
    """All [sequences, value_heads, tokens, size]; the last two have size 1."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    betas: Tensor
    log_decays: Tensor

    def chunks(self) -> list["Tokens"]:
        parts = (part.split(CHUNK, dim=2) for part in vars(self).values())
        return [Tokens(*chunk) for chunk in zip(*parts, strict=True)]


@dataclass(frozen=True)
class DeltaLayer:
    """Both methods read `projected`, a row for each token of the batch, and fill their rows of `out`."""

    weights: DeltaWeights
    norm_eps: float

    @property
    def sizes(self) -> DeltaSizes:
        return self.weights.sizes

    def runs(self, projected: Tensor, runs: Runs, out: Tensor) -> None:
        sizes, count = self.sizes, len(runs.firsts)
        rows = runs.firsts[:, None] + torch.arange(runs.length, device=out.device)
        offsets = torch.arange(count, device=out.device) * runs.stride
        matrices, history = self._state(runs.sources, offsets)
        own = projected[rows].float()  # [runs, tokens, width]
        inputs = torch.cat([history, own[..., : sizes.channels]], dim=1)
        outputs = []
        for chunk in self._tokens(inputs, own).chunks():
            output, matrices = _advance(chunk, matrices)
            outputs.append(output)
        state = torch.cat([matrices.flatten(1), inputs[:, runs.length :].flatten(1)], dim=1)
        runs.targets.write(offsets + self.weights.index * sizes.state, state)
        out[rows] = self._gated(torch.cat(outputs, dim=2), own).to(out.dtype)

    def beams(self, projected: Tensor, search: Search, out: Tensor) -> None:
        rows = slice(search.first, search.first + len(search.ancestors))
        own = projected[rows, None].float()  # [beams, 1, width]
        trails = _Trails(search, self.weights.index)
        shared, history = self._state(search.prompt, search.ancestors.new_zeros(1, dtype=torch.int64))
        tokens = self._tokens(trails.inputs(history, own[..., : self.sizes.channels]), own)
        since_fold = search.depth % self.sizes.fold_steps
        if search.depth and not since_fold:
            trails.fold(shared)

        vectors = torch.cat([tokens.keys, tokens.queries], dim=2)  # [beams, heads, 2, key_dim]
        if search.depth < self.sizes.fold_steps:
            found = torch.einsum("bhik,hkv->bhiv", vectors, shared[0])
        else:
            found = vectors @ trails.folded(since_fold)
        keys, updates, decay = trails.entries(since_fold)
        found = (decay * found + vectors @ keys.mT @ updates) * tokens.log_decays.exp()
        update = tokens.betas * (tokens.values - found[:, :, :1])
        trails.append(tokens.keys, update, tokens.log_decays)
        output = found[:, :, 1:] + (tokens.queries * tokens.keys).sum(-1, keepdim=True) * update
        out[rows] = self._gated(output, own)[:, 0]

    def _state(self, states: Paged | None, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The matrices, [states, heads, key_dim, value_dim], and the inputs, [states, tokens, channels]."""
        sizes, count = self.sizes, len(offsets)
        if states is None:
            state = torch.zeros(count, sizes.state, device=offsets.device)
        else:
            state = states.read(offsets + self.weights.index * sizes.state, sizes.state)
        matrices, history = state.tensor_split([sizes.value_heads * sizes.matrix], dim=1)
        return (
            matrices.unflatten(1, (sizes.value_heads, sizes.key_dim, sizes.value_dim)),
            history.unflatten(1, (sizes.conv_width - 1, sizes.channels)),
        )

    def _tokens(self, inputs: Tensor, own: Tensor) -> Tokens:
        """`inputs` are the convolution's, with those of the tokens before."""
        sizes, length = self.sizes, own.shape[1]
        taps = [inputs[:, age : age + length] * weight for age, weight in enumerate(self.weights.conv)]
        mixed = functional.silu(sum(taps[1:], taps[0]))
        pairs = mixed[..., : -sizes.values].unflatten(2, (2, sizes.key_heads, 1, sizes.key_dim))
        pairs = pairs * (pairs.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt()
        pairs = pairs.expand(-1, -1, -1, -1, sizes.value_heads // sizes.key_heads, -1).flatten(3, 4)
        queries, keys = pairs.unbind(2)
        values = mixed[..., -sizes.values :].unflatten(2, (sizes.value_heads, -1))
        betas, steps = own[..., sizes.channels + sizes.values :].chunk(2, dim=-1)
        rates, biases = self.weights.decay
        log_decays = -rates * functional.softplus(steps + biases)
        parts = queries * sizes.key_dim**-0.5, keys, values, betas.sigmoid()[..., None], log_decays[..., None]
        return Tokens(*(part.transpose(1, 2) for part in parts))

    def _gated(self, output: Tensor, own: Tensor) -> Tensor:
        normed = functional.rms_norm(output, (self.sizes.value_dim,), self.weights.norm, self.norm_eps)
        gates = own[..., self.sizes.channels :][..., : self.sizes.values]
        return normed.transpose(1, 2).flatten(2) * functional.silu(gates)


def _advance(tokens: Tokens, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk's outputs, and the matrices after it. Its corrections solve a triangular system."""
    totals = tokens.log_decays.cumsum(2)
    from_start, between = totals.exp(), (totals - totals.mT).tril().exp().tril()
    updates = tokens.betas * (tokens.values - from_start * (tokens.keys @ matrices))
    if totals.shape[2] > 1:
        overlaps = tokens.betas * between * (tokens.keys @ tokens.keys.mT)
        updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)
    output = (
        from_start * (tokens.queries @ matrices) + (between * (tokens.queries @ tokens.keys.mT)) @ updates
    )
    return output, from_start[:, :, -1:] * matrices + (tokens.keys.mT * between[:, :, -1:]) @ updates


class _Trails:
    """One layer's part of a search's trails, as `TrailSizes` lays it out."""

    def __init__(self, search: Search, layer: int) -> None:
        self._sizes, self._delta = search.sizes, search.sizes.delta
        self._floats, self._start = search.trails, layer * search.sizes.total
        self._depth, self._ancestors = search.depth, search.ancestors.long()

    def inputs(self, history: Tensor, new: Tensor) -> Tensor:
        """Keep the beams' new inputs, and give all that their convolution reads."""
        channels, width = self._delta.channels, self._delta.conv_width
        own = min(self._depth, width - 1)
        offsets = self._start + self._places(own + 1, width) * channels
        self._floats.write(offsets[:, :1], new)
        of_prompt = history[:, own:].expand(len(new), -1, -1)
        return torch.cat([of_prompt, self._floats.read(offsets.flip(1), channels)], dim=1)

    def entries(self, steps: int) -> tuple[Tensor, Tensor, Tensor]:
        """The last steps' keys, their corrections as they have since decayed, and the decay of all."""
        delta = self._delta
        entries = self._floats.read(self._entry_offsets(steps + 1)[:, :, 1:], delta.entry)  # newest first
        keys, updates, rest = entries.split([delta.key_dim, delta.value_dim, GRAIN], dim=-1)
        decays = functional.pad(rest[..., :1], (0, 0, 1, 0)).cumsum(2).exp()
        return keys, updates * decays[:, :, :-1], decays[:, :, -1:]

    def append(self, keys: Tensor, updates: Tensor, log_decays: Tensor) -> None:
        entries = torch.cat([keys, updates, log_decays.expand(-1, -1, -1, GRAIN)], dim=-1)
        self._floats.write(self._entry_offsets(1), entries)

    def folded(self, steps_ago: int) -> Tensor:
        matrices = self._floats.read(self._matrix_offsets(steps_ago), self._delta.matrix)
        return torch.unflatten(matrices, -1, (self._delta.key_dim, -1))

    def fold(self, shared: Tensor) -> None:
        """Give each beam matrices of its own, so that the entries can be written over."""
        steps = self._delta.fold_steps
        keys, updates, decay = self.entries(steps)
        before = shared if self._depth == steps else self.folded(steps)
        self._floats.write(self._matrix_offsets(0), (decay * before + keys.mT @ updates).flatten(2))

    def _places(self, reach: int, ring: int) -> Tensor:
        """Of each beam and its nearest ancestors, in a ring of so many steps: [beams, reach]."""
        depths = self._depth - torch.arange(reach, device=self._ancestors.device)
        return depths % ring * self._sizes.rows + self._ancestors[:, :reach]

    def _entry_offsets(self, reach: int) -> Tensor:
        heads = self._by_head(self._places(reach, self._delta.fold_steps)).mT  # [beams, heads, reach]
        return self._start + self._sizes.entries_at + heads * self._delta.entry

    def _matrix_offsets(self, steps_ago: int) -> Tensor:
        heads = self._by_head(self._ancestors[:, steps_ago])
        return self._start + self._sizes.folded_at + heads * self._delta.matrix

    def _by_head(self, places: Tensor) -> Tensor:
        heads = self._delta.value_heads
        return places[..., None] * heads + torch.arange(heads, device=places.device)
