"""Remembers the prompts that an engine has had, as its prefix cache may still hold them."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from inferlab.contracts.engines import Handle
from inferlab.measure.planning import build_workload
from inferlab.results.folder import read_point
from inferlab.results.measured import PointResults
from inferlab.results.scores import FINGERPRINT
from inferlab.sweep.assignment import TRIED, Assignment

# An empty file in the sweep's folder, there for as long as a load is unfinished.
SENDING = ".sending-"

Fingerprint = tuple[int, int]


class EarlierPrompts:
    """For one engine. A server that outlives a command has also had those of the sweep's earlier commands."""

    def __init__(self, assignment: Assignment, handle: Handle) -> None:
        self._folder = assignment.folder.parent
        self._servers = _servers(assignment.config | {"model": assignment.as_stored(handle).model})
        self._sent: set[Fingerprint] = set()
        # The markers of datasets whose prompts were not stored: by a load cut short, or before 0.3.0.
        self._unlisted: set[Path] = set()
        if assignment.attaches:
            self._read_stored()

    @contextmanager
    def sending(self, assignment: Assignment, handle: Handle) -> Iterator[set[Fingerprint]]:
        """Surrounds a load, which adds its own prompts to those that this yields."""
        if not assignment.attaches:
            yield self._sent
            return
        marker = self._marker(assignment.dataset_digest)
        if marker in self._unlisted:
            self._sent |= _first_turns(assignment, handle)
        marker.touch()
        try:
            yield self._sent
        except Exception:  # the load was refused. Ctrl-C is no Exception, and leaves the marker
            if marker not in self._unlisted:
                marker.unlink(missing_ok=True)
            raise
        marker.unlink(missing_ok=True)

    def _read_stored(self) -> None:
        self._unlisted |= set(self._folder.glob(f"{SENDING}*"))
        for point in _all_stored(self._folder):
            for repeat, result in point.results.items():
                for row in point.requests(repeat) if {*_servers(result.config)} & {*self._servers} else ():
                    if FINGERPRINT not in row:
                        self._unlisted.add(self._marker(result.environment.get("dataset_digest")))
                        break
                    self._sent.add(tuple(row[FINGERPRINT]))

    def _marker(self, dataset_digest: str | None) -> Path:
        name = hashlib.sha256(repr((*self._servers, dataset_digest)).encode()).hexdigest()[:16]
        return self._folder / f"{SENDING}{name}"


def _first_turns(assignment: Assignment, handle: Handle) -> set[Fingerprint]:
    salt = 1 + secrets.randbits(64)  # synthetic prompts are drawn anew for each load, so they never recur
    workload = build_workload(assignment.point, handle, salt=salt)
    preparer, firsts = workload.preparer, (each for each in workload.requests if each.turn == 0)
    return {preparer.expect(preparer.as_sent(request), count=False).fingerprint for request in firsts}


def _all_stored(folder: Path) -> Iterator[PointResults]:
    """Whether or not the command asks for them. A failed load reached no server that is still running."""
    for point in folder.glob("*-*"):
        yield from (read_point(each, {}) for each in (point, *point.glob(f"{TRIED}/*")))


def _servers(config: dict[str, Any]) -> list[tuple[str, str]]:
    """An address may be written with or without the base of its routes."""
    named, model = config.get("engine", {}).get("url"), str(config.get("model"))
    return [
        (urlsplit(str(url).strip()).netloc, model) for url in (named if isinstance(named, list) else [named])
    ]
