"""Gives each running unit its recurrent state, and leaves snapshots where later prompts may branch off.

A snapshot costs no copy: the unit leaves its state's pages behind, and its next tokens write to new ones.
"""

from dataclasses import dataclass, field, replace

from inferlab.engine.core.search.beam import BeamSearch
from inferlab.engine.core.search.unit import Scheduled, Unit
from inferlab.engine.jobs import PAGE_TOKENS
from inferlab.engine.state.pages import PagePool
from inferlab.engine.state.recurrent import Snapshots, StateSizes, Transition

# A chat template may write its last tokens otherwise once the turn is history, as Qwen3.5's `<think>`.
REWRITTEN_TOKENS = 8


@dataclass(frozen=True)
class Reuse:
    """What a waiting unit would start from."""

    pages: list[int]
    snapshot: list[int] = field(default_factory=list)  # the state at their end
    known_tokens: int = 0  # how far an earlier prompt went the same way


@dataclass
class _Holding:
    state: list[int]
    source: list[int]  # where its state is now: in `state` from its first tokens on
    trails: list[int]
    places: set[int]  # in its prompt, where a snapshot is wanted
    for_siblings: list[int] = field(default_factory=list)  # the snapshot that the job's other samples need
    answer_key: bytes | None = None  # of the newest snapshot in its answer


class States:
    def __init__(self, pool: PagePool, sizes: StateSizes) -> None:
        self._pool, self._sizes = pool, sizes
        self._snapshots = Snapshots(pool, sizes.state_pages)
        # Long prompts get one at least this often, at which rate they take no more room than the keys.
        self._interval = PAGE_TOKENS << (sizes.state_pages - 1).bit_length()
        self._holdings: dict[Unit, _Holding] = {}
        self._read_in_step: list[list[int]] = []

    def pages_needed(self, unit: Unit) -> int:
        return self._sizes.state_pages + self._trail_pages(unit)

    def reuse(self, unit: Unit, cached: list[int]) -> Reuse:
        """Cached pages are of use only as far as there is a snapshot."""
        for count in range(len(cached), 0, -1):
            if snapshot := self._snapshots.find(unit.page_key(count - 1)):
                return Reuse(cached[:count], snapshot, len(cached) * PAGE_TOKENS)
        return Reuse([], [], len(cached) * PAGE_TOKENS)

    def start(self, unit: Unit, reuse: Reuse) -> None:
        self._pool.share(reuse.snapshot)
        self._read_in_step.append(reuse.snapshot)
        length = len(unit.job.prompt)
        places = {_page_before(length)} if _has_siblings(unit) or self._pool.keep_released else set()
        if self._pool.keep_released:
            places |= {reuse.known_tokens, _page_before(length - REWRITTEN_TOKENS + 1)}
            places.update(range(0, length, self._interval))
        state, trails = self._pool.take(self._sizes.state_pages), self._pool.take(self._trail_pages(unit))
        self._holdings[unit] = _Holding(state, reuse.snapshot, trails, places)

    def advance(self, entry: Scheduled) -> Scheduled:
        """The entry, with the states that its tokens read and write."""
        unit, holding = entry.unit, self._holdings[entry.unit]
        if entry.from_seats and isinstance(unit, BeamSearch):
            return replace(entry, transitions=[Transition(entry.count, holding.state, holding.trails)])
        start, end, transitions = entry.position, entry.position + entry.count, []
        for place in range(start + -start % PAGE_TOKENS, end, PAGE_TOKENS):
            if self._wants_snapshot(unit, place, end):
                if place > start:
                    transitions.append(Transition(place - start, holding.source, holding.state))
                    start, holding.source = place, holding.state
                self._leave_snapshot(unit, place)
            if place and place == _page_before(len(unit.job.prompt)) and _has_siblings(unit):
                holding.for_siblings = self._snapshots.find(unit.page_key(place // PAGE_TOKENS - 1))
                self._pool.share(holding.for_siblings)
        transitions.append(Transition(end - start, holding.source, holding.state))
        holding.source = holding.state
        return replace(entry, transitions=transitions)

    def end_schedule(self) -> None:
        """The step's snapshots may now be evicted: whoever takes their pages runs in a later step."""
        for snapshot in self._read_in_step:
            self._pool.release(snapshot)
        self._read_in_step.clear()

    def release(self, unit: Unit) -> None:
        holding = self._holdings[unit]
        if 0 < unit.computed <= unit.length and not unit.computed % PAGE_TOKENS:
            self._publish(unit, unit.computed)
        self._pool.release(holding.for_siblings + holding.state + holding.trails)
        del self._holdings[unit]

    def _wants_snapshot(self, unit: Unit, place: int, end: int) -> bool:
        ends_answer = self._pool.keep_released and len(unit.job.prompt) <= place == _page_before(end)
        return (
            place > 0
            and (ends_answer or place in self._holdings[unit].places)
            and self._pool.available() >= self._sizes.state_pages
            and not self._snapshots.find(unit.page_key(place // PAGE_TOKENS - 1))
        )

    def _leave_snapshot(self, unit: Unit, place: int) -> None:
        holding = self._holdings[unit]
        self._publish(unit, place)
        self._read_in_step.append(holding.state)
        holding.state = self._pool.take(self._sizes.state_pages)

    def _publish(self, unit: Unit, place: int) -> None:
        """An answer keeps only its newest snapshot."""
        holding, key = self._holdings[unit], unit.page_key(place // PAGE_TOKENS - 1)
        self._snapshots.publish(key, holding.state)
        if place > len(unit.job.prompt):
            if holding.answer_key:
                self._pool.discard(self._snapshots.find(holding.answer_key))
            holding.answer_key = key

    def _trail_pages(self, unit: Unit) -> int:
        is_search = isinstance(unit, BeamSearch)
        return self._sizes.trail_pages(unit.rows, unit.job.max_tokens - 1) if is_search else 0


def _page_before(length: int) -> int:
    """The last page boundary with a token after it."""
    return (length - 1) // PAGE_TOKENS * PAGE_TOKENS


def _has_siblings(unit: Unit) -> bool:
    return unit.job.n > 1 and not isinstance(unit, BeamSearch)
