"""Compares each operation of a backend with its plain reference, on synthetic batches."""

import random
from array import array
from dataclasses import replace

import numpy as np
import torch
from torch.testing import assert_close

from inferlab.engine.backends.activations import Activation
from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.plain import Candidates, Norm, PlainBackend
from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.backends.trie import NO_EOS, DeviceTries
from inferlab.engine.cache.attention import PageTable
from inferlab.engine.cache.packing import Packer
from inferlab.engine.jobs import PAGE_TOKENS, Beams, Job, pages_for
from inferlab.engine.steps import Scheduled, StepInput, UnitKey
from support.core import trie_of

PAGES = 300
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
HEAD_LAYOUTS = [(6, 2, 64), (4, 2, 128), (2, 2, 64), (7, 1, 32), (16, 1, 32)]
# ("prompt", first position, count), ("sample", position) or ("beams", prompt length, width, depth)
BATCHES = {
    "ragged": [
        ("prompt", 0, 1),
        ("sample", 16),
        ("prompt", 32, 70),
        ("beams", 17, 1, 3),
        ("sample", 15),
        ("beams", 16, 5, 18),
    ],
    "one long sample": [("sample", 700)],
    "few beams on a long prompt": [("beams", 333, 3, 0)],
    "beams on long trails": [("sample", 3), ("beams", 5, 9, 30), ("sample", 40)],
    "many short searches": [("beams", prompt, 4, prompt + 20) for prompt in (1, 2, 4, 5, 9, 11, 1)],
    "wide beams": [("beams", 31, 200, 2)],
}


def shape_with(heads=4, kv_heads=2, head_dim=64):
    return Sizes(hidden_size=96, heads=heads, kv_heads=kv_heads, head_dim=head_dim, norm_eps=1e-5)


class Comparison:
    """Runs a backend on its device and in its type, and the reference on the CPU in float32."""

    def __init__(self, backend):
        self.backend, self.shape = backend, backend.sizes
        self.plain = PlainBackend(backend.sizes, torch.device("cpu"), torch.float32, backend.storage)
        torch.manual_seed(0)

    def random(self, *size):
        """The same numbers for the backend and for the reference."""
        values = torch.randn(size).to(self.backend.dtype)
        return values.to(self.backend.device), values.to(torch.float32, copy=True)

    def assert_close(self, found, expected):
        tolerance = TOLERANCES[self.backend.cache_dtype]
        assert_close(found.float().cpu(), expected.float(), atol=tolerance, rtol=tolerance)

    def check_rows(self, tokens):
        for parts in ([torch.rand(96)], [torch.rand(96), torch.randn(96)]):  # an RMS norm, and a layer norm
            (update, plain_update), (residual, plain_residual) = (self.random(tokens, 96) for _ in range(2))
            found = self.backend.add_norm(
                update, residual, Norm(*(one.to(self.backend.device) for one in parts))
            )
            self.assert_close(found, self.plain.add_norm(plain_update, plain_residual, Norm(*parts)))
            self.assert_close(residual, plain_residual)
        gate_up, plain_gate_up = self.random(tokens, 320)
        gate_up[0, :2] = plain_gate_up[0, :2] = torch.tensor([-80.0, 80.0])
        for activation in Activation:
            self.assert_close(
                self.backend.activate(gate_up, activation), self.plain.activate(plain_gate_up, activation)
            )

    def check_attention(self, entries, head_norms, far_cache=None, prompt_tiles=False, relative=False):
        """The slots that no token sees hold NaN. With `far_cache`, the pages lie at the end of that one.

        With `relative`, a bias for each distance takes the place of RoPE.
        """
        shape, device = self.shape, self.backend.device
        scheduled, trails = _scheduled(entries)
        tokens = sum(entry.tokens for entry in scheduled.entries)
        padded = tokens + 3 * self.backend.queues_ahead
        spare = PAGES * PAGE_TOKENS
        tile_tokens = _tile_tokens(self.backend, prompt_tiles)
        buffer = _packed(scheduled, padded, tile_tokens, spare)
        batch = Batch.view(buffer.to(device), padded, trails.to(device), prompt_tiles)
        plain_batch = Batch.view(_packed(scheduled, tokens, 256, spare), tokens, trails)
        cache, plain_cache = self.random(2, shape.kv_heads, spare + PAGE_TOKENS, shape.head_dim)
        cache, plain_cache = cache.to(self.backend.cache_dtype), plain_cache.to(self.plain.cache_dtype)
        unseen = sorted(set(range(spare + PAGE_TOKENS)) - _seen_slots(plain_batch))
        cache[:, :, unseen] = plain_cache[:, :, unseen] = torch.nan
        near = cache
        if far_cache is not None:
            shift = far_cache.shape[2] - cache.shape[2]
            cache, near = far_cache, far_cache[:, :, shift:].copy_(cache)
            batch.slots.add_(shift)
            batch.pages.add_(shift // PAGE_TOKENS)
            batch = replace(batch, trails=batch.trails + shift)
        qkv, plain_qkv = self.random(padded, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        angles = torch.randn(spare, shape.head_dim // 2)
        rotations = torch.cat([angles.cos(), angles.sin()], dim=-1)
        norms = torch.rand(2, shape.head_dim) + 0.5 if head_norms else None

        rotations, bias = (None, torch.randn(shape.heads, 41)) if relative else (rotations, None)
        own_norms, own_rotations, own_bias = (
            one if one is None else one.to(device) for one in (norms, rotations, bias)
        )
        queries = self.backend.rotate_and_store(qkv, own_norms, own_rotations, cache, batch)
        plain_queries = self.plain.rotate_and_store(
            plain_qkv[:tokens], norms, rotations, plain_cache, plain_batch
        )
        self.assert_close(queries[:tokens], plain_queries)
        self.assert_close(near[:, :, :spare].nan_to_num(99), plain_cache[:, :, :spare].nan_to_num(99))
        expected = self.plain.attend(plain_queries, plain_cache, plain_batch, bias)
        self.assert_close(self.backend.attend(queries, cache, batch, own_bias)[:tokens], expected)

    def check_candidates(self, vocab_size, counts):
        logits, plain_logits = self.random(len(counts), vocab_size)
        for tensor in (logits, plain_logits):
            tensor[0] = tensor[0].round()  # ties
            tensor[-1] = tensor[-1].sort().values  # the best side by side
        counts = torch.tensor(counts)
        found = self.backend.candidates(logits, counts.to(self.backend.device), int(counts.max()))
        expected = self.plain.candidates(plain_logits, counts, int(counts.max()))
        assert_close(found.logprobs.cpu().sort(descending=True).values, expected.logprobs)
        for row, count in enumerate(counts.tolist()):
            ids = found.ids[row, :count].cpu()
            assert len(set(ids.tolist())) == count
            assert_close(found.logprobs[row, :count].cpu(), plain_logits[row].log_softmax(-1)[ids])

    def check_continuations(self, vocab_size, fan_out, most):
        """Rows at the root and at nodes of every kind, under every kind of rule."""
        generator, device = random.Random(0), self.backend.device
        firsts = generator.sample(range(vocab_size), fan_out)
        items = [[first, *generator.choices(range(4), k=generator.randrange(4))] for first in firsts]
        items += [[firsts[0], *generator.choices(range(4), k=generator.randrange(4))] for _ in range(30)]
        trie = trie_of(items)
        busy = 1 + sorted(firsts).index(firsts[0])
        nodes = [0, 0, 0, 0, busy, busy, busy, busy, *generator.sample(range(len(trie.tokens)), 4)]
        rules = [
            [row // 2 % 3, 2 if row % 2 else NO_EOS, most - row % 4, generator.choice([1, most]) * (row != 2)]
            for row in range(len(nodes))
        ]
        nodes, rules = torch.tensor(nodes).int(), torch.tensor(rules)
        logits, plain_logits = self.random(len(nodes), vocab_size)
        totals, plain_totals = self.backend.logsumexp(logits), plain_logits.logsumexp(-1)
        assert_close(totals.cpu(), plain_totals)
        where = DeviceTries(device)[trie], nodes.to(device), rules.to(device)
        found = self.backend.continuations(logits, totals, *where, fan_out, most)
        plain_where = DeviceTries(torch.device("cpu"))[trie], nodes, rules
        expected = self.plain.continuations(plain_logits, plain_totals, *plain_where, fan_out, most)
        ids, logprobs, reached = found.ids.cpu(), found.logprobs.cpu(), found.nodes.cpu()
        assert_close(logprobs.sort(descending=True).values, expected.logprobs)
        assert expected.logprobs.isfinite().any(dim=2).sum(dim=1).min() >= 4
        assert 0 <= ids.min() <= ids.max() < vocab_size
        assert 0 <= reached.min() <= reached.max() < len(trie.tokens)

        every = self.plain.continuations(
            plain_logits,
            plain_totals,
            *plain_where[:2],
            rules + torch.tensor([0, 0, 10**6, 10**6]),
            fan_out,
            fan_out + 1,
        )
        for kind, row in np.ndindex(2, len(nodes)):
            kept, may = logprobs[kind, row].isfinite(), every.logprobs[kind, row].isfinite()
            pairs = set(zip(ids[kind, row, kept].tolist(), reached[kind, row, kept].tolist(), strict=True))
            allowed = zip(
                every.ids[kind, row, may].tolist(), every.nodes[kind, row, may].tolist(), strict=True
            )
            assert len(pairs) == kept.sum()
            assert pairs <= set(allowed)
            assert_close(logprobs[kind, row, kept], plain_logits[row].log_softmax(-1)[ids[kind, row, kept]])

    def check_select_beams(self, searches, most):
        """searches: (rows, width, end ids) of each."""
        table, stop_ids, rows, picks = [], [], 0, 0
        for row_count, width, ends in searches:
            table.append([rows, row_count, picks, width, len(stop_ids), len(ends)])
            rows, picks, stop_ids = rows + row_count, picks + width, stop_ids + ends
        ids = torch.stack([torch.randperm(most) for _ in range(rows)]).int()
        candidates, sums = Candidates(ids, -9 * torch.rand(rows, most)), -torch.rand(rows)
        sums[-1] = -torch.inf
        others = [sums, torch.tensor(table), torch.tensor(stop_ids, dtype=torch.int64)]
        device = self.backend.device
        moved = replace(candidates, ids=ids.to(device), logprobs=candidates.logprobs.to(device))
        places, picked = self.backend.select_beams(moved, *[tensor.to(device) for tensor in others], picks)
        expected_places, expected = self.plain.select_beams(candidates, *others, picks)
        for _, _, first, width, _, _ in table:
            part = slice(first, first + width)
            assert_close(picked[part].cpu().sort(descending=True).values, expected[part])
            live = set(places[part][picked[part].isfinite()].tolist())
            assert live == set(expected_places[part][expected[part].isfinite()].tolist())
        assert places.min() >= 0
        assert places.max() < rows * most

    def check_inherit_trails(self, beams, steps):
        """The parents are among the seats that change."""
        trails, seats = (
            torch.randint(10**6, (beams + 3, 80), dtype=torch.int32),
            torch.randperm(beams + 3)[:beams],
        )
        others = seats, seats[torch.randint(beams, (beams,))], torch.tensor([steps])
        found = trails.to(self.backend.device, copy=True)
        self.backend.inherit_trails(found, *(tensor.to(self.backend.device) for tensor in others))
        self.plain.inherit_trails(trails, *others)
        assert torch.equal(found.cpu(), trails)


def far_cache(backend, folder):
    """A cache in which each head alone has over 2**31 numbers. On the CPU it is a file with holes."""
    shape = backend.sizes
    size = (2, shape.kv_heads, 2**31 // shape.head_dim + (PAGES + 1) * PAGE_TOKENS, shape.head_dim)
    if backend.device.type == "cuda":
        return torch.empty(size, dtype=backend.dtype, device=backend.device)
    return torch.from_numpy(np.memmap(folder / "cache", np.int16, "w+", shape=size)).view(backend.dtype)


def batch_of(entries, backend, pages=PAGES, prompt_tiles=False):
    scheduled, trails = _scheduled(entries, pages)
    tokens = sum(entry.tokens for entry in scheduled.entries)
    buffer = _packed(scheduled, tokens, _tile_tokens(backend, prompt_tiles), 0)
    return Batch.view(buffer, tokens, trails, prompt_tiles)


def _tile_tokens(backend, prompt_tiles):
    """Only some cards have larger tiles for prompts."""
    return (prompt_tiles and backend.prompt_tile_tokens) or backend.tile_tokens


def _seen_slots(batch):
    slots = set()
    for first, count, start in batch.tiles[: int(batch.tile_count)].tolist():
        keys = torch.arange(batch.visible[first + count - 1])
        slots.update((batch.pages[start + keys // PAGE_TOKENS] * PAGE_TOKENS + keys % PAGE_TOKENS).tolist())
    for seat, length in zip(batch.seats, batch.trail_lengths, strict=True):
        slots.update(batch.trails[seat, :length].tolist())
    return slots


def _packed(step, tokens, tile_tokens, spare_slot):
    packer = Packer(tokens, tile_tokens, spare_slot)
    packer.add_step(step.entries, *step.allocations)
    return torch.from_numpy(packer.buffer())


def _scheduled(entries, page_count=PAGES):
    """A step on scattered pages, and beams' trails that start as one and then cross at random."""
    generator = random.Random(0)
    pages, seats = generator.sample(range(page_count), page_count), generator.sample(range(256), 256)
    trails = torch.zeros(256, 32, dtype=torch.int32)
    scheduled, tables = [], []

    def take(free, count):
        return array("i", [free.pop() for _ in range(count)])

    for kind, position, *more in entries:
        if kind == "beams":
            width, depth = more
            job, trail_pages = (
                Job(0, [0] * position, 99, Beams(), width),
                take(pages, pages_for(width * (depth + 1))),
            )
            entry = Scheduled(UnitKey(job), position + depth, width, take(seats, width), depth + 1)
        else:
            count = more[0] if more else 1
            job, trail_pages = Job(0, [0] * (position + count), 99), array("i")
            entry = Scheduled(UnitKey(job), position, count, take(seats, 1), 0, [0] * count if more else None)
        table = PageTable(take(pages, pages_for(len(job.prompt))), trail_pages)
        for step in range(depth + 1 if kind == "beams" else 0):
            slots = table.trail_slots(step * width, width).tolist()
            trails[list(entry.seats), step] = torch.tensor(
                slots if step == depth else generator.choices(slots[: 1 if step < 18 else width], k=width)
            ).int()
        scheduled.append(entry)
        tables.append(table)
    return StepInput(scheduled, [tables]), trails
