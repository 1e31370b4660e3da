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

from inferlab.records import Handle

PACKAGES = ("inferlab", "torch", "triton", "transformers", "tokenizers", "aiohttp")


def describe_environment(handle: Handle, dataset_digest: str) -> dict[str, Any]:
    """`hardware` is the client's machine; `engine` is what the engine says of itself."""
    return {
        "versions": _versions(),
        "hardware": {
            "host": platform.node(),
            "system": platform.platform(),
            "cpu": _cpu_name(),
            "cores": len(usable_cores()),
            "memory_gb": round(psutil.virtual_memory().total / 2**30, 1),
        },
        "engine": {"context_len": handle.context_len, **handle.facts},
        "dataset_digest": dataset_digest,
    }


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


@cache
def _versions() -> dict[str, str]:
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
