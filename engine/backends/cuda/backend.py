"""The CUDA backend: launches the Triton kernels beside this file. cuBLAS does the matrix products."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.cuda import attention, rows, selection
from inferlab.engine.backends.plain import Candidates, Continuations, PlainBackend
from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.backends.trie import DeviceTrie

MAX_GROUP = 64
MAX_SHARES = 16
SELECT_BLOCK = 8192
BRANCH_BLOCK = 1024
SUMMARY_CHUNKS = 128


class CudaBackend(PlainBackend):
    name = "triton"
    queues_ahead = True
    logit_rows = 1024

    def __init__(self, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(sizes, device, dtype)
        if sizes.head_dim not in (16, 32, 64, 128, 256) or sizes.group > MAX_GROUP:
            raise NotImplementedError(
                "its GPU kernels need a head size that is a power of two from 16 to 256, "
                f"and at most {MAX_GROUP} query heads for each key-value head."
            )
        on_gpu = device.type == "cuda"  # Triton's interpreter runs the kernels on the CPU
        if on_gpu and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
            raise NotImplementedError(
                "its GPU kernels need compute capability 8.0 (Ampere) or later, and this GPU has "
                f"{capability[0]}.{capability[1]}."
            )
        self._tiling = _tiling(sizes, dtype)
        self.tile_tokens = self._tiling["BLOCK_QUERIES"] // sizes.group
        self._programs = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 8
        self._heads = {"KV_HEADS": sizes.kv_heads, "DIM": sizes.head_dim}

    def add_norm(self, update: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        out = torch.empty_like(update)
        width, block = self.sizes.width, next_power_of_2(self.sizes.width)
        rows.add_norm[(len(out),)](
            update,
            residual,
            weight,
            out,
            self.sizes.norm_eps,
            width,
            block,
            num_warps=8 if block > 2048 else 4,
        )
        return out

    def gate(self, gate_up: Tensor) -> Tensor:
        size, block = self.sizes.feed_forward, 2048
        out = gate_up.new_empty(len(gate_up), size)
        rows.gate[(len(out), cdiv(size, block))](gate_up, out, size, block)
        return out

    def rotate_and_store(
        self, qkv: Tensor, head_norms: Tensor | None, rotations: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        sizes, block = self.sizes, 16
        queries = qkv.new_empty(len(qkv), sizes.heads, sizes.head_dim)
        rows.rotate_and_store[(len(qkv), cdiv(sizes.heads + 2 * sizes.kv_heads, block))](
            *(qkv, head_norms, rotations, batch.positions, batch.slots, cache, queries),
            *(cache.shape[2], sizes.norm_eps, sizes.heads),
            **self._heads,
            BLOCK_HEADS=block,
        )
        return queries

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        sizes, tokens = self.sizes, len(queries)
        fewest_works = cdiv(tokens, self.tile_tokens) * sizes.kv_heads
        max_shares = min(max(self._programs // fewest_works, 1), MAX_SHARES)
        parts = queries.new_empty(max_shares, *queries.shape)
        log_totals = queries.new_empty(parts.shape[:3], dtype=torch.float32)
        tensors = queries, cache, parts, log_totals, batch.tile_count
        counts = tokens, cache.shape[2], max_shares, sizes.group
        attention.attend_pages[(fewest_works + 2 * self._programs,)](
            *(*tensors, batch.tiles, batch.pages, batch.visible, *counts),
            **self._heads,
            PROGRAMS=self._programs,
            **self._tiling,
        )
        block_group = min(next_power_of_2(sizes.group), 4)
        attention.merge_trails[(tokens, sizes.kv_heads, cdiv(sizes.group, block_group))](
            *(*tensors, batch.visible, batch.trail_lengths, batch.seats, batch.trails),
            *(batch.trails.shape[1], *counts),
            **self._heads,
            PROGRAMS=self._programs,
            BLOCK_GROUP=block_group,
            BLOCK_KEYS=16 if sizes.group <= 2 else 8,
            num_warps=1,
        )
        return parts[0].flatten(1)

    def candidates(self, logits: Tensor, counts: Tensor, most: int) -> Candidates:
        count, vocab = logits.shape
        maxima, log_totals = self._summarize(logits)
        blocks = log_totals.shape[1]
        ids = torch.empty(count, most, dtype=torch.int32, device=self.device)
        logprobs = self._floats(count, most)
        scratch = torch.empty_like(ids), self._floats(count, most * selection.CHUNK_TOKENS)
        selection.find_candidates[(count,)](
            *(logits, maxima, log_totals, counts, *scratch, ids, logprobs, most),
            *(vocab, blocks, next_power_of_2(blocks), SELECT_BLOCK),
            num_warps=8,
        )
        return Candidates(ids, logprobs)

    def log_totals(self, logits: Tensor) -> Tensor:
        return self._summarize(logits)[1].logsumexp(dim=-1)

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
        count, vocab = logits.shape
        found = Continuations.empty(count, most, self.device)
        selection.find_continuations[(count, 2)](
            *(logits, log_totals, trie.first_child, trie.tokens, trie.items, trie.to_item, nodes, rules),
            *(self._floats(2, count, 1 + fan_out), found.ids, found.logprobs, found.nodes),
            *(fan_out, most, vocab, BRANCH_BLOCK),
        )
        return found

    def pick_beams(
        self, candidates: Candidates, sums: Tensor, searches: Tensor, end_ids: Tensor, total_width: int
    ) -> tuple[Tensor, Tensor]:
        places = torch.empty(total_width, dtype=torch.int64, device=self.device)
        picked, totals = self._floats(total_width), torch.empty_like(candidates.logprobs)
        selection.pick_beams[(len(searches),)](
            *(candidates.ids, candidates.logprobs, sums, searches, end_ids, totals, places, picked),
            *(totals.shape[1], SELECT_BLOCK),
            num_warps=16,
        )
        return places, picked

    def _summarize(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The maxima of each row's chunks, and the log-sum-exps of its blocks."""
        count, vocab = logits.shape
        chunks = cdiv(vocab, selection.CHUNK_TOKENS)
        blocks = cdiv(chunks, SUMMARY_CHUNKS)
        maxima, log_totals = self._floats(count, chunks), self._floats(count, blocks)
        selection.summarize[(count, blocks)](logits, maxima, log_totals, vocab, SUMMARY_CHUNKS)
        return maxima, log_totals

    def _floats(self, *size: int) -> Tensor:
        return torch.empty(size, dtype=torch.float32, device=self.device)


def _tiling(sizes: Sizes, dtype: torch.dtype) -> dict[str, int]:
    """Blocks for `attend_pages` that fit in registers and shared memory on every card."""
    if dtype == torch.float32:  # exact products get no help from the tensor cores
        queries, keys, warps, stages = max(32, next_power_of_2(sizes.group)), 16, 8, 1
    elif sizes.head_dim == 256:
        queries, keys, warps, stages = 64, 32, 8, 1
    else:
        queries, keys, warps, stages = 64, 32 if sizes.head_dim == 128 else 64, 4, 3
    return {"BLOCK_QUERIES": queries, "BLOCK_KEYS": keys, "num_warps": warps, "num_stages": stages}
