"""The versions and hardware that a result came from."""

import os
import platform
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from inferlab.contracts.engines import Handle
from inferlab.measure.machine import CoreUse, usable_cores

PACKAGES = ("inferlab", "torch", "triton", "transformers", "tokenizers", "aiohttp")


def describe_environment(handle: Handle, dataset_digest: str, cores: CoreUse | None) -> dict[str, Any]:
    """`hardware` and its `load` are the client's machine; `engine` is what the engine says of itself."""
    load = {"other_cores": round(cores.others, 2), "engine_cores": round(cores.engine, 2)} if cores else {}
    return {
        "versions": installed_versions(),
        "hardware": {
            "host": platform.node(),
            "system": platform.platform(),
            "cpu": _cpu_name(),
            "cores": len(usable_cores()),
            "memory_gb": round(psutil.virtual_memory().total / 2**30, 1),
        },
        "engine": {"context_len": handle.context_len, **handle.facts},
        "load": {"average": round(os.getloadavg()[0], 2), **load},
        "dataset_digest": dataset_digest,
    }


@cache
def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


@cache
def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return named[1] if named else platform.processor() or platform.machine()
