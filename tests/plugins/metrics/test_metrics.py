import os
import time
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from inferlab import Choice, ConfigError, Handle, Record, RequestOptions, Run
from inferlab.plugins import Goodput, Latency, Resources, Server, Sessions, Throughput
from support.measuring import Ids, notes, run
from support.scripted_server import ScriptedServer

FAST = Record(1.0, 1.5, [Choice(chunk_times_s=[1.1, 1.2, 1.4])], 10, 0, 4, scheduled_s=1.0)
SLOW = Record(2.0, 3.0, [Choice(chunk_times_s=[2.3])], 20, 0, 1, scheduled_s=1.5)
FAILED = Record(0.5, 4.5, error="refused")
RUN = Run([FAST, SLOW, FAILED], RequestOptions(), Handle("m"), print)


def test_latency_follows_its_definitions():
    numbers = Latency([50, 99.9]).measure(RUN)
    expected = {
        "mean_ttft_ms": 200,
        "std_ttft_ms": 100,
        "p99.9_ttft_ms": 299.8,
        "median_e2el_ms": 350,
        "mean_tpot_ms": 100,  # of the first alone: one token has none
        "p50_itl_ms": 150,
        "mean_wait_ms": 250,
    }
    assert {name: numbers[name] for name in expected} == pytest.approx(expected)


def test_gaps_and_time_per_token_are_per_choice():
    choices = [Choice("", [1, 2, 3], [1.0, 1.4]), Choice("", [1, 2], [1.1, 1.2])]
    numbers = Latency().measure(replace(RUN, records=[Record(0.9, 1.5, choices, 10, 0, 5)]))
    assert [numbers[f"mean_{name}_ms"] for name in ("ttft", "itl", "tpot")] == pytest.approx([100, 250, 150])


def test_an_answer_that_is_not_streamed_has_only_e2el():
    with ScriptedServer() as server:
        metrics = run(server, request={"beam_width": 4}).metrics
    assert {name for name in metrics if name.startswith("mean")} == {"mean_e2el_ms", "mean_wait_ms"}
    assert metrics["total_output_tokens"] == 4 * 3


def test_throughput_is_per_second_from_the_first_send_to_the_last_answer():
    assert Throughput().measure(RUN) == {
        "completed": 2,
        "failed": 1,
        "error_share": pytest.approx(1 / 3),
        "retries": 0,
        "duration": 4,
        "window_requests": 3,
        "total_input_tokens": 30,
        "total_output_tokens": 5,
        "request_throughput": 0.5,
        "output_throughput": 1.25,
        "total_token_throughput": 8.75,
    }


@pytest.mark.parametrize(
    ("limits", "good"),
    [
        ({"ttft_ms": 801}, 2),
        ({"ttft_ms": 799}, 1),
        ({"tpot_ms": 99}, 1),
        ({"e2el_ms": 500}, 1),
        ({"tpot_ms": 99, "e2el_ms": 500}, 0),
    ],
)
def test_goodput_counts_requests_that_met_every_limit(limits, good):
    assert Goodput(**limits).measure(RUN) == {"request_goodput": good / 4, "goodput_share": good / 3}


@pytest.mark.parametrize(("cached", "share"), [([None, 6, 9], 0.5), ([0, None, 8], 0.4)])
def test_a_missing_count_of_cached_tokens_is_a_miss_only_where_no_miss_is_stated(cached, share):
    records = [replace(FAST, cached_tokens=tokens) for tokens in cached]
    assert Sessions().measure(replace(RUN, records=records))["cache_hit_share"] == share


def test_goodput_needs_a_limit():
    with pytest.raises(ConfigError, match="needs a limit"):
        Goodput()


@pytest.mark.parametrize("prefix", ["vllm", "inferlab"])
def test_server_figures_are_the_growth_of_counters_without_the_warm_ups(prefix):
    def page(server):
        count = len(server.bodies)
        return (
            f"# TYPE {prefix}:prefix_cache_queries_total counter\n"
            f'{prefix}:prefix_cache_queries_total{{engine="0"}} {100 + 8 * count}\n'
            f'{prefix}:prefix_cache_queries_total{{engine="1"}} {2 * count}\n'
            f"{prefix}:prefix_cache_queries_created 1.7e9\n"
            f"{prefix}:prefix_cache_hits_total {count}\n"
        )

    with ScriptedServer(metrics=page) as server:
        numbers = run(server, Ids(3), metrics={"server": Server()}, warmups=2).metrics_by_plugin["server"]
    assert numbers == {"server_cache_queries": 30, "server_cache_hits": 3, "server_cache_hit_share": 0.1}


@pytest.mark.parametrize("page", [None, lambda server: "<html>no such page</html>"])
def test_what_a_server_does_not_offer_is_a_note(page):
    with ScriptedServer(metrics=page) as server:
        measured = run(server, metrics={"server": Server(), "resources": Resources()})
    assert measured.metrics_by_plugin["server"] == {}
    assert measured.metrics_by_plugin["resources"].keys() == {"client_cpu_cores", "client_memory_mb"}
    assert "/metrics" in notes(measured)
    assert "did not start the engine" in notes(measured)


def watched(handle, work):
    with Resources().watch(handle) as seen:
        began = time.perf_counter()
        work()
        wall_s = time.perf_counter() - began
    return Resources().measure(replace(RUN, handle=handle, watched=seen)), wall_s


def test_resources_sees_the_engines_cpu_time_and_peak_memory():
    def work():
        held, end = b"x" * 200_000_000, time.process_time() + 0.5
        while time.process_time() < end:
            pass
        del held

    handle = Handle("m", pid=os.getpid(), facts={"device": "cpu"})
    idle, _ = watched(handle, lambda: None)
    busy, wall_s = watched(handle, work)
    assert busy["engine_cpu_cores"] * wall_s > 0.4
    assert busy["engine_memory_mb"] - idle["engine_memory_mb"] == pytest.approx(200, abs=30)


@pytest.mark.parametrize(
    ("visible", "device", "pid_on"), [(None, "cuda:1", None), ("1", "cuda:0", None), ("0", "cuda:0", 1)]
)
def test_gpu_figures_come_from_the_engines_own_gpu(monkeypatch, visible, device, pid_on):
    """NVML is stood in for by two GPUs, of which the second works."""
    monkeypatch.setattr("inferlab.plugins.metrics.resources.NVML_WINDOW_S", 0.01)
    state = SimpleNamespace(millijoules=5000, model_s=7.0)
    nvml = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda gpu: f"GPU-{gpu}",
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: (
            [SimpleNamespace(pid=os.getpid(), usedGpuMemory=None)] * (gpu == pid_on)
        ),
        "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=80 * gpu),
        "nvmlDeviceGetMemoryInfo": lambda gpu, version: SimpleNamespace(
            total=9e9, reserved=1e9, free=8e9 - 3e9 * gpu
        ),
        "nvmlDeviceGetPowerUsage": lambda gpu: 400_000 * gpu,
        "nvmlDeviceGetTotalEnergyConsumption": lambda gpu: state.millijoules * gpu,
    }
    for name, function in nvml.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    def work():
        state.millijoules, state.model_s = 15_000, 10.0
        time.sleep(0.5)

    with ScriptedServer(metrics=lambda server: f"inferlab:model_seconds_total {state.model_s}\n") as server:
        numbers, _ = watched(Handle("m", url=server.url, pid=os.getpid(), facts={"device": device}), work)
    expected = {
        "gpu_sm_share": 0.8,
        "gpu_memory_mb": 3000,
        "gpu_joules_per_token": 10 / 5,
        "gpu_busy_share": 3 / 4,
    }
    assert {name: numbers[name] for name in expected} == pytest.approx(expected)

    # The same load is now shorter than the window that NVML averages over.
    monkeypatch.setattr("inferlab.plugins.metrics.resources.NVML_WINDOW_S", 1000)
    handle, said = Handle("m", pid=os.getpid(), facts={"device": device}), []
    with Resources().watch(handle) as seen:
        work()
    numbers = Resources().measure(replace(RUN, handle=handle, watched=seen, note=said.append))
    assert "gpu_memory_mb" in numbers and "gpu_sm_share" not in numbers
    assert "gpu_sm_share was left out" in said[-1]
