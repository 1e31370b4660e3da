"""Threads and memory go by what this process may use, and by what others leave."""

import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest
import torch

from inferlab.engine import SetupError
from inferlab.engine.backends import threads
from inferlab.engine.backends.threads import Cores, torch_threads
from inferlab.engine.host import machine
from inferlab.engine.jobs import Job
from inferlab.engine.models.model import Model
from support.core import answer, small_engine
from support.serving import until

MIB = 2**20
# Each allows 2.5 cores and 100 MiB, of which 70 are used: 10 of those for files, which can be reclaimed.
V2 = {
    "cpu.max": "250000 100000",
    "memory.max": 100 * MIB,
    "memory.current": 70 * MIB,
    "memory.stat": f"anon 1\nactive_file {4 * MIB}\ninactive_file {6 * MIB}",
}
V1 = {
    "cpu/cpu.cfs_quota_us": 250_000,
    "cpu/cpu.cfs_period_us": 100_000,
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 70 * MIB,
    "memory/memory.stat": f"total_active_file {4 * MIB}\ntotal_inactive_file {6 * MIB}",
}
UNLIMITED = {"cpu.max": "max 100000", "memory.max": "max", "memory.current": 5, "memory.stat": "anon 5"}
LAYOUTS = {
    "a container": ("0::/", V2),
    "a container that sees the host's path": ("5:memory:/docker/1f\n4:cpu,cpuacct:/docker/1f\n0::/", V1),
    "a job whose limit is above its step": (
        "0::/job/step",
        {f"job/{name}": text for name, text in V2.items()}
        | {f"job/step/{name}": text for name, text in UNLIMITED.items()},
    ),
}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    return write


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_quota_counts_in_both_versions_of_cgroups(cgroups, layout):
    cgroups(*LAYOUTS[layout])
    assert (machine.within_cpu_quota(64), machine.within_cpu_quota(2)) == (3, 2)
    assert machine.free_memory_bytes() == 40 * MIB


def test_with_no_quota_or_no_cgroups_the_host_counts(cgroups):
    assert machine.within_cpu_quota(64) == 64
    cgroups("4:cpu:/\n0::/", UNLIMITED | {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000})
    assert machine.within_cpu_quota(64) == 64
    assert machine.free_memory_bytes() == pytest.approx(psutil.virtual_memory().available, rel=0.5)


def test_the_engines_threads_and_cache_are_sized_by_the_quota(cgroups, model):
    cgroups("0::/", V2)
    with torch_threads(64):
        engine = small_engine(model, cache_gb=None)
    assert engine._runner.backend.cores.most == 3
    assert engine.stats().total_pages * 16 * 1024 == 20 * MIB  # half of what is free, at 1 KiB a token
    with pytest.raises(SetupError, match="Lower cache_gb"):
        small_engine(model, cache_gb=0.05)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 1), ({"dtype": "bfloat16"}, 3), ({"kernels": "plain"}, 3)], ids=str
)
def test_torch_gets_the_free_cores_only_if_it_does_the_products_and_only_in_a_step(
    model, monkeypatch, options, expected
):
    seen, forward = [], Model.forward
    monkeypatch.setattr(Cores, "free", lambda self: 3)
    monkeypatch.setattr(
        Model, "forward", lambda *given: seen.append(torch.get_num_threads()) or forward(*given)
    )
    with torch_threads(5):
        answer(small_engine(model, **options), Job(0, [5], 2))
        assert (seen, torch.get_num_threads()) == ([expected] * 2, 5)


def test_cores_that_others_keep_busy_are_not_free():
    with torch_threads(1000):
        cores = Cores()
    with ExitStack() as stack:
        for _ in range(psutil.cpu_count()):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        until(lambda: cores.free() == 1)


def test_only_what_others_do_while_the_engine_works_takes_cores_from_it(monkeypatch):
    """Four cores, with clocks that the test moves."""
    clock = SimpleNamespace(wall_s=0.0, own_s=0.0, others_s=0.0)

    def cpu_times(percpu):
        return [SimpleNamespace(user=(clock.own_s + clock.others_s) / 4, nice=0, system=0)] * 4

    def a_second_passes(own, others):
        clock.wall_s, clock.own_s, clock.others_s = (
            clock.wall_s + 1,
            clock.own_s + own,
            clock.others_s + others,
        )

    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(threads, "psutil", SimpleNamespace(cpu_times=cpu_times))
    monkeypatch.setattr(
        threads, "time", SimpleNamespace(monotonic=lambda: clock.wall_s, process_time=lambda: clock.own_s)
    )
    monkeypatch.setattr(threads, "within_cpu_quota", lambda cores: 4)
    cores = Cores()
    a_second_passes(own=0, others=4)
    with cores.working():
        seen = [cores.free()]
        for own, others in [(3.9, 0.1), (3.5, 0.5), (2, 2), (0.2, 3.8), (1, 0)]:
            a_second_passes(own, others)
            seen.append(cores.free())
    assert seen == [4, 4, 3, 2, 1, 4]
