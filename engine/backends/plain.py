"""The backend's interface, written with PyTorch's own operators.

It runs on any device, and is the twin that every faster backend is tested against.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.delta_net import DeltaLayer
from inferlab.engine.backends.int8 import int8_linear
from inferlab.engine.backends.recurrence import DeltaWeights, Recurrence
from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.backends.storage import EXACT, Storage
from inferlab.engine.backends.threads import Cores, torch_threads
from inferlab.engine.backends.trie import DeviceTrie
from inferlab.engine.jobs import PAGE_TOKENS, pages_for

Linear = Callable[[Tensor], Tensor]
Layers = Callable[..., Tensor]  # takes its inputs, and then what to call before each layer
SEARCH_FIELDS = 6
RULE_FIELDS = 4


@dataclass(frozen=True)
class Candidates:
    """Each row's likeliest next tokens, in no promised order, and then -inf to fill the row."""

    ids: Tensor  # [rows, most], int32
    logprobs: Tensor  # [rows, most], float32


@dataclass(frozen=True)
class Continuations(Candidates):
    """Candidates in a catalog, all [2, rows, most]: first those that live on, then those that finish."""

    nodes: Tensor  # int32

    @classmethod
    def empty(cls, rows: int, most: int, device: torch.device) -> "Continuations":
        kinds = torch.int32, torch.float32, torch.int32
        return cls(*(torch.empty(2, rows, most, dtype=kind, device=device) for kind in kinds))


class PlainBackend:
    name = "plain"
    tile_tokens = 256
    prompt_tile_tokens: int | None = None  # if a step that is mostly prompts has larger tiles
    logit_rows = 120  # whose logits are held at once, so that their memory does not grow with the batch
    # Whether no operation waits for the device, so that steps can be queued ahead and replayed as graphs.
    queues_ahead = False

    def __init__(
        self, sizes: Sizes, device: torch.device, dtype: torch.dtype, storage: Storage = EXACT
    ) -> None:
        self.sizes = sizes
        self.device = device
        self.dtype = dtype
        self.storage = storage
        self.cache_dtype = torch.float16 if storage.float16_cache else dtype
        self.cores = Cores()

    @contextmanager
    def threads(self) -> Iterator[None]:
        """Surrounds a step, and sets the threads that it runs on."""
        if self.device.type != "cpu":
            yield
            return
        with self.cores.working(), torch_threads(self.cores.free()):
            yield

    def torch_work(self, rows: int) -> AbstractContextManager[None]:
        """Surrounds torch's own operators on so many rows of logits, inside a step."""
        return nullcontext()

    def zeroed_cache(self, size: tuple[int, ...]) -> Tensor:
        return torch.zeros(size, dtype=self.cache_dtype, device=self.device)

    def repeat(
        self,
        layers: Layers,
        inputs: Sequence[Tensor],
        context: Sequence[Tensor],
        between: Callable[[], object],
    ) -> Tensor:
        """Run layers that only call this backend, and make the same calls while `context` stays in place."""
        return layers(*inputs, between)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """The layer for a weight of [outputs, inputs], which comes in the checkpoint's own type."""
        if self.storage.int8_weights:
            return int8_linear(weight, bias)
        bias = None if bias is None else bias.to(self.dtype)
        return partial(functional.linear, weight=weight.to(self.dtype), bias=bias)

    def gated_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """The same, with `gate` on its outputs."""
        gate_up = self.linear(weight, bias)
        return lambda x: self.gate(gate_up(x))

    def add_norm(self, update: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""
        residual += update
        return self._norm(residual, weight)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rotate_and_store(
        self, qkv: Tensor, head_norms: Tensor | None, rotations: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Store the tokens' keys and values in `cache`, and return their queries.

        head_norms: [2, head_dim], for queries and keys. rotations: [positions, head_dim], cosines then
        sines. cache: [2, kv_heads, slots, head_dim]. Returns [tokens, heads, head_dim].
        """
        sizes = self.sizes
        heads = qkv.view(len(qkv), -1, sizes.head_dim)
        queries, keys, values = heads.split([sizes.heads, sizes.kv_heads, sizes.kv_heads], dim=1)
        if head_norms is not None:
            queries, keys = self._norm(queries, head_norms[0]), self._norm(keys, head_norms[1])
        cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)

        def rotate(vectors: Tensor) -> Tensor:
            low, high = vectors.chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(self.dtype)

        cache[:, :, batch.slots] = torch.stack([rotate(keys), values]).transpose(1, 2).to(cache.dtype)
        return rotate(queries)

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Each token's attention over the pages that it sees and its trail: [tokens, heads * head_dim]."""
        out = torch.zeros_like(queries)
        paged = cache.unflatten(2, (-1, PAGE_TOKENS))
        visible, trail_lengths = batch.visible.tolist(), batch.trail_lengths.tolist()
        for first, count, start in batch.tiles[: int(batch.tile_count)].tolist():
            rows = slice(first, first + count)
            pages = batch.pages[start : start + pages_for(visible[first + count - 1])]
            shared = paged.index_select(2, pages).flatten(2, 3)  # [2, kv_heads, keys, head_dim]
            # The rest of the last page may hold anything.
            shared = shared[:, :, : visible[first + count - 1]].to(self.dtype)
            seen = torch.arange(shared.shape[2], device=self.device) < batch.visible[rows, None]
            if trail_lengths[first]:
                own = cache[:, :, batch.trails[batch.seats[rows], : trail_lengths[first]]]
                out[rows] = self._attend_as_beams(queries[rows], shared, own.to(self.dtype))
            else:
                out[rows] = functional.scaled_dot_product_attention(
                    queries[None, rows].transpose(1, 2), shared[:1], shared[1:], seen, enable_gqa=True
                )[0].transpose(0, 1)
        return out.flatten(1)

    def delta_net(self, projected: Tensor, weights: DeltaWeights, recurrence: Recurrence) -> Tensor:
        """A recurrent layer between its two projections: [tokens, values].

        projected: a token's inputs to the convolution, its output gates, its betas and its time steps.
        """
        assert self.sizes.delta is not None
        layer = DeltaLayer(self.sizes.delta, weights, self.sizes.norm_eps)
        out = projected.new_zeros(len(projected), self.sizes.delta.values)
        for runs in recurrence.runs:
            layer.runs(projected, runs, out)
        for search in recurrence.searches:
            layer.beams(projected, search, out)
        return out

    def argmax(self, rows: Tensor) -> Tensor:
        return rows.argmax(dim=-1)

    def draw(self, logits: Tensor, temperatures: Tensor, seed: Tensor) -> Tensor:
        """A token for each row, the likeliest at temperature 0. Backends draw differently from one seed."""
        generator = torch.Generator(self.device).manual_seed(int(seed))
        clocks = torch.empty(logits.shape, device=self.device).exponential_(generator=generator)
        return self.argmax(logits - temperatures.float()[:, None] * clocks.clamp_(min=1e-30).log_()).int()

    def candidates(self, logits: Tensor, counts: Tensor, most: int) -> Candidates:
        """The `counts[row]` likeliest tokens of each row. `most` is the largest count."""
        best, ids = logits.topk(most)
        logprobs = best.float() - self.log_totals(logits)[:, None]
        unwanted = torch.arange(most, device=self.device) >= counts[:, None]
        return Candidates(ids.int(), logprobs.masked_fill(unwanted, -torch.inf))

    def log_totals(self, logits: Tensor) -> Tensor:
        return logits.float().logsumexp(dim=-1)

    def continuations(
        self,
        logits: Tensor,
        log_totals: Tensor,
        trie: DeviceTrie,
        nodes: Tensor,
        rules: Tensor,
        fan_out: int,
        most: int,
    ) -> Continuations:
        """The likeliest of each row's branches, of which its node has at most 1 + `fan_out`.

        rules: [rows, 4]: steps left, end id, how many that live on are wanted, and how many that finish.
        """
        branches = trie.branches(nodes, rules[:, 0], rules[:, 1], max(fan_out, most - 1))
        logprobs = logits.gather(1, branches.tokens.long()).float() - log_totals[:, None]
        allowed = torch.stack([branches.lives, branches.finishes])
        best, columns = torch.where(allowed, logprobs, -torch.inf).topk(most)
        unwanted = torch.arange(most, device=self.device) >= rules.T[2:, :, None]
        ids, found = (part.expand(2, -1, -1).gather(2, columns) for part in (branches.tokens, branches.nodes))
        return Continuations(ids, best.masked_fill(unwanted, -torch.inf), found)

    def pick_beams(
        self, candidates: Candidates, sums: Tensor, searches: Tensor, end_ids: Tensor, total_width: int
    ) -> tuple[Tensor, Tensor]:
        """Each search's best candidates that are no end token: their flat places, and their sums.

        sums: [rows]. searches: [searches, 6]: first row, row count, first pick, width, start in `end_ids`,
        count there. Where too few candidates are left, a pick's sum is -inf.
        """
        most = candidates.ids.shape[1]
        places = torch.empty(total_width, dtype=torch.int64, device=self.device)
        picked = torch.full((total_width,), -torch.inf, device=self.device)
        for first_row, row_count, first_pick, width, ends_start, ends_count in searches.tolist():
            rows = slice(first_row, first_row + row_count)
            totals = sums[rows, None] + candidates.logprobs[rows]
            ends = torch.isin(candidates.ids[rows], end_ids[ends_start : ends_start + ends_count])
            totals = totals.masked_fill(ends | totals.isnan(), -torch.inf).flatten()
            best, chosen = totals.topk(min(width, len(totals)))
            places[first_pick : first_pick + width] = first_row * most
            places[first_pick : first_pick + len(best)] += chosen
            picked[first_pick : first_pick + len(best)] = best
        return places, picked

    def inherit_trails(self, trails: Tensor, seats: Tensor, parents: Tensor, steps: Tensor) -> None:
        """Give each seat the first `steps[0]` slots that its parent's trail had before any was changed."""
        trails[seats, : int(steps)] = trails[parents, : int(steps)]

    def _norm(self, vectors: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(vectors.float(), weight.shape, weight, self.sizes.norm_eps).to(self.dtype)

    def _attend_as_beams(self, queries: Tensor, shared: Tensor, own: Tensor) -> Tensor:
        """shared: [2, kv_heads, prompt, head_dim]. own: [2, kv_heads, beams, steps, head_dim]."""
        grouped = queries.unflatten(1, (self.sizes.kv_heads, -1)) * self.sizes.head_dim**-0.5
        scores = [torch.einsum("bhgd,hpd->bhgp", grouped, shared[0])]
        scores.append(torch.einsum("bhgd,hbsd->bhgs", grouped, own[0]))
        weights = torch.cat(scores, dim=-1).softmax(dim=-1, dtype=torch.float32).to(self.dtype)
        on_prompt, on_own = weights.split([shared.shape[2], own.shape[3]], dim=-1)
        out = torch.einsum("bhgp,hpd->bhgd", on_prompt, shared[1])
        return (out + torch.einsum("bhgs,hbsd->bhgd", on_own, own[1])).flatten(1, 2)
