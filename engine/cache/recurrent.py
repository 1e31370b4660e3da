"""Gives each running unit its recurrent state, and leaves snapshots where later prompts may branch off.

States lie in the same pages as the KV cache, so one pool holds, evicts and counts both. A snapshot is named
by the key of the page at whose end it stands. It costs no copy: the unit leaves its state's pages behind,
and its next tokens write to new ones.
"""

from dataclasses import dataclass, field

from inferlab.engine.backends.sizes import DeltaSizes
from inferlab.engine.cache.groups import CacheGroup, Extent, Hit, Holder, LayerSpec, Memory, MetadataBuilder
from inferlab.engine.cache.pages import PagePool
from inferlab.engine.cache.transitions import RecurrenceBuilder, StateSizes, Transition, Transitions
from inferlab.engine.jobs import PAGE_TOKENS
from inferlab.engine.steps import Scheduled

# A chat template may write its last tokens otherwise once the turn is history, as Qwen3.5's `<think>`.
REWRITTEN_TOKENS = 8


@dataclass(frozen=True)
class RecurrentSpec(LayerSpec):
    takes_a_plane = is_static = False

    delta: DeltaSizes

    def group(self, pool: PagePool, layers: int, page_bytes: int) -> CacheGroup:
        return RecurrentGroup(pool, StateSizes(self.delta, layers, page_bytes))

    def builder(self, memory: Memory, layers: int) -> MetadataBuilder:
        page_bytes = memory.pages[:, :, :, :PAGE_TOKENS].nbytes
        return RecurrenceBuilder(StateSizes(self.delta, layers, page_bytes), memory.pages)


@dataclass
class _Holding:
    state: list[int]
    source: list[int]  # where its state is now: in `state` from its first tokens on
    trails: list[int]
    places: set[int]  # in its prompt, where a snapshot is wanted
    for_siblings: list[int] = field(default_factory=list)  # the snapshot that the job's other samples need
    answer_key: bytes | None = None  # of the newest snapshot in its answer


class RecurrentGroup(CacheGroup):
    def __init__(self, pool: PagePool, sizes: StateSizes) -> None:
        super().__init__(pool)
        self._sizes = sizes
        # Long prompts get one at least this often, at which rate they take no more room than the KV cache.
        self._interval = PAGE_TOKENS << (sizes.state_pages - 1).bit_length()
        self._holdings: dict[Holder, _Holding] = {}
        self._read_in_step: list[list[int]] = []

    def most_pages(self, extent: Extent) -> int:
        """Its own state, the snapshot that it may start from, and its beams' trails."""
        return 2 * self._sizes.state_pages + self._sizes.trail_pages(extent.beams, extent.beam_steps)

    def find(self, unit: Holder, limit: int) -> Hit:
        for place in range(limit, 0, -PAGE_TOKENS):
            if snapshot := self._snapshot(_key(unit, place)):
                return Hit(place, snapshot, limit)
        return Hit(0, [], limit)

    def pages_to_start(self, unit: Holder, hit: Hit) -> int:
        return self._sizes.state_pages + self._trail_pages(unit)

    def start(self, unit: Holder, hit: Hit) -> None:
        self._read_in_step.append(hit.pages)
        length = len(unit.job.prompt)
        places = {_page_before(length)} if _has_siblings(unit) or self.pool.keep_released else set()
        if self.pool.keep_released:
            # The limit is how far an earlier prompt went the same way.
            places |= {hit.limit, _page_before(length - REWRITTEN_TOKENS + 1)}
            places.update(range(0, length, self._interval))
        state, trails = self.pool.take(self._sizes.state_pages), self.pool.take(self._trail_pages(unit))
        self._holdings[unit] = _Holding(state, hit.pages, trails, places)

    def advance(self, unit: Holder, entry: Scheduled) -> Transitions:
        holding = self._holdings[unit]
        if entry.prompt_ids is None and unit.job.is_search:
            return Transitions([Transition(entry.tokens, holding.state, holding.trails)])
        start, end, transitions = entry.position, entry.position + entry.tokens, []
        for place in range(start + -start % PAGE_TOKENS, end, PAGE_TOKENS):
            if self._wants_snapshot(unit, place, end):
                if place > start:
                    transitions.append(Transition(place - start, holding.source, holding.state))
                    start, holding.source = place, holding.state
                self._leave_snapshot(unit, place)
            if place and place == _page_before(len(unit.job.prompt)) and _has_siblings(unit):
                holding.for_siblings = self._snapshot(_key(unit, place))
                self.pool.share(holding.for_siblings)
        transitions.append(Transition(end - start, holding.source, holding.state))
        holding.source = holding.state
        return Transitions(transitions)

    def end_schedule(self) -> None:
        """The step's snapshots may now be evicted: whoever takes their pages runs in a later step."""
        for snapshot in self._read_in_step:
            self.pool.release(snapshot)
        self._read_in_step.clear()

    def free(self, unit: Holder) -> None:
        holding = self._holdings[unit]
        if 0 < unit.computed <= unit.length and not unit.computed % PAGE_TOKENS:
            self._publish(unit, unit.computed)
        self.pool.release(holding.for_siblings + holding.state + holding.trails)
        del self._holdings[unit]

    def _wants_snapshot(self, unit: Holder, place: int, end: int) -> bool:
        ends_answer = self.pool.keep_released and len(unit.job.prompt) <= place == _page_before(end)
        return (
            place > 0
            and (ends_answer or place in self._holdings[unit].places)
            and self.pool.available() >= self._sizes.state_pages
            and not self._snapshot(_key(unit, place))
        )

    def _leave_snapshot(self, unit: Holder, place: int) -> None:
        holding = self._holdings[unit]
        self._publish(unit, place)
        self._read_in_step.append(holding.state)
        holding.state = self.pool.take(self._sizes.state_pages)

    def _publish(self, unit: Holder, place: int) -> None:
        """An answer keeps only its newest snapshot."""
        holding, key = self._holdings[unit], _key(unit, place)
        self.pool.publish_whole(key, holding.state)
        if place > len(unit.job.prompt):
            if holding.answer_key:
                self.pool.discard(self._snapshot(holding.answer_key))
            holding.answer_key = key

    def _snapshot(self, key: bytes) -> list[int]:
        return self.pool.find_whole(key, self._sizes.state_pages)

    def _trail_pages(self, unit: Holder) -> int:
        return self._sizes.trail_pages(unit.rows, unit.job.max_tokens - 1) if unit.job.is_search else 0


def _key(unit: Holder, place: int) -> bytes:
    return unit.page_key(place // PAGE_TOKENS - 1)


def _page_before(length: int) -> int:
    """The last page boundary with a token after it."""
    return (length - 1) // PAGE_TOKENS * PAGE_TOKENS


def _has_siblings(unit: Holder) -> bool:
    return unit.job.n > 1 and not unit.job.is_search
