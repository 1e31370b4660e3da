"""Reads NVIDIA GPUs through NVML."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import psutil
import pynvml

from inferlab.plugins.engines.hardware import VISIBLE_GPUS


@dataclass(frozen=True)
class Gpus:
    """The GPUs of one engine. A reading is None where a GPU does not offer it."""

    devices: list[Any]
    pids: frozenset[int] = frozenset()

    @classmethod
    def of_all(cls, replicas: Sequence["Gpus"]) -> "Gpus":
        """A GPU that several replicas share counts once."""
        devices = {pynvml.nvmlDeviceGetUUID(device): device for each in replicas for device in each.devices}
        return cls(list(devices.values()), frozenset(pid for each in replicas for pid in each.pids))

    def sm_share(self) -> float | None:
        """The mean share of time in which a kernel ran, over the driver's last sample period."""
        return self._total(
            lambda device: pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100 / len(self.devices)
        )

    def memory_bytes(self) -> float | None:
        return self._total(self._memory_bytes_on)

    def power_w(self) -> float | None:
        return self._total(lambda device: pynvml.nvmlDeviceGetPowerUsage(device) / 1000)

    def energy_j(self) -> float | None:
        """Since the driver was loaded."""
        return self._total(lambda device: pynvml.nvmlDeviceGetTotalEnergyConsumption(device) / 1000)

    def _memory_bytes_on(self, device: Any) -> float:
        """The engine's own where NVML tells processes apart, and else all but the driver's reserve."""
        if own := sum(used or 0 for pid, used in _bytes_by_pid(device).items() if pid in self.pids):
            return own
        memory = pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2)
        return float(memory.total - memory.free - memory.reserved)

    def _total(self, read: Callable[[Any], float]) -> float | None:
        try:
            return sum(map(read, self.devices)) if self.devices else None
        except pynvml.NVMLError:
            return None


@contextmanager
def engine_gpus(processes: Sequence[psutil.Process], device: str | None) -> Iterator[Gpus]:
    """The GPUs of an engine and its children; none if there is no driver. `device` is as torch names it."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield Gpus([])
        return
    try:
        pids = frozenset(process.pid for process in processes)
        yield Gpus(_find(pids, _visible_to(processes[0]), device), pids)
    finally:
        pynvml.nvmlShutdown()


def _find(pids: frozenset[int], visible: str | None, device: str | None) -> list[Any]:
    try:
        devices = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        if used := [candidate for candidate in devices if pids & _bytes_by_pid(candidate).keys()]:
            return used
        # In a container NVML gives the host's pids, so go by the device that the engine names or may see.
        if visible is not None:
            named = [_named(name.strip(), devices) for name in visible.split(",")]
            devices = list(takewhile(lambda found: found is not None, named))  # as CUDA reads the list
    except pynvml.NVMLError:
        return []
    if device is None:
        return devices if len(devices) == 1 else []
    index = int(device.partition(":")[2] or 0)
    return devices[index : index + 1]


def _visible_to(engine: psutil.Process) -> str | None:
    """The engine's command or `engine.env` may have given it other GPUs than the run has."""
    with suppress(psutil.Error, KeyError):
        if engine.pid != os.getpid():
            return engine.environ()[VISIBLE_GPUS]
    return os.environ.get(VISIBLE_GPUS)


def _named(name: str, devices: list[Any]) -> Any:
    """By its index, or by the start of its UUID."""
    for index, device in enumerate(devices):
        if name == str(index) or (name and pynvml.nvmlDeviceGetUUID(device).startswith(name)):
            return device
    return None


def _bytes_by_pid(device: Any) -> dict[int, int | None]:
    try:
        return {each.pid: each.usedGpuMemory for each in pynvml.nvmlDeviceGetComputeRunningProcesses(device)}
    except pynvml.NVMLError:
        return {}
