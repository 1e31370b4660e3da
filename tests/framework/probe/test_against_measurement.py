"""Small cases of benchmarks/prediction_truth.py."""

import pytest

from inferlab import cli
from support.batching import Scheduler, Settings
from support.batching_kinds import server_of, settings_of
from support.batching_loads import TOLERANCES, Chats, measured, predicted
from support.batching_server import BatchingServer


def assert_is_predicted(server, overrides, folder):
    assert cli.main(["probe", server.url, "--out", str(folder)]) == 0
    truth, found = measured(server.url, overrides), predicted(folder, overrides)
    assert truth.verdict.valid
    for name, tolerance in TOLERANCES.items():
        assert found.metrics[name] == pytest.approx(truth.metrics[name], rel=tolerance), name
    return truth, found


def test_a_probe_of_a_url_predicts_conversations_that_it_never_sent(tmp_path):
    chats, settings = Chats(least_sessions=30, turns=3, output_len=30), settings_of("tight")
    overrides = chats.overrides(settings, 0.6 * chats.capacity(settings))
    with server_of("tight", virtual_time=True) as server:
        assert_is_predicted(server, overrides, tmp_path)


@pytest.mark.parametrize("reports_cached_tokens", [True, False])
def test_it_predicts_a_long_chat_template_and_conversations_that_overwrite_each_other(
    reports_cached_tokens, tmp_path
):
    class OneSlot(Scheduler):
        def _admit(self, sequence, budget, is_first):
            tokens = super()._admit(sequence, budget, is_first)
            self.pool._idle.clear()
            return tokens

    class Templated(BatchingServer):
        def _ids(self, body):
            if "messages" not in body:
                return super()._ids(body)
            parts = (f"{'<head> ' * 7} {each['content']} {'<end> ' * 5}" for each in body["messages"])
            return f"{'<system> ' * 41} {' '.join(parts)} {'<head> ' * 7}".split()

    costs = {"step_s": 0.04, "prompt_token_s": 2e-3, "decode_token_s": 2e-3}
    settings = Settings(
        max_running=1,
        caches_answers=True,
        context_len=4096,
        has_metrics=False,
        reports_cached_tokens=reports_cached_tokens,
        **costs,
    )
    chats = Chats(
        least_sessions=60, turns=3, prefix_len=200, input_len=150, output_len=8, think_time_s=(2, 9)
    )
    with Templated(settings, virtual_time=True) as server:
        server.scheduler = OneSlot(settings)
        truth, found = assert_is_predicted(server, chats.overrides(settings, rate=0.1), tmp_path)
    counts = [sorted(record.prompt_tokens for record in each.records) for each in (found, truth)]
    assert counts[0] == counts[1]
