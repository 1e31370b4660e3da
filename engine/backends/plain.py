"""The backend's interface, written with PyTorch's own operators.

It runs on any device, and is the reference that every faster backend is tested against.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inferlab.engine.backends.activations import Activation
from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.delta_net import DeltaLayer
from inferlab.engine.backends.int8 import EXACT_LOGITS, int8_linear
from inferlab.engine.backends.recurrence import DeltaWeights, Recurrence
from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.backends.storage import EXACT, Storage
from inferlab.engine.backends.threads import Cores, torch_threads
from inferlab.engine.backends.trie import DeviceTrie
from inferlab.engine.host.heap import Heap
from inferlab.engine.jobs import PAGE_TOKENS, pages_for
from inferlab.engine.steps import CancelFlag

Linear = Callable[[Tensor], Tensor]


class Norm(NamedTuple):
    """An RMS norm, or with a bias a layer norm. Both are in float32."""

    weight: Tensor
    bias: Tensor | None = None


class SearchRow(NamedTuple):
    """One search in the table that `select_beams` reads. Kernels rely on the order."""

    first_row: int
    row_count: int
    first_beam: int  # among those that are selected
    width: int
    first_stop_id: int = 0
    stop_id_count: int = 0


class CatalogRule(NamedTuple):
    """What `continuations` looks for in one row. Kernels rely on the order."""

    steps_left: int
    eos_id: int
    most_live: int
    most_finishing: int


SEARCH_FIELDS, RULE_FIELDS = len(SearchRow._fields), len(CatalogRule._fields)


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
        self._heap = Heap()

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

    def logit_blocks(self, rows: int) -> Iterator[slice]:
        """The rows whose logits are held at once."""
        for start in range(0, rows, self.logit_rows):
            yield slice(start, min(start + self.logit_rows, rows))
            if not self.queues_ahead:
                self._heap.trim_if_grown()

    def repeat(
        self,
        layers: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        in_place: Sequence[Tensor],
        cancel: CancelFlag,
    ) -> Tensor:
        """Run layers that only call this backend, and make the same calls while `in_place` stays so."""
        return layers(*inputs)

    def start_block(self, cancel: CancelFlag) -> None:
        """A forward pass calls this before each block of layers, where it may be abandoned."""
        cancel.check()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """The layer for a weight of [outputs, inputs], which comes in the checkpoint's own type."""
        if self.storage.int8_weights:
            return int8_linear(weight, bias)
        bias = None if bias is None else bias.to(self.dtype)
        return partial(functional.linear, weight=weight.to(self.dtype), bias=bias)

    def activated_linear(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Linear:
        """The same, with `activate` on its outputs."""
        linear = self.linear(weight, bias)
        return lambda x: self.activate(linear(x), activation)

    def tied_head(self, embedding: Tensor, bias: Tensor | None) -> Linear:
        """The same as `linear`, for a weight that stays at hand unrounded."""
        linear = self.linear(embedding, bias)
        if not self.storage.int8_weights:
            return linear
        biases = torch.zeros(len(embedding)) if bias is None else bias.float()
        return lambda x: self.recompute_best(linear(x), x, embedding, biases, min(EXACT_LOGITS, len(biases)))

    def add_norm(self, update: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        """Add `update` to `residual` in place, and return the norm of the sum."""
        residual += update
        if norm.bias is None:
            return self._norm(residual, norm.weight)
        normed = functional.layer_norm(residual.float(), norm.weight.shape, *norm, self.sizes.norm_eps)
        return normed.to(self.dtype)

    def activate(self, inputs: Tensor, activation: Activation) -> Tensor:
        return activation(inputs)

    def rotate_and_store(
        self, qkv: Tensor, head_norms: Tensor | None, rotations: Tensor | None, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Store the tokens' keys and values in `cache`, and return their queries, if `qkv` has any.

        head_norms: [2, head_dim], for queries and keys. rotations: [positions, head_dim], cosines then
        sines. cache: [2, kv_heads, slots, head_dim]. Returns [tokens, heads, head_dim].
        """
        sizes = self.sizes
        heads = qkv.view(len(qkv), -1, sizes.head_dim)
        queries, keys, values = heads.tensor_split([-2 * sizes.kv_heads, -sizes.kv_heads], dim=1)
        if head_norms is not None:
            queries, keys = self._norm(queries, head_norms[0]), self._norm(keys, head_norms[1])
        if rotations is not None:
            rotation = rotations[batch.positions, None]
            queries, keys = self._rotated(queries, rotation), self._rotated(keys, rotation)
        cache[:, :, batch.slots] = torch.stack([keys, values]).transpose(1, 2).to(cache.dtype)
        return queries

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, bias: Tensor | None = None) -> Tensor:
        """Each token's attention over the pages that it sees and its trail: [tokens, heads * head_dim].

        bias: [heads, 2 * reach + 1], added to the scores by how far a key lies after its query, from -reach
        to reach. Keys that are further away get the nearest entry.
        """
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
            keys = shared.shape[2] + trail_lengths[first]
            biases = None if bias is None else _biases(bias, batch.positions[rows], keys)
            if trail_lengths[first]:
                own = cache[:, :, batch.trails[batch.seats[rows], : trail_lengths[first]]]
                out[rows] = self._attend_as_beams(queries[rows], shared, own.to(self.dtype), biases)
            else:
                mask = seen if biases is None else biases.masked_fill(~seen, -torch.inf).to(self.dtype)
                out[rows] = functional.scaled_dot_product_attention(
                    queries[None, rows].transpose(1, 2), shared[:1], shared[1:], mask, enable_gqa=True
                )[0].transpose(0, 1)
        return out.flatten(1)

    def delta_net(self, projected: Tensor, weights: DeltaWeights, recurrence: Recurrence) -> Tensor:
        """A recurrent layer between its two projections: [tokens, values].

        projected: a token's inputs to the convolution, its output gates, its betas and its time steps.
        """
        layer = DeltaLayer(weights, self.sizes.norm_eps)
        out = projected.new_zeros(len(projected), weights.sizes.values)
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

    def recompute_best(self, logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor, count: int) -> Tensor:
        """Replace each row's largest logits, in place, by what the weight gives in float32."""
        ids = logits.topk(count).indices
        return logits.scatter_(1, ids, torch.einsum("rci,ri->rc", weight[ids].float(), x) + bias[ids])

    def candidates(self, logits: Tensor, counts: Tensor, most: int) -> Candidates:
        """The `counts[row]` likeliest tokens of each row. `most` is the largest count."""
        best, ids = logits.topk(most)
        logprobs = best.float() - self.logsumexp(logits)[:, None]
        unwanted = torch.arange(most, device=self.device) >= counts[:, None]
        return Candidates(ids.int(), logprobs.masked_fill(unwanted, -torch.inf))

    def logsumexp(self, logits: Tensor) -> Tensor:
        return logits.float().logsumexp(dim=-1)

    def continuations(
        self,
        logits: Tensor,
        logsumexp: Tensor,
        trie: DeviceTrie,
        nodes: Tensor,
        rules: Tensor,
        fan_out: int,
        most: int,
    ) -> Continuations:
        """The likeliest of each row's branches, of which its node has at most 1 + `fan_out`.

        rules: a `CatalogRule` for each row.
        """
        steps_left, eos_ids, *wanted = rules.T
        branches = trie.branches(nodes, steps_left, eos_ids, max(fan_out, most - 1))
        logprobs = logits.gather(1, branches.tokens.long()).float() - logsumexp[:, None]
        allowed = torch.stack([branches.lives, branches.finishes])
        best, columns = torch.where(allowed, logprobs, -torch.inf).topk(most)
        unwanted = torch.arange(most, device=self.device) >= torch.stack(wanted)[:, :, None]
        ids, found = (part.expand(2, -1, -1).gather(2, columns) for part in (branches.tokens, branches.nodes))
        return Continuations(ids, best.masked_fill(unwanted, -torch.inf), found)

    def select_beams(
        self, candidates: Candidates, sums: Tensor, searches: Tensor, stop_ids: Tensor, total_width: int
    ) -> tuple[Tensor, Tensor]:
        """Each search's best candidates that are no stop id: their flat places, and their sums.

        sums: [rows]. searches: a `SearchRow` for each, whose stop ids are in ascending order.
        Where too few candidates are left, a sum is -inf.
        """
        most = candidates.ids.shape[1]
        places = torch.empty(total_width, dtype=torch.int64, device=self.device)
        selected = torch.full((total_width,), -torch.inf, device=self.device)
        for first_row, row_count, first_beam, width, first_stop_id, stop_id_count in searches.tolist():
            rows = slice(first_row, first_row + row_count)
            totals = sums[rows, None] + candidates.logprobs[rows]
            ends = torch.isin(candidates.ids[rows], stop_ids[first_stop_id : first_stop_id + stop_id_count])
            totals = totals.masked_fill(ends | totals.isnan(), -torch.inf).flatten()
            best, chosen = totals.topk(min(width, len(totals)))
            places[first_beam : first_beam + width] = first_row * most
            places[first_beam : first_beam + len(best)] += chosen
            selected[first_beam : first_beam + len(best)] = best
        return places, selected

    def inherit_trails(self, trails: Tensor, seats: Tensor, parents: Tensor, steps: Tensor) -> None:
        """Give each seat the first `steps[0]` slots that its parent's trail had before any was changed."""
        trails[seats, : int(steps)] = trails[parents, : int(steps)]

    def _norm(self, vectors: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(vectors.float(), weight.shape, weight, self.sizes.norm_eps).to(self.dtype)

    def _rotated(self, vectors: Tensor, rotation: Tensor) -> Tensor:
        (low, high), (cos, sin) = vectors.chunk(2, dim=-1), rotation.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(self.dtype)

    def _attend_as_beams(self, queries: Tensor, shared: Tensor, own: Tensor, biases: Tensor | None) -> Tensor:
        """shared: [2, kv_heads, prompt, head_dim]. own: [2, kv_heads, beams, steps, head_dim]."""
        grouped = queries.unflatten(1, (self.sizes.kv_heads, -1)) * self.sizes.head_dim**-0.5
        scores = [torch.einsum("bhgd,hpd->bhgp", grouped, shared[0])]
        scores.append(torch.einsum("bhgd,hbsd->bhgs", grouped, own[0]))
        joined = torch.cat(scores, dim=-1)
        if biases is not None:
            joined = joined + biases.transpose(0, 1).unflatten(1, (self.sizes.kv_heads, -1))
        weights = joined.softmax(dim=-1, dtype=torch.float32).to(self.dtype)
        on_prompt, on_own = weights.split([shared.shape[2], own.shape[3]], dim=-1)
        out = torch.einsum("bhgp,hpd->bhgd", on_prompt, shared[1])
        return (out + torch.einsum("bhgs,hbsd->bhgd", on_own, own[1])).flatten(1, 2)


def _biases(bias: Tensor, positions: Tensor, keys: int) -> Tensor:
    """For queries at `positions`, and the first `keys` keys: [heads, queries, keys]."""
    reach = bias.shape[1] // 2
    distances = torch.arange(keys, device=bias.device) - positions[:, None]
    return bias[:, distances.clamp(-reach, reach) + reach]
