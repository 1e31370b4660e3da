"""Which GPU and how much of its memory count as the engine's. NVML is stood in for by three GPUs."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from inferlab.plugins.metrics.gpu import engine_gpus

GB = 10**9


@pytest.fixture
def processes(monkeypatch):
    """What runs on each GPU, to be filled in. GPU n holds n + 1 GB, beside the driver's half."""
    running = {0: {}, 1: {}, 2: {}}
    nvml = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda gpu: f"GPU-{'abc'[gpu] * 8}",
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [
            SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in running[gpu].items()
        ],
        "nvmlDeviceGetMemoryInfo": lambda gpu, version=None: SimpleNamespace(
            total=8 * GB, reserved=GB / 2, used=(gpu + 1.5) * GB, free=(6.5 - gpu) * GB
        ),
    }
    for name, function in nvml.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    return running


def memory_of_an_engine(visible, device=None):
    waiting = [sys.executable, "-S", "-c", "print(flush=True); input()"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": visible}
    with subprocess.Popen(waiting, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
        engine.stdout.readline()
        with engine_gpus([psutil.Process(engine.pid)], device) as gpus:
            engine.communicate(b"\n")
            return gpus.memory_bytes()


@pytest.mark.parametrize(
    ("visible", "device", "expected"),
    [
        ("2", None, 3 * GB),
        ("2,1", "cuda:1", 2 * GB),
        ("GPU-bb", "cuda", 2 * GB),
        ("", None, None),
        ("", "cuda", None),
        ("-1,1", None, None),
    ],
)
def test_the_gpu_is_the_one_that_the_engine_sees_and_not_the_run(processes, visible, device, expected):
    assert memory_of_an_engine(visible, device) == expected


def test_memory_is_the_engines_own_where_nvml_tells_processes_apart(processes):
    processes[1] |= {os.getpid(): GB // 4, 1: GB}
    processes[2] |= {os.getpid(): GB // 2}
    with engine_gpus([psutil.Process()], None) as gpus:
        assert gpus.memory_bytes() == 0.75 * GB
