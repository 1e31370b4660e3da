"""Decides what runs in each step: continuous batching, chunked prefill, admission and preemption."""

from collections import deque
from itertools import islice

from inferlab.engine.cache.pages import PagePool
from inferlab.engine.jobs import PAGE_TOKENS
from inferlab.engine.search.unit import Piece, Unit

# A unit too large to fit now lets this many later ones go first, and then holds the queue until it fits.
MAX_OVERTAKES = 32
LOOK_AHEAD = 256


class Scheduler:
    def __init__(self, pool: PagePool, max_rows: int, max_prefill_tokens: int) -> None:
        self.pool = pool
        self.waiting: deque[Unit] = deque()
        self.running: dict[Unit, None] = {}  # in order of admission
        self.preemptions = 0
        self._max_prefill_tokens = max_prefill_tokens
        self._free_seats = list(reversed(range(max_rows)))

    def schedule(self) -> list[Piece]:
        """Every running unit advances, oldest first. The prompt tokens left over go to new units."""
        pieces: list[Piece] = []
        budget = self._max_prefill_tokens
        preemptions = self.preemptions
        for unit in list(self.running):
            if unit in self.running and not unit.all_scheduled and self._make_room(unit):
                budget -= self._advance(unit, budget, pieces)
        # A unit just preempted may have a token in flight, and must not come back before that arrives.
        if self.preemptions == preemptions:
            self._admit(budget, pieces)
        return pieces

    def remove(self, unit: Unit) -> None:
        if unit in self.running:
            self._release(unit)
        else:
            self.waiting.remove(unit)

    def _advance(self, unit: Unit, budget: int, pieces: list[Piece]) -> int:
        """Add the unit's next piece, and return how much of the budget it took."""
        if unit.decoding:
            pieces.append(unit.decode())
            count = 0
        elif count := min(unit.unread, budget):
            pieces.append(unit.read(count))
        self._publish(unit)
        return count

    def _admit(self, budget: int, pieces: list[Piece]) -> None:
        passed: list[Unit] = []
        for unit in list(islice(self.waiting, LOOK_AHEAD)):
            if not budget or (passed and passed[0].overtaken >= MAX_OVERTAKES):
                break
            if self._start(unit):
                self.waiting.remove(unit)
                budget -= self._advance(unit, budget, pieces)
                for earlier in passed:
                    earlier.overtaken += 1
            else:
                passed.append(unit)

    def _start(self, unit: Unit) -> bool:
        """Give a waiting unit its seats and pages, if there are enough."""
        if unit.rows > len(self._free_seats):
            return False
        unit.restart()
        # The last token is always computed, for its logits; a prompt to be scored needs all of them.
        reusable = 0 if unit.scores_prompt else (len(unit.tokens) - 1) // PAGE_TOKENS
        shared = self.pool.find(islice(unit.keys, reusable))
        # A spare page for each running unit keeps a newcomer from being preempted at once.
        if sum(unit.pages_needed()) - len(shared) + len(self.running) > self.pool.available(shared):
            return False
        self.pool.share(shared)
        unit.pages, unit.published, unit.computed = shared, len(shared), len(shared) * PAGE_TOKENS
        unit.decoding = False
        unit.seats = [self._free_seats.pop() for _ in range(unit.rows)]
        if unit.prefix.cached_tokens is None:
            unit.prefix.cached_tokens = unit.computed
        self.running[unit] = None
        return self._make_room(unit)

    def _make_room(self, unit: Unit) -> bool:
        """Give a unit the pages for its next step, preempting the youngest units, itself included."""
        pages, trail_pages = unit.pages_needed()
        missing = pages + trail_pages - len(unit.pages) - len(unit.trail_pages)
        if not missing:
            return True
        while missing > self.pool.available():
            youngest = next(reversed(self.running))
            self._release(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is unit:
                return False
        unit.pages += self.pool.take(pages - len(unit.pages))
        unit.trail_pages += self.pool.take(trail_pages - len(unit.trail_pages))
        return True

    def _publish(self, unit: Unit) -> None:
        """Pages are offered once scheduled: each layer stores all of a step's keys before any is read."""
        full = min(unit.computed, len(unit.tokens)) // PAGE_TOKENS
        if full > unit.published:
            keys = unit.keys
            for index in range(unit.published, full):
                self.pool.publish(unit.pages[index], keys[index])
            unit.published = full

    def _release(self, unit: Unit) -> None:
        self._publish(unit)
        self.pool.release(unit.pages + unit.trail_pages)
        self._free_seats += unit.seats
        unit.pages, unit.trail_pages, unit.seats = [], [], []
        del self.running[unit]
