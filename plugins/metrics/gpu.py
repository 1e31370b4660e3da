"""Reads NVIDIA GPUs through NVML."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpus:
    """The GPUs of one engine. A reading is None where a GPU does not offer it."""

    devices: list[Any]

    def sm_share(self) -> float | None:
        """The mean share of time in which a kernel ran, over the driver's last sample period."""
        return self._total(
            lambda device: pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100 / len(self.devices)
        )

    def memory_bytes(self) -> float | None:
        return self._total(lambda device: pynvml.nvmlDeviceGetMemoryInfo(device).used)

    def power_w(self) -> float | None:
        return self._total(lambda device: pynvml.nvmlDeviceGetPowerUsage(device) / 1000)

    def energy_j(self) -> float | None:
        """Since the driver was loaded."""
        return self._total(lambda device: pynvml.nvmlDeviceGetTotalEnergyConsumption(device) / 1000)

    def _total(self, read: Callable[[Any], float]) -> float | None:
        try:
            return sum(map(read, self.devices)) if self.devices else None
        except pynvml.NVMLError:
            return None


@contextmanager
def engine_gpus(pids: set[int], device: str | None) -> Iterator[Gpus]:
    """The GPUs that the processes use; none if there is no driver. `device` is as torch names it."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield Gpus([])
        return
    try:
        yield Gpus(_find(pids, device))
    finally:
        pynvml.nvmlShutdown()


def _find(pids: set[int], device: str | None) -> list[Any]:
    try:
        devices = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []
    if used := [candidate for candidate in devices if pids & _pids_on(candidate)]:
        return used
    # In a container NVML gives the host's pids, so go by the device that the engine names or may see.
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        names = [name.strip() for name in visible.split(",")]
        devices = [
            candidate
            for name in names
            for index, candidate in enumerate(devices)
            if name == str(index) or pynvml.nvmlDeviceGetUUID(candidate).startswith(name)
        ]
    if device is None:
        return devices if len(devices) == 1 else []
    index = int(device.partition(":")[2] or 0)
    return devices[index : index + 1]


def _pids_on(device: Any) -> set[int]:
    try:
        return {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(device)}
    except pynvml.NVMLError:
        return set()
