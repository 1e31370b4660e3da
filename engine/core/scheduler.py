"""Decides what runs in each step: continuous batching, chunked prefill, admission and preemption."""

from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice

from inferlab.engine.cache.coordinator import CacheCoordinator, Reuse
from inferlab.engine.core.search.selection import Pending
from inferlab.engine.core.search.unit import Unit
from inferlab.engine.core.waiting import Waiting
from inferlab.engine.jobs import PAGE_TOKENS, Update
from inferlab.engine.steps import StepInput, UnitKey

# A unit too large to fit now lets this many later ones go first, and then holds the queue until it fits.
MAX_OVERTAKES = 32
LOOK_AHEAD = 256
TURN = 64  # samples of a prompt that start before their request goes to the back of the queue
# A request's share of the running rows. It may have more only while no other request needs the room.
SHARE, LEAST_SHARE_ROWS = 0.25, 64


class Scheduler:
    def __init__(self, caches: CacheCoordinator, max_rows: int, max_prefill_tokens: int) -> None:
        self._caches = caches
        self.waiting = Waiting()
        self.running: dict[Unit, None] = {}  # in order of admission
        self.paused: set[object] = set()  # requests that are left out of the steps
        self.preemptions = 0
        self._max_rows = max_rows
        self._max_prefill_tokens = max_prefill_tokens
        self._free_seats = list(reversed(range(max_rows)))
        self._units: dict[int, dict[int, Unit]] = {}  # by job and choice
        self._unit_of: dict[UnitKey, Unit] = {}
        self._rows_of: Counter[object] = Counter()  # each request's running rows
        self._just_preempted: set[Unit] = set()

    def schedule(self) -> StepInput:
        """Every running unit advances, oldest first. The prompt tokens left over go to new units."""
        self._just_preempted.clear()
        self._make_way()
        ready = [one for one in self.running if one.steps < one.most_steps and one.request not in self.paused]
        if short := self._caches.short_of_pages(ready):
            for unit in ready:
                if unit in short and unit in self.running:
                    self._make_room(unit)
            ready = [unit for unit in ready if unit in self.running]
        budget = self._max_prefill_tokens
        for unit in ready:
            if unit.decoding:
                self._caches.add_to_step(unit, unit.decode())
            elif budget:
                budget -= self._prefill(unit, budget)
        self._admit(budget)
        return self._caches.end_schedule()

    def update(self, prompt_scores: Iterable[Pending], sampled: Iterable[Pending]) -> list[Update]:
        """Hand a finished step's results to the units that have not ended meanwhile."""
        for read in prompt_scores:
            for key, scores in read():
                if unit := self._unit_of.get(key):
                    unit.accept_scores(scores)
        updates: list[Update] = []
        for read in sampled:
            for key, result in read():
                if (unit := self._unit_of.get(key)) and (own := unit.accept(result)):
                    updates += own
                    if own[-1].finish_reason:
                        self.end(unit.job.id, unit.choice)
        return updates

    def add(self, unit: Unit, *, first: bool = False) -> None:
        self._units.setdefault(unit.job.id, {})[unit.choice] = self._unit_of[unit.key] = unit
        self.waiting.add(unit, first=first)

    def end(self, job_id: int, choice: int | None = None) -> None:
        """Drop a job's units, or the one of a choice that has started."""
        units = self._units.get(job_id, {})
        for index in list(units) if choice is None else units.keys() & {choice}:
            unit = units.pop(index)
            del self._unit_of[unit.key]
            if unit in self.running:
                self._release(unit)
            else:
                self.waiting.remove(unit)
        if not units:
            self._units.pop(job_id, None)

    def busy(self) -> bool:
        return not (
            self.paused.issuperset(self._rows_of) and all(map(self.paused.__contains__, self.waiting))
        )

    def _prefill(self, unit: Unit, budget: int) -> int:
        """Add the unit's next unread tokens, and return how many those are."""
        count = min(unit.unread, budget)
        self._caches.add_to_step(unit, unit.prefill(count))
        return count

    def _admit(self, budget: int) -> None:
        passed: list[Unit] = []
        requests = deque(self._next_requests())
        while requests and budget > 0 and not (passed and passed[0].overtaken >= MAX_OVERTAKES):
            request = requests.popleft()
            unit = self.waiting.first(request)
            # A unit just preempted may have a token in flight, and must not come back before that arrives.
            if unit in self._just_preempted or (reuse := self._way_in(unit)) is None:
                if self._has_its_share(request):
                    continue
                if unit in self._just_preempted:
                    break
                passed.append(unit)
                continue
            if budget < min(reuse.unread_source, self._max_prefill_tokens):
                break  # a source cannot be read in chunks, so it waits for a step with room, or its own
            turn_is_over = self._leave_queue(unit)
            self._start(unit, reuse)
            budget -= self._prefill(unit, budget) + reuse.unread_source
            for earlier in passed:
                earlier.overtaken += 1
            if request in self.waiting and turn_is_over:
                self.waiting.move(request, to_front=False)
                requests.append(request)
            elif request in self.waiting:
                requests.appendleft(request)

    def _next_requests(self) -> Iterator[object]:
        return islice((request for request in self.waiting if request not in self.paused), LOOK_AHEAD)

    def _leave_queue(self, unit: Unit) -> bool:
        """Put the job's next sample in the unit's place, and say whether the request has had its turn."""
        is_new, unit.has_run = not unit.has_run, True
        sibling = unit.next_sibling() if is_new else None
        if sibling:
            self.add(sibling, first=True)
        self.waiting.remove(unit)
        # A sample that scores its prompt reads all of it again, which is turn enough.
        return is_new and (sibling is None or sibling.choice % TURN == 0 or unit.scores_prompt)

    def _way_in(self, unit: Unit) -> Reuse | None:
        """What in the cache a waiting unit would start from. None if it lacks seats or other pages."""
        if unit.rows > len(self._free_seats):
            return None
        unit.restart()
        # The last token is always computed, for its logits; a prompt to be scored needs all of them.
        reusable = 0 if unit.scores_prompt else (unit.length - 1) // PAGE_TOKENS * PAGE_TOKENS
        reuse = self._caches.find(unit, reusable)
        # A spare page for each running unit keeps a newcomer from being preempted at once.
        return reuse if self._caches.fits(unit, reuse, spare_pages=len(self.running)) else None

    def _start(self, unit: Unit, reuse: Reuse) -> None:
        self._caches.start(unit, reuse)
        unit.computed, unit.decoding = reuse.tokens, False
        unit.seats = array("i", [self._free_seats.pop() for _ in range(unit.rows)])
        if unit.prefix.cached_tokens is None:
            unit.prefix.cached_tokens = reuse.tokens + len(unit.job.source) - reuse.unread_source
        self.running[unit] = None
        self._rows_of[unit.request] += unit.rows

    def _make_way(self) -> None:
        """Preempt for the next request in turn, if others hold room that they have no claim to."""
        request = next((one for one in self._next_requests() if not self._has_its_share(one)), None)
        if request is not None:
            unit = self.waiting.first(request)
            while (surplus := self._surplus_unit()) and self._way_in(unit) is None:
                self._preempt(surplus, to_front=False)

    def _make_room(self, unit: Unit) -> None:
        """Give a unit the pages for its next step, preempting as needed. That may hit the unit itself."""
        while self._caches.missing(unit) > self._caches.pool.available():
            surplus = self._surplus_unit()
            self._preempt(surplus or next(reversed(self.running)), to_front=surplus is None)
            if unit not in self.running:
                return
        self._caches.grow(unit)

    def _surplus_unit(self) -> Unit | None:
        """The youngest unit that is beyond its request's share, or is paused and would lose no tokens."""
        share = self._share_rows()
        if not self.paused and max(self._rows_of.values(), default=0) <= share:
            return None
        for unit in reversed(self.running):
            is_idle = unit.request in self.paused and unit.resumes
            if is_idle or self._rows_of[unit.request] - unit.rows >= share:
                return unit
        return None

    def _has_its_share(self, request: object) -> bool:
        return self._rows_of[request] >= self._share_rows()

    def _share_rows(self) -> float:
        return max(SHARE * (self._max_rows - len(self._free_seats)), LEAST_SHARE_ROWS)

    def _preempt(self, unit: Unit, *, to_front: bool) -> None:
        self._release(unit)
        self.waiting.add(unit, first=True)
        self.waiting.move(unit.request, to_front=to_front)
        self._just_preempted.add(unit)
        self.preemptions += 1

    def _release(self, unit: Unit) -> None:
        self._caches.free(unit)
        self._free_seats += unit.seats
        unit.seats = array("i")
        del self.running[unit]
        self._rows_of[unit.request] -= unit.rows
        if not self._rows_of[unit.request]:
            del self._rows_of[unit.request]
