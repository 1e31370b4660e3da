"""Reads an engine's Prometheus counters before and after the load."""

from collections.abc import Iterator
from contextlib import contextmanager

from inferlab import EngineError, Handle
from inferlab.plugins.engines.prometheus import Page, read_page


@contextmanager
def growth(handle: Handle) -> Iterator[dict[str, float]]:
    """Yield a dict that, after the block, says how much each counter grew on all the servers together.

    It is empty if any of them could not be read, as a part would pass for the whole.
    """
    grown: dict[str, float] = {}
    before = _pages(handle)
    yield grown
    if before and (after := _pages(handle)):
        grown |= _summed(before, after)


def _pages(handle: Handle) -> list[Page]:
    """One for each server, or none at all."""
    try:
        pages = [page for server in handle.servers if (page := read_page(server))]
    except EngineError:
        return []
    return pages if len(pages) == len(handle.servers) else []


def _summed(before: list[Page], after: list[Page]) -> dict[str, float]:
    pairs = [(old.counters, new.counters) for old, new in zip(before, after, strict=True)]
    if any(
        new.get(name, 0) < old[name] for old, new in pairs for name in old if name.endswith("prompt_tokens")
    ):
        return {}  # a server began again from 0
    names = dict.fromkeys(name for page in after for name in page.counters)
    # SGLang lists a counter only once it has counted. Between different programs, an absent one is unknown.
    if len({page.programs for page in after}) > 1:
        names = dict.fromkeys(name for name in names if all(name in page.counters for page in after))
    return {name: sum(new.get(name, 0) - old.get(name, 0) for old, new in pairs) for name in names}
