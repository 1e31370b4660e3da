"""Finds out, after a load, whether the engine or one of its replicas has died."""

import http.client
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from urllib.parse import urlsplit

from inferlab.contracts.engines import Handle
from inferlab.contracts.findings import REPLICA_LOST, Finding
from inferlab.contracts.records import Record
from inferlab.load.plan import Outcome

CONNECT_TIMEOUT_S = 2
LISTING_TIMEOUT_S = 10
NOTHING_BEHIND = (502, 503, 504)  # what a proxy answers for a server that is gone


def is_engine_lost(
    handle: Handle, outcome: Outcome, records: Sequence[Record], found: Callable[[Finding], None]
) -> bool:
    """A fleet that has lost only some of its replicas is not lost. Its load is invalid, by their names."""
    if handle.simulation:  # it cannot die, so one that fell silent has too long a queue
        return outcome.engine_lost
    failed = Counter(record.replica for record in records if record.error)
    # A router may hide a death by sending elsewhere, so each replica is looked at, with errors or without.
    lost = [number for number, replica in enumerate(handle.replicas) if _has_stopped(replica)]
    if outcome.engine_lost and not lost:  # it hangs, or has been started again
        lost = [number for number, _ in failed.most_common(1) if number is not None]
    for number in lost:
        message = f"{_name(handle, number)} stopped answering, so the load was not that of the whole fleet"
        found(Finding(REPLICA_LOST, message))
    if lost:
        return len(lost) == len(handle.replicas)

    for number in range(len(handle.replicas)):
        if failed[number]:
            found(Finding("engine", f"{failed[number]} requests failed on {_name(handle, number)}"))
    # A server that dies with every request in flight refuses no later one, so the load cannot tell.
    is_gone = bool(failed) and isinstance(_connection_error(handle), ConnectionRefusedError)
    return outcome.engine_lost or is_gone


def _name(fleet: Handle, number: int) -> str:
    return f"replica {number} ({fleet.replicas[number].url})"


def _has_stopped(replica: Handle) -> bool:
    """It is asked for its models, as a tunnel or a proxy before it still takes connections."""
    address = urlsplit(replica.address("/models"))
    kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}.get(address.scheme)
    if kind is None:
        return _connection_error(replica) is not None
    route = address._replace(scheme="", netloc="").geturl()
    try:
        with closing(kind(address.netloc, timeout=LISTING_TIMEOUT_S)) as connection:
            connection.request("GET", route, headers=replica.headers)
            return connection.getresponse().status in NOTHING_BEHIND
    except (OSError, http.client.HTTPException):
        return True


def _connection_error(server: Handle) -> OSError | None:
    if server.url is None:
        return None
    address = urlsplit(server.url)
    port = address.port or (443 if address.scheme == "https" else 80)
    try:
        socket.create_connection((address.hostname, port), timeout=CONNECT_TIMEOUT_S).close()
    except OSError as error:
        return error
    return None
