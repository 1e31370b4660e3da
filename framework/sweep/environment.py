"""The versions and hardware that a result came from."""

import os
import platform
import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from inferlab.contracts.engines import Handle
from inferlab.measure.machine import CoreUse, usable_cores
from inferlab.sweep.stored_results import STORED


def describe_environment(
    handle: Handle, dataset_digest: str, cores: CoreUse | None, engine_packages: Sequence[str]
) -> dict[str, Any]:
    """`hardware` and its `load` are the client's machine; `engine` is what the engine says of itself."""
    load = {"other_cores": round(cores.others, 2), "engine_cores": round(cores.engine, 2)} if cores else {}
    speculation = {"speculation": handle.identity.speculation} if handle.speculates else {}
    model = {"encoder_decoder": True, "beam_width": handle.beam_width} if handle.encoder_decoder else {}
    return {
        "versions": installed_versions(engine_packages),
        "hardware": {
            "host": platform.node(),
            "system": platform.platform(),
            "cpu": _cpu_name(),
            "cores": len(usable_cores()),
            "memory_gb": round(psutil.virtual_memory().total / 2**30, 1),
        },
        "engine": {"context_len": handle.context_len, **speculation, **model, **handle.facts},
        "load": {"average": round(os.getloadavg()[0], 2), **load},
        "dataset_digest": dataset_digest,
    }


def installed_versions(engine_packages: Sequence[str] = ()) -> dict[str, str]:
    versions = {name: installed_version(name) for name in (*STORED.packages, *engine_packages)}
    return {"python": platform.python_version()} | {name: each for name, each in versions.items() if each}


@cache
def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


@cache
def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return named[1] if named else platform.processor() or platform.machine()
