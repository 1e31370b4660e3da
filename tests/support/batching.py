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
    caches_answers: bool = False
    chunked_prefill: bool = True  # without it, the first prompt of a step may exceed the budget
    prefill_first: bool = False  # as in SGLang and vLLM's V0: nothing decodes while a prompt can be computed
    schedules_ahead: bool = False  # a step is scheduled as the one before it begins
    # A step costs the first of these, and each of the others for every such token in it.
    step_s: float = 0.008
    prompt_token_s: float = 6e-5
    decode_token_s: float = 1e-4
    context_token_s: float = 0.0  # for each token that a decoding sequence attends to
    attention_s: float = 0.0  # for each prompt token, times the tokens that it attends to
    # With a time for reading the weights, the rest of a step is a roofline: the larger of its memory time
    # (the weights and the context) and its compute time (all the others).
    weights_s: float | None = None
    batch_sizes: tuple = ()  # as with CUDA graphs, the decoding sequences are padded to the next of these
    prompt_multiple: int = 1  # to which a step's prompt tokens are padded
    noise: float = 0.0  # the sigma of a log-normal factor on each step
    seed: int = 0
    # With speculation, a decoding step checks so many drafted tokens. It accepts each with this chance, up to
    # the first that it rejects, and adds a token of its own.
    draft_tokens: int = 0
    acceptance: float = 1.0
    # The rest is outside the scheduler. These two pass before it hears of a request.
    request_s: float = 0.0
    tokenize_s: float = 0.0  # for each token of the prompt
    context_len: int | None = None
    has_metrics: bool = True  # without them, it does not say whose program it is either
    reports_cached_tokens: bool = True
    can_reset: bool = True

    def cost_s(self, decodes, context_tokens, prompt_tokens, attended):
        decodes = decodes and next((size for size in self.batch_sizes if size >= decodes), decodes)
        prompt_tokens += -prompt_tokens % self.prompt_multiple
        compute_s = self.decode_token_s * decodes + self.prompt_token_s * prompt_tokens
        compute_s += self.attention_s * attended
        memory_s = self.context_token_s * context_tokens
        if self.weights_s is None:
            return self.step_s + compute_s + memory_s
        return self.step_s + max(compute_s, self.weights_s + memory_s)


@dataclass(eq=False, slots=True)
class Sequence:
    prompt_len: int
    output_len: int
    hashes: list = field(default_factory=list)  # of its tokens up to the end of each whole block
    generated: int = 0
    computed: int = 0  # the tokens that are in the KV cache
    cached_tokens: int | None = None  # what the prefix cache gave at its first admission
    blocks: int = 0  # that it holds
    shared: int = 0  # how many of those, from the first, are in the prefix cache

    @classmethod
    def of(cls, ids, output_len, salt=None, answer=()):
        """`answer` holds the ids that it will be given, if they are to be cached too."""
        hashes, last, whole = [], salt, [*ids, *answer]
        for end in range(BLOCK_TOKENS, len(whole) + 1, BLOCK_TOKENS):
            hashes.append(last := hash((last, *whole[end - BLOCK_TOKENS : end])))
        return cls(len(ids), output_len, hashes)

    @property
    def is_finished(self):
        return self.generated == self.output_len

    @property
    def is_decoding(self):
        return self.generated and self.computed == self.prompt_len + self.generated - 1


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
        """Put its newly computed blocks into the prefix cache."""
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
        self._too_late = []  # for the step that is already scheduled
        self.counters = Counter()  # by vLLM's names
        self._chance = random.Random(settings.seed)

    @property
    def accept_length(self):
        """The mean number of tokens that a decoding step yielded, before an answer's end cut them off."""
        return self.counters["decoded_tokens"] / self.counters["decodes"]

    @property
    def is_idle(self):
        return not (self.waiting or self.running or self._too_late)

    def add(self, sequence):
        if _blocks(sequence.prompt_len + sequence.output_len) > self.pool.total:
            raise ValueError("the request is longer than the KV cache")
        if not self.settings.prefix_caching:
            sequence.hashes = []
        is_late = self.settings.schedules_ahead and (self.running or self._too_late)
        (self._too_late if is_late else self.waiting).append(sequence)

    def abort(self, sequence):
        for queue in (self.waiting, self.running, self._too_late):
            if sequence in queue:
                queue.remove(sequence)
        self.pool.release(sequence)

    def step(self):
        settings, emitted = self.settings, []
        decodes = context_tokens = prompt_tokens = attended = 0
        for sequence, tokens in self._schedule():
            accepted = 0
            if sequence.generated and tokens == 1:
                decodes += 1
                context_tokens += sequence.computed
                accepted = self._verify(sequence) if settings.draft_tokens else 0
                sequence.computed += 1 + accepted
            else:
                prompt_tokens += tokens
                attended += tokens * (sequence.computed + (tokens + 1) / 2)
                sequence.computed += tokens
            if sequence.shared < min(sequence.computed // BLOCK_TOKENS, len(sequence.hashes)):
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
        self.waiting += self._too_late
        self._too_late.clear()
        cost_s = settings.cost_s(decodes, context_tokens, prompt_tokens, attended)
        return Step(
            cost_s * self._chance.lognormvariate(0, settings.noise) if settings.noise else cost_s, emitted
        )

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
        if self.settings.prefill_first:
            prompts = [each for each in self.running[-1:] if not each.is_decoding]
            return self._with_admitted(self._continue(prompts)) or self._continue(self.running)
        preemptions = self.counters["num_preemptions"]
        batch = self._continue(self.running)
        return batch if self.counters["num_preemptions"] > preemptions else self._with_admitted(batch)

    def _continue(self, running):
        budget, batch = self.settings.token_budget, []
        for sequence in running:  # a preemption takes from its end
            tokens = min(sequence.prompt_len + sequence.generated - sequence.computed, budget)
            fits = sequence.computed + tokens <= sequence.blocks * BLOCK_TOKENS
            if not tokens or not (fits or self._make_room(sequence, tokens)):
                break
            batch.append((sequence, tokens))
            budget -= tokens
        return batch

    def _with_admitted(self, batch):
        budget, continued = self.settings.token_budget - sum(tokens for _, tokens in batch), len(batch)
        while budget > 0 and self.waiting and len(self.running) < self.settings.max_running:
            if not (tokens := self._admit(self.waiting[0], budget, is_first=len(batch) == continued)):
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

    def _admit(self, sequence, budget, is_first):
        """The tokens of its first chunk, or 0 if the step or the KV cache has no room for them."""
        hits = self.pool.cached_blocks(sequence)
        cached, whole = hits * BLOCK_TOKENS, sequence.prompt_len + sequence.generated
        tokens = min(whole - cached, budget) if self.settings.chunked_prefill else whole - cached
        if tokens > budget and not is_first:
            return 0
        if not self.pool.admit(sequence, hits, whole if self.settings.prefill_first else cached + tokens):
            return 0
        sequence.computed = cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self.counters["prefix_cache_queries"] += sequence.prompt_len * self.settings.prefix_caching
            self.counters["prefix_cache_hits"] += cached
        return tokens


def _blocks(tokens):
    return -(-tokens // BLOCK_TOKENS)
