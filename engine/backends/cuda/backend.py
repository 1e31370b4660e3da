"""The CUDA backend: launches the Triton kernels beside this file. cuBLAS does the matrix products."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from inferlab.engine.backends.activations import Activation
from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.cuda import attention, drawing, rows, selection
from inferlab.engine.backends.cuda.tiling import card_of, prompt_tiling, usual_tiling
from inferlab.engine.backends.plain import Candidates, Continuations, Norm, PlainBackend
from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.backends.trie import DeviceTrie

MAX_GROUP = 64
SELECT_BLOCK = 8192
BRANCH_BLOCK = 1024
SUMMARY_CHUNKS = 128
DRAW_BLOCK = 1024


class CudaBackend(PlainBackend):
    name = "triton"
    queues_ahead = True
    logit_rows = 1024
    most_stages = 3  # of a pipelined loop

    def __init__(self, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(sizes, device, dtype)
        if sizes.head_dim not in (16, 32, 64, 128, 256) or sizes.group > MAX_GROUP:
            raise NotImplementedError(
                "its GPU kernels need a head size that is a power of two from 16 to 256, "
                f"and at most {MAX_GROUP} query heads for each key-value head."
            )
        self._card = card_of(device)
        self._tiling = usual_tiling(sizes, dtype, self._card)
        self.tile_tokens = self._tiling.queries // sizes.group
        self._prompt_tiling = prompt_tiling(sizes, dtype, self._card)
        if self._prompt_tiling != self._tiling:
            self.prompt_tile_tokens = self._prompt_tiling.queries // sizes.group
        counters = max(self._tiling.programs(self._card), sizes.kv_heads)  # larger tiles have fewer programs
        self._arrivals = torch.zeros(counters, dtype=torch.int32, device=device)
        self._heads = {"KV_HEADS": sizes.kv_heads, "DIM": sizes.head_dim}

    def add_norm(self, update: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(update)
        width, block = self.sizes.hidden_size, next_power_of_2(self.sizes.hidden_size)
        rows.add_norm[(len(out),)](
            update,
            residual,
            *norm,
            out,
            self.sizes.norm_eps,
            width,
            block,
            num_warps=8 if block > 2048 else 4,
        )
        return out

    def activate(self, inputs: Tensor, activation: Activation) -> Tensor:
        if activation is not Activation.GATED_SILU:
            return super().activate(inputs, activation)
        size, block = inputs.shape[1] // 2, 2048
        out = inputs.new_empty(len(inputs), size)
        rows.gate[(len(out), cdiv(size, block))](inputs, out, size, block)
        return out

    def rotate_and_store(
        self, qkv: Tensor, head_norms: Tensor | None, rotations: Tensor | None, cache: Tensor, batch: Batch
    ) -> Tensor:
        sizes, block = self.sizes, 16
        heads = qkv.shape[1] // sizes.head_dim - 2 * sizes.kv_heads
        queries = qkv.new_empty(len(qkv), heads, sizes.head_dim)
        rows.rotate_and_store[(len(qkv), cdiv(heads + 2 * sizes.kv_heads, block))](
            *(qkv, head_norms, rotations, batch.positions, batch.slots, cache, queries),
            *(cache.shape[2], sizes.norm_eps, heads),
            **self._heads,
            BLOCK_HEADS=block,
        )
        return queries

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, bias: Tensor | None = None) -> Tensor:
        sizes, tiling = self.sizes, self._prompt_tiling if batch.prompt_tiles else self._tiling
        programs = max(tiling.programs(self._card) // sizes.kv_heads, 1)  # for each key-value head
        part_rows = programs * tiling.queries + len(queries) * sizes.group
        out, parts = torch.empty_like(queries), queries.new_empty(sizes.kv_heads, part_rows, sizes.head_dim)
        attention.attend[(programs, sizes.kv_heads)](
            *(queries, cache, out, parts, self._floats(sizes.kv_heads, part_rows), self._arrivals),
            *(batch.tile_count, batch.tiles, batch.tile_ends, batch.pages, batch.visible),
            *(batch.trail_lengths, batch.seats, batch.trails, batch.trails.shape[1]),
            *(batch.positions, bias, cache.shape[2], part_rows, sizes.group),
            REACH=0 if bias is None else bias.shape[1] // 2,
            **self._heads,
            BLOCK_QUERIES=tiling.queries,
            BLOCK_KEYS=tiling.keys,
            MERGE_STAGES=min(tiling.merge_stages(self._card), self.most_stages),
            num_warps=tiling.warps,
            num_stages=min(tiling.stages, self.most_stages),
        )
        return out.flatten(1)

    def draw(self, logits: Tensor, temperatures: Tensor, seed: Tensor) -> Tensor:
        count, vocab = logits.shape
        scores = self._floats(count, cdiv(vocab, DRAW_BLOCK))
        winners = torch.empty_like(scores, dtype=torch.int32)
        drawing.race[tuple(scores.shape)](logits, temperatures, seed, scores, winners, vocab, DRAW_BLOCK)
        return winners.gather(1, scores.argmax(dim=1, keepdim=True))[:, 0]

    def candidates(self, logits: Tensor, counts: Tensor, most: int) -> Candidates:
        count, vocab = logits.shape
        maxima, logsumexp = self._summarize(logits)
        blocks = logsumexp.shape[1]
        ids = torch.empty(count, most, dtype=torch.int32, device=self.device)
        logprobs = self._floats(count, most)
        scratch = torch.empty_like(ids), self._floats(count, most * selection.CHUNK_TOKENS)
        selection.find_candidates[(count,)](
            *(logits, maxima, logsumexp, counts, *scratch, ids, logprobs, most),
            *(vocab, blocks, next_power_of_2(blocks), SELECT_BLOCK),
            num_warps=8,
        )
        return Candidates(ids, logprobs)

    def logsumexp(self, logits: Tensor) -> Tensor:
        return self._summarize(logits)[1].logsumexp(dim=-1)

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
        count, vocab = logits.shape
        found = Continuations.empty(count, most, self.device)
        selection.find_continuations[(count, 2)](
            *(logits, logsumexp, trie.first_child, trie.tokens, trie.items, trie.to_item, nodes, rules),
            *(self._floats(2, count, 1 + fan_out), found.ids, found.logprobs, found.nodes),
            *(fan_out, most, vocab, BRANCH_BLOCK),
        )
        return found

    def select_beams(
        self, candidates: Candidates, sums: Tensor, searches: Tensor, stop_ids: Tensor, total_width: int
    ) -> tuple[Tensor, Tensor]:
        places = torch.empty(total_width, dtype=torch.int64, device=self.device)
        selected, totals = self._floats(total_width), torch.empty_like(candidates.logprobs)
        selection.select_beams[(len(searches),)](
            *(candidates.ids, candidates.logprobs, sums, searches, stop_ids, totals, places, selected),
            *(totals.shape[1], SELECT_BLOCK),
            num_warps=16,
        )
        return places, selected

    def inherit_trails(self, trails: Tensor, seats: Tensor, parents: Tensor, steps: Tensor) -> None:
        programs, block = self._card.processors, 8  # so many slots fill a sector of the GPU's cache
        held = trails.new_empty(programs, len(seats), block)
        selection.inherit_trails[(programs,)](
            trails, seats, parents, steps, held, len(seats), trails.shape[1], 256, block
        )

    def _summarize(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The maxima of each row's chunks, and the log-sum-exps of its blocks."""
        count, vocab = logits.shape
        chunks = cdiv(vocab, selection.CHUNK_TOKENS)
        blocks = cdiv(chunks, SUMMARY_CHUNKS)
        maxima, logsumexp = self._floats(count, chunks), self._floats(count, blocks)
        selection.summarize[(count, blocks)](logits, maxima, logsumexp, vocab, SUMMARY_CHUNKS)
        return maxima, logsumexp

    def _floats(self, *size: int) -> Tensor:
        return torch.empty(size, dtype=torch.float32, device=self.device)


class UnpipelinedBackend(CudaBackend):
    """Its loops load nothing ahead. That is slower, but some versions of ptxas get pipelined loops wrong."""

    name = "triton-unpipelined"
    most_stages = 1
