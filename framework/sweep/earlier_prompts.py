"""The prompts that earlier commands of a sweep sent to a server that outlives them."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from inferlab.contracts.engines import Handle
from inferlab.measure.planning import build_workload
from inferlab.results.folder import PointResults, read_point
from inferlab.results.scores import FINGERPRINT
from inferlab.sweep.assignment import TRIED, Assignment

# An empty file in the sweep's folder, there for as long as a load is unfinished.
SENDING = ".sending-"

Fingerprint = tuple[int, int]


class EarlierPrompts:
    """For one server. Where its cache cannot be emptied, it may still hold them."""

    def __init__(self, assignment: Assignment, handle: Handle) -> None:
        self._folder = assignment.folder.parent
        self._server = _server(assignment.config | {"model": assignment.as_stored(handle).model})
        self._listed: set[Fingerprint] = set()
        # Datasets that were sent with no record of their prompts: by a load cut short, or before 0.3.0.
        self._unlisted = set(self._folder.glob(f"{SENDING}*"))
        for point in _all_stored(self._folder):
            for repeat, result in point.results.items():
                if _server(result.config) != self._server:
                    continue
                for row in point.requests(repeat):
                    if FINGERPRINT not in row:
                        self._unlisted.add(self._marker(result.environment.get("dataset_digest")))
                        break
                    self._listed.add(tuple(row[FINGERPRINT]))

    @contextmanager
    def sending(self, assignment: Assignment, handle: Handle) -> Iterator[set[Fingerprint]]:
        """Surrounds a load, and yields the prompts that were sent before this command."""
        marker = self._marker(assignment.dataset_digest)
        is_unlisted = marker in self._unlisted
        fingerprints = self._listed | _first_turns(assignment, handle) if is_unlisted else self._listed
        marker.touch()
        try:
            yield fingerprints
        except Exception:  # the load was refused. Ctrl-C is no Exception
            if not is_unlisted:
                marker.unlink(missing_ok=True)
            raise
        marker.unlink(missing_ok=True)

    def _marker(self, dataset_digest: str | None) -> Path:
        name = hashlib.sha256(repr((self._server, dataset_digest)).encode()).hexdigest()[:16]
        return self._folder / f"{SENDING}{name}"


def _first_turns(assignment: Assignment, handle: Handle) -> set[Fingerprint]:
    workload = build_workload(
        assignment.point, handle, salt=1 + secrets.randbits(64)
    )  # made-up ones never recur
    preparer, firsts = workload.preparer, (each for each in workload.requests if each.turn == 0)
    return {preparer.expect(preparer.as_sent(request), count=False).fingerprint for request in firsts}


def _all_stored(folder: Path) -> Iterator[PointResults]:
    """Whether or not the command asks for them. A failed load reached no server that is still running."""
    for point in folder.glob("*-*"):
        yield from (read_point(each, {}) for each in (point, *point.glob(f"{TRIED}/*")))


def _server(config: dict[str, Any]) -> tuple[str, str]:
    """Its address may be written with or without the base of its routes."""
    return urlsplit(str(config.get("engine", {}).get("url")).strip()).netloc, str(config.get("model"))
