"""Keeps torch's threads to the cores that are free.

They meet at a barrier after each operator, and spin there. With one thread too many for the free cores, each
barrier costs a slice of the scheduler's time, and a step takes 30 times as long.
"""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

from inferlab.engine.host.machine import within_cpu_quota

LOOK_EVERY_S = 0.1
# Torch's own OpenMP runtime. Its settings are per thread, where torch.set_num_threads reaches all threads.
OPENMP = ctypes.CDLL(torch._C.__file__)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Run this thread's operators on so many threads."""
    before = torch.get_num_threads()
    set_torch_threads(count)
    try:
        yield
    finally:
        set_torch_threads(before)


def set_torch_threads(count: int) -> None:
    if torch.backends.openmp.is_available():
        OPENMP.omp_set_num_threads(count)


class Cores:
    """How many cores the engine may use, and how many of them other processes leave free."""

    def __init__(self) -> None:
        # torch counts the physical cores, and obeys OMP_NUM_THREADS.
        self.most = within_cpu_quota(torch.get_num_threads())
        self._cores = sorted(
            os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        )
        self._free = self.most
        self._looked_s, self._others_s = time.monotonic(), self._others_cpu_s()
        self._worked_s = self._looked_s

    @contextmanager
    def working(self) -> Iterator[None]:
        """What others did while the engine was idle, such as a client preparing its load, does not count."""
        if time.monotonic() - self._worked_s > LOOK_EVERY_S:
            self._look()
        try:
            yield
        finally:
            self.free()
            self._worked_s = time.monotonic()

    def free(self) -> int:
        if time.monotonic() - self._looked_s > LOOK_EVERY_S:
            # A busy process that shares its core with us gets only a part of it.
            taken = int(self._look() + 0.7)
            self._free = max(1, min(self.most, len(self._cores) - taken))
        return self._free

    def _look(self) -> float:
        """How many cores other processes have kept busy since the last look."""
        looked_s, others_s = self._looked_s, self._others_s
        with suppress(OSError):  # connections may have taken every file descriptor
            self._others_s = self._others_cpu_s()
        self._looked_s = time.monotonic()
        return (self._others_s - others_s) / (self._looked_s - looked_s)

    def _others_cpu_s(self) -> float:
        """The time that other processes have had on our cores."""
        times = psutil.cpu_times(percpu=True)
        ours = [times[core] for core in self._cores if core < len(times)]
        return float(sum(core.user + core.nice + core.system for core in ours)) - time.process_time()
