"""One simulated replica: continuous batching, chunked prefill, preemption and a prefix cache.

Whoever drives it calls `add` as each request comes, and `advance` whenever the time reaches `due_s`. Steps in
which the same sequences only decode are planned together as a run, so the work does not grow with tokens.
"""

import heapq
import itertools
import math
from array import array
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from inferlab.simulation.costs import Work
from inferlab.simulation.prefix_cache import BLOCK_TOKENS, NO_BLOCKS, Blocks, Node, PrefixCache
from inferlab.simulation.profile import Coverage, Profile
from inferlab.simulation.slots import SlotCache

LONGEST_RUN = 512  # steps; the next request would cut a longer one short anyway
WAKE_S = 1e-6  # an idle server begins this late, so requests that come in one instant share a step


@dataclass(eq=False, slots=True)
class Sequence:
    """A request. The scheduler fills in `times_s` and `cached_tokens`."""

    prompt_tokens: int
    output_tokens: int
    blocks: Blocks = field(default_factory=lambda: NO_BLOCKS)  # of its prompt and then its answer
    rows: int = 1  # its samples or beams, which share the prompt
    given_cached: int = 0  # tokens that count as cached, whatever the prefix cache holds
    cached_tokens: int | None = None
    times_s: list[float] = field(default_factory=list)  # of the steps that gave it tokens

    _slot_blocks: Blocks = field(default_factory=lambda: NO_BLOCKS)  # in place of `blocks`, if it gets a slot
    _ready_step: int = 0  # it waits for the steps that were scheduled before it came
    _node: Node | None = None
    _own_tokens: float = 0  # in the KV cache, and not in the prefix cache
    _shared_blocks: int = 0  # those that it holds in the prefix cache
    _computed: float = 0
    _first_decode: int = 0  # its place in the scheduler's `_decoded_s`


@dataclass(frozen=True)
class _Run:
    ends_s: NDArray[np.float64]  # of its steps
    decodes: bool = False
    chunks: list[tuple[Sequence, float]] = field(default_factory=list)  # only in a run of one step


def decoding_steps(output_tokens: int, tokens_per_step: float) -> int:
    """After the first token. Speculation's last step mostly gives more tokens than the answer still needs."""
    return math.ceil((output_tokens - 1.5) / tokens_per_step)


class Scheduler:
    def __init__(self, profile: Profile) -> None:
        self.counters: Counter[str] = Counter()  # by vLLM's names
        self._costs, self._limits = profile.costs, profile.limits
        self._stride = profile.accept_length or 1.0  # the tokens that a sequence gains in a step
        self._most_rows = self._limits.max_num_seqs or math.inf
        self._budget = self._limits.max_num_batched_tokens or math.inf
        self._kv_tokens = self._limits.kv_cache_tokens or math.inf
        self._most_prompts = self._limits.max_num_prefills or math.inf
        self._reserves_answers = self._limits.reserves == "answer"
        self._cache, self._slots = PrefixCache(), SlotCache()
        self._waiting: deque[Sequence] = deque()
        self._prefilling: list[Sequence] = []
        self._decoding: dict[Sequence, int] = {}  # in order of admission, with the decode that ends each
        self._endings: list[tuple[int, int, Sequence]] = []  # a heap of the same
        self._tickets = itertools.count()
        self._decoded_s = array("d")  # when each step that decoded ended
        self._steps = self._rows = self._admitted_rows = 0
        self._context_tokens = self._own_tokens = 0.0
        self._run: _Run | None = None
        self._last_minute_s: deque[float] = deque()  # when requests came
        self._peaks: Counter[str] = Counter()

    @property
    def due_s(self) -> float:
        """When to call `advance`. It is infinite while there is nothing to do."""
        return float(self._run.ends_s[-1]) if self._run else math.inf

    @property
    def gauges(self) -> tuple[int, int, float | None]:
        """The requests that run, those that wait, and the share of the KV cache in use, if it has a size."""
        size, running = self._limits.kv_cache_tokens, len(self._prefilling) + len(self._decoding)
        return running, len(self._waiting), self._used_tokens / size if size else None

    def add(self, sequence: Sequence, now_s: float) -> None:
        if sequence.prompt_tokens + sequence.rows * sequence.output_tokens > self._kv_tokens:
            raise ValueError(f"the request is longer than the KV cache of {self._kv_tokens:,} tokens")
        if not self._limits.prefix_caching:
            sequence.blocks, sequence.given_cached = NO_BLOCKS, 0
        if self._limits.caches_in_slots:
            sequence.blocks, sequence._slot_blocks = NO_BLOCKS, sequence.blocks
        self._waiting.append(sequence)
        self._last_minute_s.append(now_s)
        while self._last_minute_s[0] < now_s - 60:
            self._last_minute_s.popleft()
        length = sequence.prompt_tokens + sequence.output_tokens
        self._peak(sequence_tokens=length, requests_a_minute=len(self._last_minute_s))
        if self._run is None:
            self._run = _Run(np.array([now_s + WAKE_S]))
        elif self._run.decodes or self._run.chunks:
            steps = self._begun(now_s) + self._limits.lookahead_steps
            sequence._ready_step = self._steps + steps
            self._cut_run(steps)

    def abort(self, sequence: Sequence, now_s: float) -> None:
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        elif sequence._node is not None:
            self._release(sequence)
            self._cut_run(self._begun(now_s))

    def advance(self) -> list[Sequence]:
        """Ends the run that was due and plans the next. Gives the sequences that have finished."""
        assert self._run is not None
        run, now_s = self._run, self.due_s
        finished = self._end_decodes(run.ends_s) if run.decodes else []
        for sequence, tokens in run.chunks:
            finished += self._end_chunk(sequence, tokens, now_s)
        self._steps += len(run.ends_s)
        self._peak(kv_cache_tokens=self._used_tokens)
        self._evict()
        for sequence in finished:
            self._finish(sequence)
        self._run = self._plan(now_s)
        return finished

    def take_peaks(self) -> Coverage:
        """The most that has been asked of it since the last call."""
        for cache in self._cache, self._slots:
            self._peak(prefix_cache_tokens=cache.longest_memory)
            cache.longest_memory = 0
        peaks, self._peaks = self._peaks, Counter()
        return Coverage(**peaks)

    def _plan(self, now_s: float) -> _Run | None:
        preemptions = self.counters["num_preemptions"]
        while self._used_tokens + self._growth > self._kv_tokens and self._can_preempt:
            self._preempt(self._prefilling[-1] if self._prefilling else next(reversed(self._decoding)))
        mixes = not self._limits.prefill_first
        chunks = self._chunks(
            self._budget - self._rows * mixes, self.counters["num_preemptions"] == preemptions
        )
        decodes = bool(self._decoding) and (mixes or not chunks)
        if not (chunks or decodes):
            return None
        work = Work(decoded_tokens=self._rows, context_tokens=self._context_tokens) if decodes else Work()
        for sequence, tokens in chunks:
            work = work.with_chunk(sequence._computed, tokens)
        self._peak(sequences=work.decoded_tokens, step_tokens=work.prompt_tokens)
        if chunks:
            return _Run(np.array([now_s + self._costs.step_s(work)]), decodes, chunks)
        has_preempted = self.counters["num_preemptions"] > preemptions  # that one may soon try again
        growth = self._rows * self._stride * np.arange(1 if has_preempted else self._alike_steps())
        steps_s = self._costs.step_s(work._replace(context_tokens=self._context_tokens + growth))
        return _Run(now_s + np.cumsum(steps_s), decodes=True)

    def _chunks(self, budget: float, may_admit: bool) -> list[tuple[Sequence, float]]:
        """The prompt tokens of the next step: first of the prompts that have begun, then of waiting ones."""
        chunks: list[tuple[Sequence, float]] = []
        while budget > 0 and len(chunks) < self._most_prompts:
            if len(chunks) == len(self._prefilling) and not (may_admit and self._admit_next(budget)):
                break
            sequence = self._prefilling[len(chunks)]
            tokens = self._length(sequence) - sequence._computed
            if self._limits.chunked_prefill:
                tokens = min(tokens, budget)
            elif chunks and tokens > budget:
                break
            if not self._has_room(lacking := self._lacking(sequence, tokens)) and self._can_preempt:
                self._preempt(sequence)
                break
            self._grow(sequence, lacking)
            if sequence._computed + tokens >= sequence.prompt_tokens:  # the next prompt may use it at once
                self._share(sequence, sequence.prompt_tokens)
            chunks.append((sequence, tokens))
            budget -= tokens
        return chunks

    def _alike_steps(self) -> int:
        """Until a sequence ends, the KV cache is full, or a waiting request may be admitted."""
        while self._decoding.get(self._endings[0][2]) != self._endings[0][0]:
            heapq.heappop(self._endings)  # it was preempted or aborted
        steps = min(self._endings[0][0] - len(self._decoded_s), LONGEST_RUN)
        if self._waiting and self._waiting[0]._ready_step > self._steps:
            steps = min(steps, self._waiting[0]._ready_step - self._steps)
        until_full = (self._kv_tokens - self._used_tokens) / self._growth if self._growth else math.inf
        return max(1, int(min(steps, until_full)))

    def _admit_next(self, budget: float) -> bool:
        if not self._waiting:
            return False
        sequence, is_busy = self._waiting[0], bool(self._admitted_rows)
        has_no_seat = self._admitted_rows + sequence.rows > self._most_rows
        if is_busy and (has_no_seat or sequence._ready_step > self._steps):
            return False
        # The prompt's last token is always computed, for its logits.
        reusable = self._length(sequence) - 1 if self._limits.caches_answers else sequence.prompt_tokens - 1
        node, sequence._shared_blocks = self._cache.hold_known(sequence.blocks[: reusable // BLOCK_TOKENS])
        given = min(sequence.given_cached, sequence.prompt_tokens - 1)
        sequence._computed = max(sequence._shared_blocks * BLOCK_TOKENS, given)
        needed = self._lacking(sequence, self._to_reserve(sequence, budget))
        if is_busy and not self._has_room(needed):
            self._cache.release(node)
            return False
        sequence._node = node
        self._grow(sequence, needed)
        sequence._computed = max(sequence._computed, self._slots.take(sequence._slot_blocks, reusable))
        if sequence.cached_tokens is None:
            sequence.cached_tokens = int(sequence._computed)
        self._admitted_rows += sequence.rows
        self._prefilling.append(self._waiting.popleft())
        self._evict()
        return True

    def _to_reserve(self, sequence: Sequence, budget: float) -> float:
        uncomputed = self._length(sequence) - sequence._computed
        if self._reserves_answers:
            return uncomputed + sequence.rows * (sequence.output_tokens + self._stride)
        return (
            min(uncomputed, budget)
            if self._limits.reserves == "chunk" and self._limits.chunked_prefill
            else uncomputed
        )

    def _end_chunk(self, sequence: Sequence, tokens: float, now_s: float) -> list[Sequence]:
        """The sequence, if that was all of it."""
        sequence._computed += tokens
        if sequence._node is None or sequence._computed < self._length(sequence):
            return []
        sequence.times_s.append(now_s)
        steps_left = decoding_steps(sequence.output_tokens, self._stride) + 1 - len(sequence.times_s)
        if steps_left <= 0:
            return [sequence]
        self._prefilling.remove(sequence)
        sequence._first_decode = len(self._decoded_s)
        self._decoding[sequence] = last = sequence._first_decode + steps_left
        heapq.heappush(self._endings, (last, next(self._tickets), sequence))
        self._rows += sequence.rows
        self._context_tokens += sequence.rows * sequence._computed
        return []

    def _end_decodes(self, ends_s: NDArray[np.float64]) -> list[Sequence]:
        self._decoded_s.frombytes(ends_s.tobytes())
        self._context_tokens += self._rows * self._stride * len(ends_s)
        self._own_tokens += self._growth * len(ends_s)
        finished = []
        while self._endings and self._endings[0][0] <= len(self._decoded_s):
            last, _, sequence = heapq.heappop(self._endings)
            if self._decoding.get(sequence) == last and sequence not in finished:
                finished.append(sequence)
        return finished

    def _finish(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.counters["request_success"] += 1
        self.counters["prompt_tokens"] += sequence.prompt_tokens
        self.counters["generation_tokens"] += sequence.rows * sequence.output_tokens
        self.counters["prefix_cache_queries"] += sequence.prompt_tokens * self._limits.prefix_caching
        self.counters["prefix_cache_hits"] += sequence.cached_tokens or 0

    def _preempt(self, sequence: Sequence) -> None:
        """It is computed again later, as far as the prefix cache has lost it."""
        self._release(sequence)
        self._waiting.appendleft(sequence)
        self.counters["num_preemptions"] += 1

    def _release(self, sequence: Sequence) -> None:
        computed = sequence._computed
        if self._decoding.pop(sequence, None) is None:
            self._prefilling.remove(sequence)
        else:
            decoded_s = self._decoded_s[sequence._first_decode :]
            sequence.times_s += decoded_s
            computed += self._stride * len(decoded_s)
            if not self._reserves_answers:
                sequence._own_tokens += sequence.rows * (computed - sequence._computed)
            self._rows -= sequence.rows
            self._context_tokens -= sequence.rows * computed
        self._admitted_rows -= sequence.rows
        cached = computed if self._limits.caches_answers else min(computed, sequence.prompt_tokens)
        self._share(sequence, cached)
        self._slots.put(sequence._slot_blocks[: int(cached) // BLOCK_TOKENS])
        self._grow(sequence, -sequence._own_tokens)
        assert sequence._node is not None
        self._cache.release(sequence._node)
        sequence._node = None

    def _share(self, sequence: Sequence, tokens: float) -> None:
        """Puts its first tokens into the prefix cache."""
        blocks = sequence.blocks[: int(tokens) // BLOCK_TOKENS]
        if len(blocks) > sequence._shared_blocks:
            assert sequence._node is not None
            node, known = self._cache.hold_known(blocks)
            self._cache.release(sequence._node)
            self._grow(sequence, (sequence._shared_blocks - len(blocks)) * BLOCK_TOKENS)
            sequence._node, sequence._shared_blocks = self._cache.extend(node, blocks[known:]), len(blocks)

    def _lacking(self, sequence: Sequence, tokens: float) -> float:
        """The room in the KV cache that it needs for so many more tokens of its prompt, and has not got."""
        held = sequence._shared_blocks * BLOCK_TOKENS + sequence._own_tokens
        return max(0, sequence._computed + tokens - held)

    def _has_room(self, tokens: float) -> bool:
        """After the sequences that decode have had theirs."""
        return not tokens or self._used_tokens + tokens + self._growth <= self._kv_tokens

    def _grow(self, sequence: Sequence, tokens: float) -> None:
        sequence._own_tokens += tokens
        self._own_tokens += tokens

    def _evict(self) -> None:
        room = (self._limits.prefix_cache_tokens or self._kv_tokens) - self._used_tokens
        self._cache.shrink(room)
        self._slots.shrink(room, free_slots=(self._limits.max_num_seqs or 1) - self._admitted_rows)

    def _begun(self, now_s: float) -> int:
        """How many steps of the run have begun."""
        return int(self._run.ends_s.searchsorted(now_s, "right")) + 1 if self._run else 0

    def _cut_run(self, steps: int) -> None:
        if self._run and steps < len(self._run.ends_s):
            self._run = _Run(self._run.ends_s[:steps], decodes=True)

    def _length(self, sequence: Sequence) -> int:
        """Its prompt, and what it had generated before a preemption."""
        return sequence.prompt_tokens + min(int(len(sequence.times_s) * self._stride), sequence.output_tokens)

    def _peak(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            if amount > self._peaks[name]:
                self._peaks[name] = int(amount)

    @property
    def _growth(self) -> float:
        """The room in the KV cache that a step's decoding takes."""
        return 0 if self._reserves_answers else self._rows * self._stride

    @property
    def _used_tokens(self) -> float:
        return self._cache.held_tokens + self._own_tokens

    @property
    def _can_preempt(self) -> bool:
        return len(self._prefilling) + len(self._decoding) > 1
