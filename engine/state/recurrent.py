"""Recurrent states lie in the same pages as keys and values, so one pool holds, evicts and counts both."""

from dataclasses import dataclass

from inferlab.engine.backends.sizes import DeltaSizes, TrailSizes
from inferlab.engine.state.pages import PagePool


@dataclass(frozen=True)
class StateSizes:
    delta: DeltaSizes
    layers: int
    page_floats: int

    @property
    def state_pages(self) -> int:
        return -(-self.layers * self.delta.state // self.page_floats)

    def trail_pages(self, rows: int, steps: int) -> int:
        """For beams that make so many steps after their prompt's."""
        return -(-self.layers * TrailSizes(self.delta, rows, steps).total // self.page_floats)


@dataclass(frozen=True, slots=True)
class Transition:
    """Consecutive tokens take the state in some pages to one in others, or in the same."""

    count: int
    source: list[int]  # none at a prompt's start
    target: list[int]


class Snapshots:
    """States that others can start from, each named by the key of the page at whose end it stands."""

    def __init__(self, pool: PagePool, state_pages: int) -> None:
        self._pool = pool
        self._parts = [part.to_bytes(4) for part in range(state_pages)]

    def publish(self, key: bytes, pages: list[int]) -> None:
        for part, page in zip(self._parts, pages, strict=True):
            self._pool.publish(page, key + part)

    def find(self, key: bytes) -> list[int]:
        """Its pages, or none if any was evicted."""
        pages = self._pool.find(key + part for part in self._parts)
        return pages if len(pages) == len(self._parts) else []
