"""What the engine and the client took of the machine."""

import multiprocessing
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

import psutil

from inferlab import Handle, MetricSpec, Run
from inferlab.plugins.metrics.counters import growth
from inferlab.plugins.metrics.gpu import Gpus, engine_gpus

SAMPLE_EVERY_S = 0.1
MB = 1e6
NVML_WINDOW_S = 1.0  # the longest that the driver averages its utilization over


@dataclass(frozen=True)
class Resources:
    """CPU and memory of the engine and the client, and the engine's GPU use, memory and energy."""

    headline: ClassVar[tuple[str, ...]] = ("engine_cpu_cores", "engine_memory_mb", "gpu_busy_share")
    samples: ClassVar[bool] = True
    metric_specs: ClassVar[tuple[MetricSpec, ...]] = (
        *map(MetricSpec, ("engine_cpu_cores", "engine_memory_mb", "client_cpu_cores", "client_memory_mb")),
        *map(MetricSpec, ("gpu_busy_share", "gpu_sm_share", "gpu_memory_mb")),
        *map(MetricSpec, ("gpu_energy_j", "gpu_power_w", "gpu_joules_per_token")),
    )

    @contextmanager
    def watch(self, handle: Handle) -> Iterator[tuple["_Sampler", dict[str, float]]]:
        # The run's own process is the client's, unless the engine is in it too.
        client = [
            psutil.Process(),
            *(psutil.Process(child.pid) for child in multiprocessing.active_children()),
        ]
        engine = _process_trees(handle.pids) if handle.pid else []
        device = handle.facts.get("device")
        on_gpu = device is not None and device.startswith("cuda")
        with ExitStack() as stack:
            gpus = Gpus([])
            if engine and (on_gpu or device is None):
                trees = (_process_trees(server.pids) for server in handle.servers)
                gpus = Gpus.of_all([stack.enter_context(engine_gpus(tree, device)) for tree in trees if tree])
            counters = stack.enter_context(growth(handle)) if on_gpu else {}
            sampler = _Sampler({"engine": engine, "client": client if handle.url else []}, gpus)
            with sampler.running():
                yield sampler, counters

    def measure(self, run: Run) -> dict[str, float]:
        if run.handle.simulation:
            run.note("a simulation runs on no hardware, so it has no figures of CPU, memory or GPU")
            return {}
        sampler, counters = run.watched
        numbers: dict[str, float] = sampler.metrics()
        if run.handle.pid is None:
            run.note("the run did not start the engine, so its CPU, memory and GPU were not measured")
        elif run.handle.url is None:
            run.note("the engine's CPU and memory include the client's, as they share a process")
        if "model_seconds" in counters:
            numbers["gpu_busy_share"] = counters["model_seconds"] / run.duration_s / len(run.handle.servers)
            if run.handle.pid and "gpu_memory_mb" not in numbers:
                run.note("NVML did not show the engine's GPU, so its memory and power were not measured")
        if "gpu_memory_mb" in numbers and "gpu_sm_share" not in numbers:
            run.note(
                f"gpu_sm_share was left out: NVML needs a load of over {2 * NVML_WINDOW_S:g} s for it, and a "
                "GPU that offers it. Raise dataset.num_prompts, or read gpu_busy_share"
            )
        output_tokens = sum(record.output_tokens or 0 for record in run.completed)
        if "gpu_energy_j" in numbers and output_tokens:
            numbers["gpu_joules_per_token"] = numbers["gpu_energy_j"] / output_tokens
        return numbers


class _Sampler:
    """Reads processes and GPUs at the load's start and end, and in between from a thread."""

    def __init__(self, groups: dict[str, list[psutil.Process]], gpus: Gpus) -> None:
        self._groups = {name: processes for name, processes in groups.items() if processes}
        self._gpus = gpus
        self._readings: dict[object, list[float]] = defaultdict(list)

    @contextmanager
    def running(self) -> Iterator[None]:
        stop = threading.Event()

        def keep_sampling() -> None:
            # A reading covers the last whole window, so the early ones include time before the load.
            covers_load_s = time.perf_counter() + 2 * NVML_WINDOW_S
            while not stop.wait(SAMPLE_EVERY_S):
                sm_share = self._gpus.sm_share() if time.perf_counter() > covers_load_s else None
                self._sample(sm_share=sm_share, power_w=self._gpus.power_w())

        self._sample(energy_j=self._gpus.energy_j(), time_s=time.perf_counter())
        thread = threading.Thread(target=keep_sampling, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            self._sample(energy_j=self._gpus.energy_j(), time_s=time.perf_counter())

    def metrics(self) -> dict[str, float]:
        readings = self._readings
        wall_s = self._growth("time_s")
        numbers = {}
        for name, processes in self._groups.items():
            numbers[f"{name}_cpu_cores"] = sum(map(self._growth, processes)) / wall_s
            numbers[f"{name}_memory_mb"] = max(readings[name]) / MB
        if readings["sm_share"]:
            numbers["gpu_sm_share"] = fmean(readings["sm_share"])
        if readings["gpu_memory"]:
            numbers["gpu_memory_mb"] = max(readings["gpu_memory"]) / MB
        # The energy counter is exact; power readings are averaged by the driver, and trail a short load.
        if energy_j := self._growth("energy_j") or fmean(readings["power_w"] or [0]) * wall_s:
            numbers |= {"gpu_energy_j": energy_j, "gpu_power_w": energy_j / wall_s}
        return numbers

    def _sample(self, **given: float | None) -> None:
        for name, value in {**given, "gpu_memory": self._gpus.memory_bytes()}.items():
            if value is not None:
                self._readings[name].append(value)
        for name, processes in self._groups.items():
            resident = 0
            for process in processes:
                with suppress(psutil.Error):
                    self._readings[process].append(sum(process.cpu_times()[:2]))
                    resident += process.memory_info().rss
            self._readings[name].append(resident)

    def _growth(self, key: object) -> float:
        values = self._readings[key]
        return values[-1] - values[0] if values else 0.0


def _process_trees(pids: list[int]) -> list[psutil.Process]:
    try:
        return [each for root in map(psutil.Process, pids) for each in (root, *root.children(recursive=True))]
    except psutil.Error:
        return []
