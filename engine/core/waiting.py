"""The units that wait for seats and pages: a line for each request, and the requests in turn."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from inferlab.engine.core.search.unit import Unit


class Waiting:
    """Every change takes constant time, so that aborting a large request is quick."""

    def __init__(self) -> None:
        self._lines: OrderedDict[object, OrderedDict[Unit, None]] = OrderedDict()
        self._units = 0

    def __iter__(self) -> Iterator[object]:
        """The requests, in turn."""
        return iter(self._lines)

    def __contains__(self, request: object) -> bool:
        return request in self._lines

    def count(self, *, but: Iterable[object]) -> int:
        """The units of all other requests."""
        return self._units - sum(len(self._lines.get(request, ())) for request in but)

    def first(self, request: object) -> Unit:
        return next(iter(self._lines[request]))

    def add(self, unit: Unit, *, first: bool = False) -> None:
        line = self._lines.setdefault(unit.request, OrderedDict())
        line[unit] = None
        line.move_to_end(unit, last=not first)
        self._units += 1

    def remove(self, unit: Unit) -> None:
        del self._lines[unit.request][unit]
        if not self._lines[unit.request]:
            del self._lines[unit.request]
        self._units -= 1

    def move(self, request: object, *, to_front: bool) -> None:
        self._lines.move_to_end(request, last=not to_front)
