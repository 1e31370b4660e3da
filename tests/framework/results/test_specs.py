"""What a metric's name alone says, and where results that stored no specs get theirs."""

import json

import pytest

from inferlab import MetricSpec
from inferlab.results.folder import read_sweep
from support.sweeps import write_sweep


@pytest.mark.parametrize(
    ("name", "title", "unit", "better"),
    [
        ("slowest_ms", "slowest", "ms", "lower"),
        ("gpu_memory_mb", "GPU memory", "MB", "lower"),
        ("words_per_s", "words per s", "", "higher"),
        ("disk_hit_share", "disk hit share", "0 to 1", "higher"),
        ("smiles", "smiles", "", "neither"),
    ],
)
def test_a_name_gives_the_defaults(name, title, unit, better):
    assert MetricSpec(name) == MetricSpec(name, unit, better, title)


def test_what_is_declared_outweighs_the_name_and_a_wrong_direction_is_refused():
    spec = MetricSpec("uptime_s", unit="", better="neither")
    assert (spec.unit, spec.sign) == ("", 0)
    with pytest.raises(ValueError, match="uptime_s: better must be"):
        MetricSpec("uptime_s", better="up")


def test_an_earlier_result_takes_its_specs_from_the_plugins_with_its_own_options(tmp_path):
    metrics = {"ndcg_at_7": [0.5], "p99.9_ttft_ms": [9], "smiles_ms": [1]}
    path = write_sweep(tmp_path, [({}, metrics)]) / "p0/0/result.json"
    config = {"metric": {"quality": {"k": 7}, "latency": {"percentiles": [99.9]}, "uninstalled": {}}}
    stored = json.loads(path.read_text()) | {"config": config, "better": {"smiles_ms": "higher"}}
    path.write_text(json.dumps(stored))
    assert [(spec.title, spec.unit, spec.better) for spec in map(read_sweep(tmp_path).spec, metrics)] == [
        ("nDCG at 7", "0 to 1", "higher"),
        ("p99.9 time to first token", "ms", "lower"),
        ("smiles", "ms", "higher"),
    ]
