"""Shows progress with no thread of its own, so that drawing takes next to nothing from a measurement."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from inferlab.load.plan import STARTING, Tally
from inferlab.results.terminal import say
from inferlab.results.wording import figure

REDRAW_S = 1.0
LINE_EVERY_S = 15.0  # where the output is piped
MANY = 100

T = TypeVar("T")


def counted(items: Sequence[T], label: str) -> Iterator[T]:
    """The items, with a word on what is being done if they are many."""
    if len(items) < MANY:
        yield from items
        return
    say(f"{label} ({len(items):,})", stderr=True)
    with display(label) as show:
        for done, item in enumerate(items):
            show(done / len(items), f"{done:,}/{len(items):,}")
            yield item


@contextmanager
def load_progress(label: str, duration_s: float | None) -> Iterator[Callable[[Tally, int], None]]:
    """Yields what to call with a load's tally and the number of all its requests."""
    calls, began_s = 0, 0.0

    def advance(tally: Tally, total: int) -> None:
        nonlocal calls, began_s
        calls = 0 if tally is STARTING else calls  # a load that was too short is sent again
        if (calls := calls + 1) <= 2:  # the first call comes before the warm-ups
            began_s = time.monotonic()
        show(*_describe(tally, total, time.monotonic() - began_s, duration_s))

    with display(label) as show:
        yield advance


def _describe(tally: Tally, total: int, elapsed_s: float, duration_s: float | None) -> tuple[float, str]:
    """The share that is done, and the words for it."""
    share = min(1, max(tally.answered / total, elapsed_s / (duration_s or math.inf)))
    parts = [f"{tally.answered:,}/{total:,}", f"{tally.failed:,} failed"]
    if tally.completed:
        parts.append(f"mean {figure(1000 * tally.latency_s / tally.completed)} ms")
    if share and elapsed_s >= REDRAW_S:
        parts.append(f"{timedelta(seconds=round(elapsed_s / share - elapsed_s))} left")
    return share, ", ".join(parts)


@contextmanager
def display(label: str) -> Iterator[Callable[[float, str], None]]:
    """A bar on a terminal, and elsewhere a line now and then."""
    console = Console(stderr=True)
    is_bar = console.is_interactive
    columns = BarColumn(12), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    task, shown_s = bar.add_task(label, total=1), -math.inf if is_bar else time.monotonic()

    def show(share: float, words: str) -> None:
        nonlocal shown_s
        if time.monotonic() - shown_s < (REDRAW_S if is_bar else LINE_EVERY_S):
            return
        shown_s = time.monotonic()
        if is_bar:
            bar.update(task, completed=share, description=f"{words}  {label}", refresh=True)
        else:
            say(f"  {label}: {words}" if label else f"  {words}", stderr=True)

    with bar if is_bar else nullcontext():
        yield show
