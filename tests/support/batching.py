"""A scheduler that batches as vLLM's does. It has no clock: each step says what it costs.

`batching_server.py` serves it in real or virtual time, and `batching_truth.py` computes a load's truth.
"""

import random
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field

BLOCK_TOKENS = 16
WAKE_S = 1e-5  # an idle server takes this long to begin, so requests that come together share a step


@dataclass(frozen=True)
class Settings:
    token_budget: int = 2048  # for one step, prompts and decoded tokens together
    max_running: int = 256
    kv_tokens: int = 2_000_000
    prefix_caching: bool = True
    # A step costs the first of these, and each of the others for every such token in it.
    step_s: float = 0.008
    prompt_token_s: float = 6e-5
    decode_token_s: float = 1e-4
    context_token_s: float = 0.0  # for each token that a decoding sequence attends to
    # With speculation, a decoding step checks so many drafted tokens. It accepts each with this chance, up to
    # the first that it rejects, and adds a token of its own.
    draft_tokens: int = 0
    acceptance: float = 1.0


@dataclass(eq=False, slots=True)
class Sequence:
    prompt_len: int
    output_len: int
    hashes: list = field(default_factory=list)  # of the prompt up to the end of each whole block
    generated: int = 0
    computed: int = 0  # the tokens that are in the KV cache
    cached_tokens: int | None = None  # what the prefix cache gave at its first admission
    blocks: int = 0  # that it holds
    shared: int = 0  # how many of those, from the first, are in the prefix cache

    @classmethod
    def of(cls, ids, output_len, salt=None):
        hashes, last = [], salt
        for end in range(BLOCK_TOKENS, len(ids) + 1, BLOCK_TOKENS):
            hashes.append(last := hash((last, *ids[end - BLOCK_TOKENS : end])))
        return cls(len(ids), output_len, hashes)

    @property
    def is_finished(self):
        return self.generated == self.output_len


@dataclass(frozen=True)
class Step:
    cost_s: float
    emitted: list  # the sequences that have more tokens at its end


class BlockPool:
    """The KV cache. A block that nobody holds stays in the prefix cache until its room is needed."""

    def __init__(self, total):
        self.total = self.free = total  # the idle ones are among the free
        self._holders = Counter()
        self._idle = OrderedDict()  # the least recently used comes first

    def cached_blocks(self, sequence):
        """The prompt's last token is always computed, for its logits."""
        usable = sequence.hashes[: (sequence.prompt_len - 1) // BLOCK_TOKENS]
        misses = (n for n, key in enumerate(usable) if key not in self._holders and key not in self._idle)
        return next(misses, len(usable))

    def admit(self, sequence, hits, tokens):
        """Take over the first `hits` blocks and make room for `tokens` in all, or else change nothing."""
        keys = sequence.hashes[:hits]
        if _blocks(tokens) - sum(key in self._holders for key in keys) > self.free:
            return False
        for key in keys:
            self.free -= key not in self._holders
            self._idle.pop(key, None)
            self._holders[key] += 1
        sequence.blocks = sequence.shared = hits
        return self.grow(sequence, tokens)

    def grow(self, sequence, tokens):
        needed = _blocks(tokens) - sequence.blocks
        if needed > self.free:
            return False
        self.free -= needed
        sequence.blocks += needed
        while len(self._idle) > self.free:
            self._idle.popitem(last=False)
        return True

    def share(self, sequence):
        """Put the prompt's newly computed blocks into the prefix cache."""
        for key in sequence.hashes[sequence.shared : sequence.computed // BLOCK_TOKENS]:
            self.free += key in self._holders  # another sequence has computed it too, and one copy will do
            self._idle.pop(key, None)
            self._holders[key] += 1
            sequence.shared += 1

    def release(self, sequence):
        self.free += sequence.blocks - sequence.shared
        for key in reversed(sequence.hashes[: sequence.shared]):  # so a prefix outlives what follows it
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._idle[key] = None
                self.free += 1
        sequence.blocks = sequence.shared = sequence.computed = 0

    def reset(self):
        """As in vLLM, nothing happens while a block is in use."""
        if self.free == self.total:
            self._idle.clear()
        return self.free == self.total


class Scheduler:
    """Running sequences come first, in the order of their admission. Waiting ones get the budget's rest."""

    def __init__(self, settings):
        self.settings = settings
        self.pool = BlockPool(settings.kv_tokens // BLOCK_TOKENS)
        self.waiting, self.running = deque(), []
        self.counters = Counter()  # by vLLM's names
        self._chance = random.Random(0)

    @property
    def accept_length(self):
        """The mean number of tokens that a decoding step yielded, before an answer's end cut them off."""
        return self.counters["decoded_tokens"] / self.counters["decodes"]

    @property
    def is_idle(self):
        return not (self.waiting or self.running)

    def add(self, sequence):
        if _blocks(sequence.prompt_len + sequence.output_len) > self.pool.total:
            raise ValueError("the request is longer than the KV cache")
        if not self.settings.prefix_caching:
            sequence.hashes = []
        self.waiting.append(sequence)

    def abort(self, sequence):
        for queue in (self.waiting, self.running):
            if sequence in queue:
                queue.remove(sequence)
        self.pool.release(sequence)

    def step(self):
        settings, emitted = self.settings, []
        cost_s = settings.step_s
        for sequence, tokens in self._schedule():
            accepted = 0
            if sequence.generated and tokens == 1:
                cost_s += settings.decode_token_s + settings.context_token_s * sequence.computed
                accepted = self._verify(sequence) if settings.draft_tokens else 0
                sequence.computed += 1 + accepted
            else:
                cost_s += settings.prompt_token_s * tokens
                sequence.computed += tokens
                self.pool.share(sequence)
            if sequence.computed == sequence.prompt_len + sequence.generated + accepted:
                if not sequence.generated:
                    self.counters["prompt_tokens"] += sequence.prompt_len
                sequence.generated += 1 + accepted
                self.counters["generation_tokens"] += 1 + accepted
                emitted.append(sequence)
        for sequence in [each for each in emitted if each.generated == each.output_len]:
            self.counters["request_success"] += 1
            self.running.remove(sequence)
            self.pool.release(sequence)
        return Step(cost_s, emitted)

    def _verify(self, sequence):
        """How many drafted tokens are accepted and fit the answer. With no room in the KV cache, none is."""
        drafted, left = self.settings.draft_tokens, sequence.output_len - sequence.generated - 1
        if (needed := sequence.computed + 1 + min(drafted, left)) > sequence.blocks * BLOCK_TOKENS:
            drafted *= self.pool.grow(sequence, needed)
        accepted = next(
            (n for n in range(drafted) if self._chance.random() >= self.settings.acceptance), drafted
        )
        self.counters.update(decodes=1, decoded_tokens=1 + accepted, spec_decode_num_draft_tokens=drafted)
        self.counters.update(spec_decode_num_drafts=1, spec_decode_num_accepted_tokens=accepted)
        return min(accepted, left)

    def _schedule(self):
        """Each sequence of the next step, with its number of tokens."""
        budget, batch, preemptions = self.settings.token_budget, [], self.counters["num_preemptions"]
        for sequence in self.running:  # a preemption takes from its end
            tokens = min(sequence.prompt_len + sequence.generated - sequence.computed, budget)
            fits = sequence.computed + tokens <= sequence.blocks * BLOCK_TOKENS
            if not tokens or not (fits or self._make_room(sequence, tokens)):
                break
            batch.append((sequence, tokens))
            budget -= tokens
        if self.counters["num_preemptions"] > preemptions:
            return batch
        while budget and self.waiting and len(self.running) < self.settings.max_running:
            if not (tokens := self._admit(self.waiting[0], budget)):
                break
            self.running.append(self.waiting.popleft())
            batch.append((self.running[-1], tokens))
            budget -= tokens
        return batch

    def _make_room(self, sequence, tokens):
        """Preempt the youngest until it fits. They are computed again later. False if it was one of them."""
        while not self.pool.grow(sequence, sequence.computed + tokens):
            youngest = self.running.pop()
            self.pool.release(youngest)
            self.waiting.appendleft(youngest)
            self.counters["num_preemptions"] += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self, sequence, budget):
        """The tokens of its first chunk, or 0 if the KV cache has no room for them."""
        hits = self.pool.cached_blocks(sequence)
        cached = hits * BLOCK_TOKENS
        tokens = min(sequence.prompt_len + sequence.generated - cached, budget)
        if not self.pool.admit(sequence, hits, cached + tokens):
            return 0
        sequence.computed = cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self.counters["prefix_cache_queries"] += sequence.prompt_len * self.settings.prefix_caching
            self.counters["prefix_cache_hits"] += cached
        return tokens


def _blocks(tokens):
    return -(-tokens // BLOCK_TOKENS)
