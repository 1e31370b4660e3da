"""Shows progress with no thread of its own, so that drawing takes next to nothing from a measurement."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

REDRAW_S = 1.0
MANY = 100

T = TypeVar("T")


def counted(items: Sequence[T], label: str) -> Iterator[T]:
    """The items, with a word on what is being done if they are many."""
    if len(items) < MANY:
        yield from items
        return
    Console(stderr=True).print(f"{label} ({len(items):,})", highlight=False)
    with progress_bar(label) as advance:
        for done, item in enumerate(items):
            if advance:
                advance(done, len(items))
            yield item


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yields what to call with the requests done and in all, or None where nobody watches."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield None
        return
    columns = (
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task(label, total=None)
        drawn_s = 0.0

        def advance(done: int, total: int) -> None:
            nonlocal drawn_s
            if time.monotonic() - drawn_s >= REDRAW_S:
                drawn_s = time.monotonic()
                bar.update(task, completed=done, total=total, refresh=True)

        yield advance
