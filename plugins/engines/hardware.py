"""Shares this machine's GPUs, or else its cores, out among replicas."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from inferlab.engine import within_cpu_quota

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# OpenMP's and llama.cpp's. The latter counts all of the machine's cores, even those that it may not use.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "LLAMA_ARG_THREADS")
TOPOLOGY = Path("/sys/devices/system/cpu")

T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    """What one replica may use. By default, all that the run may."""

    cpus: Sequence[int] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    crowded: str = ""  # "GPU" or "core", if another replica has the same


def shares(replicas: int, gpus: Sequence[str]) -> list[Share]:
    """Equal ones, so a remainder stays unused. Replicas on GPUs mostly wait, and are tied to no core."""
    cores = _cores()
    usable = within_cpu_quota(len(cores))
    threads = max(1, usable // replicas)
    env = {name: str(threads) for name in THREAD_VARIABLES if not _is_set_below(name, threads)}
    if gpus:
        crowded = "GPU" if len(gpus) < replicas else ""
        return [Share((), env | {VISIBLE_GPUS: ",".join(own)}, crowded) for own in _parts(gpus, replicas)]
    crowded = "core" if usable < replicas else ""
    return [Share([cpu for core in own for cpu in core], env, crowded) for own in _parts(cores, replicas)]


def visible_gpus(named: object = None) -> list[str]:
    """Those that are `named` in CUDA's own form, or else all that the run may use."""
    if (named := os.environ.get(VISIBLE_GPUS) if named is None else named) is not None:
        return [name for name in str(named).replace(" ", "").split(",") if name not in ("", "-1")]
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return list(map(str, range(pynvml.nvmlDeviceGetCount())))
        finally:
            pynvml.nvmlShutdown()
    return []


def _parts(items: Sequence[T], count: int) -> list[Sequence[T]]:
    """Neighbours stay together, as they share caches and links. If there are too few, they are reused."""
    size = max(1, len(items) // count)
    return [items[part * size % len(items) :][:size] for part in range(count)]


def _cores() -> list[list[int]]:
    """The CPUs of each physical core that the run may use."""
    cores = defaultdict(list)
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    for cpu in sorted(cpus):
        siblings = TOPOLOGY / f"cpu{cpu}" / "topology" / "thread_siblings_list"
        cores[siblings.read_text() if siblings.exists() else cpu].append(cpu)
    return list(cores.values())


def _is_set_below(variable: str, threads: int) -> bool:
    value = os.environ.get(variable, "")
    return value.isdecimal() and 0 < int(value) < threads
