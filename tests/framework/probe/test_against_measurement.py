"""One small case of benchmarks/prediction_truth.py."""

import pytest

from inferlab import cli
from support.batching_kinds import server_of, settings_of
from support.batching_loads import TOLERANCES, Chats, measured, predicted


def test_a_probe_of_a_url_predicts_conversations_that_it_never_sent(tmp_path):
    chats, settings = Chats(least_sessions=30, turns=3, output_len=30), settings_of("tight")
    overrides = chats.overrides(settings, 0.6 * chats.capacity(settings))
    with server_of("tight", virtual_time=True) as server:
        assert cli.main(["probe", server.url, "--out", str(tmp_path)]) == 0
        truth = measured(server.url, overrides)
    found = predicted(tmp_path, overrides)
    assert truth.verdict.valid
    for name, tolerance in TOLERANCES.items():
        assert found.metrics[name] == pytest.approx(truth.metrics[name], rel=tolerance), name
