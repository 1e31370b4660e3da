"""Who used this machine's cores during a load."""

import multiprocessing
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from inferlab.contracts.engines import Handle

SHORTEST_S = 0.3  # the system counts in hundredths of a second
ENOUGH = 0.75  # of the cores that an engine would use
MOSTLY_ASLEEP = 0.5  # an engine that would use less of a core gets one when it wakes


@dataclass(frozen=True)
class CoreUse:
    """Mean numbers of cores."""

    usable: int
    engine: float
    others: float  # neither the engine nor the client; a virtual machine's neighbours count too
    asked: float  # what the engine would use

    @property
    def is_starved(self) -> bool:
        return self.asked >= MOSTLY_ASLEEP and self.usable - self.others < ENOUGH * self.asked


class CoreWatch:
    """Counts from when it is made. For an engine on this machine."""

    def __init__(self, handle: Handle) -> None:
        self._threads = sum(float(server.facts.get("threads", 0)) for server in handle.servers)
        self._cores = usable_cores()
        self._engine: set[psutil.Process] = set()
        with suppress(psutil.Error, OSError):
            for root in map(psutil.Process, handle.pids):
                self._engine |= {root, *root.children(recursive=True)}
            if self._threads:
                self._cores = {core for pid in handle.pids for core in usable_cores(pid)}
        pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        self._client = set(map(psutil.Process, pids)) - self._engine
        self._before = self._read()

    def use(self) -> CoreUse | None:
        after = self._read()
        wall_s, busy_s, engine_s, client_s, queued_s = (
            now - then for now, then in zip(after, self._before, strict=True)
        )
        if wall_s < SHORTEST_S or min(engine_s, client_s) < 0:  # a process has ended, with its count
            return None
        others, engine = max(0.0, busy_s - engine_s - client_s) / wall_s, engine_s / wall_s
        # An engine that does not say would use what it had, and what it waited for.
        asked = min(self._threads or engine + max(0.0, queued_s) / wall_s, len(self._cores))
        return CoreUse(len(self._cores), engine, others, asked)

    def _read(self) -> tuple[float, ...]:
        times = [each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        busy_s = sum(each.user + each.nice + each.system + getattr(each, "steal", 0) for each in times)
        return (
            time.perf_counter(),
            busy_s,
            _cpu_s(self._engine),
            _cpu_s(self._client),
            _queued_s(self._engine),
        )


def usable_cores(pid: int = 0) -> set[int]:
    return os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _cpu_s(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def _queued_s(processes: Iterable[psutil.Process]) -> float:
    """How long their threads have been ready to run, and had no core. Only Linux tells."""
    total_ns = 0
    for process in processes:
        with suppress(OSError):
            for counts in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
                total_ns += int(counts.read_text().split()[1])
    return total_ns / 1e9
