"""The CPU backend: calls into the C++ kernels beside this file."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from inferlab.engine.backends.activations import Activation
from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.cpu.build import load_kernels
from inferlab.engine.backends.cpu.calls import Argument, kernels_of
from inferlab.engine.backends.cpu.memory import Arena, Recycler, zeros_in_huge_pages
from inferlab.engine.backends.cpu.panels import gates_beside_values, pack_floats, pack_int8
from inferlab.engine.backends.cpu.tape import Tape
from inferlab.engine.backends.plain import Candidates, Continuations, Linear, Norm, PlainBackend
from inferlab.engine.backends.recurrence import DeltaWeights, Paged, Recurrence
from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.backends.storage import EXACT, Storage
from inferlab.engine.backends.threads import OPENMP, torch_threads
from inferlab.engine.backends.trie import DeviceTrie
from inferlab.engine.steps import CancelFlag

QUERIES_PER_TILE = 192  # their scratch stays in the L2 cache
ROWS_WORTH_THREADS = 16  # of logits. After fewer, torch's threads would spin for longer than they worked


class CpuBackend(PlainBackend):
    name = "cpu"

    def __init__(
        self,
        sizes: Sizes,
        device: torch.device,
        dtype: torch.dtype,
        storage: Storage = EXACT,
        kernels: ctypes.CDLL | None = None,
    ) -> None:
        super().__init__(sizes, device, dtype, storage)
        if dtype == torch.float16:
            raise NotImplementedError("its CPU kernels take float32 and bfloat16, not float16.")
        self._library = kernels or load_kernels()
        self._kernels = kernels_of(self._library)
        self._lanes: int = self._library.lanes()
        if any(size % self._lanes for size in sizes.row_sizes):
            raise NotImplementedError(
                f"its CPU kernels need the widths and half the head size to be multiples of {self._lanes}."
            )
        self._threads = self.cores.most
        self.tile_tokens = max(QUERIES_PER_TILE // sizes.group, 1)
        self._tape: Tape | None = None  # the last pass's, since most steps are as large as the one before
        self._recording: Tape | None = None
        self._arena = Arena()
        self._memory, self._tape_memory = Recycler(), Recycler()  # a replay writes where results once lay

    @contextmanager
    def threads(self) -> Iterator[None]:
        """Only one set of threads may work: the other would spin on the same cores."""
        with super().threads():
            if self.dtype == torch.float32:
                with torch_threads(1):
                    yield
                return
            # oneDNN's matrix products run on torch's threads, so the kernels borrow those.
            self._threads = torch.get_num_threads()
            self._library.borrow_threads(getattr(OPENMP, "GOMP_parallel", None))
            try:
                yield
            finally:
                self._library.borrow_threads(None)

    def torch_work(self, rows: int) -> AbstractContextManager[None]:
        return torch_threads(self.cores.free()) if rows >= ROWS_WORTH_THREADS else nullcontext()

    def zeroed_cache(self, size: tuple[int, ...]) -> Tensor:
        return zeros_in_huge_pages(size, self.cache_dtype)

    def repeat(
        self,
        layers: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        in_place: Sequence[Tensor],
        cancel: CancelFlag,
    ) -> Tensor:
        if self.dtype == torch.bfloat16:  # its matrix products are not our kernels
            return layers(*inputs)
        if self._tape and self._tape.fits(in_place):
            self._tape.replay(self._library, inputs, cancel)
            return self._tape.output.clone()
        self._tape = None
        self._recording = tape = Tape(inputs, in_place)
        try:
            tape.output = layers(*inputs)
        finally:
            self._recording = None
        self._tape = tape
        return tape.output.clone()

    def start_block(self, cancel: CancelFlag) -> None:
        if self._recording:
            self._recording.start_block()
        cancel.check()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if self.dtype == torch.bfloat16:
            return self._onednn_linear(weight, bias)
        return self._packed_linear(weight, bias)

    def activated_linear(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Linear:
        if self.dtype == torch.bfloat16:
            return super().activated_linear(weight, bias, activation)
        return self._packed_linear(weight, bias, activation)

    def add_norm(self, update: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        out = self._empty(*update.shape)
        self._call("add_norm", self.dtype, update, residual, *norm, out, *out.shape, self.sizes.norm_eps)
        return out

    def activate(self, inputs: Tensor, activation: Activation) -> Tensor:
        out = inputs.new_empty(inputs.shape[0], inputs.shape[1] // activation.inputs)
        self._call("activate", self.dtype, inputs, out, *out.shape, activation)
        return out

    def rotate_and_store(
        self, qkv: Tensor, head_norms: Tensor | None, rotations: Tensor | None, cache: Tensor, batch: Batch
    ) -> Tensor:
        heads = qkv.shape[1] // self.sizes.head_dim - 2 * self.sizes.kv_heads
        queries = self._empty(qkv.shape[0], heads, self.sizes.head_dim)
        tensors = qkv, head_norms, rotations, batch.positions, batch.slots, cache, queries
        sizes = self._sizes(queries, cache)
        self._call("rotate_and_store", self.dtype, *tensors, *sizes, self.sizes.norm_eps)
        return queries

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, bias: Tensor | None = None) -> Tensor:
        out = self._empty(queries.shape[0], self.sizes.heads * self.sizes.head_dim)
        pages = batch.tile_count, batch.tiles, batch.pages, batch.visible
        trails = batch.trail_lengths, batch.seats, batch.trails, batch.trails.shape[1]
        biases = batch.positions, bias, 0 if bias is None else bias.shape[1] // 2
        sizes = self._sizes(queries, cache)
        self._call("attend", self.dtype, queries, cache, out, *pages, *trails, *biases, *sizes)
        return out

    def delta_net(self, projected: Tensor, weights: DeltaWeights, recurrence: Recurrence) -> Tensor:
        delta = weights.sizes
        mixed, out = (
            torch.empty(len(projected), delta.channels),
            projected.new_empty(len(projected), delta.values),
        )
        heads = delta.key_heads, delta.value_heads, delta.key_dim, delta.value_dim, delta.conv_width
        layer = projected, weights.conv, weights.decay, weights.norm, self.sizes.norm_eps, mixed, out
        state_at = weights.index * delta.state

        def call(kernel: str, floats: Paged, *arguments: Argument) -> None:
            sizes = torch.tensor([*heads, *floats.cells.shape])
            self._call(kernel, self.dtype, sizes, *layer, floats.cells, *arguments)

        for runs in recurrence.runs:
            states = runs.sources.pages if runs.sources else None, runs.targets.pages, state_at, runs.stride
            call("delta_runs", runs.targets, *states, runs.firsts, len(runs.firsts), runs.length)
        for search in recurrence.searches:
            sizes, pages = search.sizes, (search.prompt.pages, search.trails.pages)
            starts = state_at, weights.index * sizes.total, sizes.entries_at, sizes.folded_at
            beams = search.first, search.depth, sizes.rows, delta.fold_steps, search.ancestors
            call("delta_beams", search.trails, *pages, *starts, *beams, *search.ancestors.shape)
        return out

    def argmax(self, rows: Tensor) -> Tensor:
        """NumPy's uses vector instructions, and torch's does not."""
        return torch.from_numpy(rows.float().numpy().argmax(axis=-1))

    def recompute_best(self, logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor, count: int) -> Tensor:
        dtype = torch.bfloat16 if weight.dtype is torch.bfloat16 else torch.float32
        sizes = len(x), *weight.shape, count, weight.dtype is torch.float16
        self._call("recompute_best", dtype, logits, x, weight, bias, *sizes)
        return logits

    def candidates(self, logits: Tensor, counts: Tensor, most: int) -> Candidates:
        found = Candidates(torch.empty(len(logits), most, dtype=torch.int32), torch.empty(len(logits), most))
        self._call("candidates", self.dtype, logits, counts, found.ids, found.logprobs, *logits.shape, most)
        return found

    def logsumexp(self, logits: Tensor) -> Tensor:
        totals = torch.empty(len(logits))
        self._call("logsumexp", self.dtype, logits, totals, *logits.shape)
        return totals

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
        found = Continuations.empty(len(logits), most, self.device)
        arrays = trie.first_child, trie.tokens, trie.items, trie.to_item
        tensors = logits, logsumexp, *arrays, nodes, rules, found.ids, found.logprobs, found.nodes
        self._call("continuations", self.dtype, *tensors, *logits.shape, fan_out, most)
        return found

    def select_beams(
        self, candidates: Candidates, sums: Tensor, searches: Tensor, stop_ids: Tensor, total_width: int
    ) -> tuple[Tensor, Tensor]:
        places, selected = torch.empty(total_width, dtype=torch.int64), torch.empty(total_width)
        tensors = candidates.ids, candidates.logprobs, sums, searches, stop_ids, places, selected
        self._call("select_beams", self.dtype, *tensors, len(searches), candidates.ids.shape[1])
        return places, selected

    def _packed_linear(
        self, weight: Tensor, bias: Tensor | None, activation: Activation = Activation.NONE
    ) -> Linear:
        outputs, inputs, code = len(weight) // activation.inputs, weight.shape[1], activation.value
        bias = torch.zeros(len(weight)) if bias is None else bias.float()
        if activation.is_gated:
            weight, bias = (gates_beside_values(part, self._lanes) for part in (weight, bias))
        panels = (pack_int8 if self.storage.int8_weights else pack_floats)(
            weight, bias, self._lanes, self._arena
        )

        def multiply(x: Tensor) -> Tensor:
            out = self._empty_floats(x.shape[0], outputs)
            tensors = x, panels.weights, *panels.others, out
            self._call(panels.kernel, panels.weights.dtype, *tensors, x.shape[0], inputs, outputs, code)
            return out

        return multiply

    def _onednn_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """oneDNN uses the processor's bfloat16 instructions. Packing once saves it a copy on every call."""
        weight, bias = weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            in_floats = self._packed_linear(weight, bias)  # torch's own is far slower here
            return lambda x: in_floats(x.float()).to(self.dtype)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")

    def _empty(self, *size: int) -> Tensor:
        return (
            torch.empty(size, dtype=self.dtype) if self.dtype == torch.bfloat16 else self._empty_floats(*size)
        )

    def _empty_floats(self, *size: int) -> Tensor:
        return (self._tape_memory if self._recording else self._memory).empty(*size)

    def _sizes(self, queries: Tensor, cache: Tensor) -> tuple[int, ...]:
        tokens, heads, head_dim = queries.shape
        return tokens, heads, self.sizes.kv_heads, head_dim, cache.shape[2], cache.dtype is torch.float16

    def _call(self, kernel: str, dtype: torch.dtype, *arguments: Argument) -> None:
        self._kernels[kernel](self._threads, dtype, *arguments, tape=self._recording)
