"""The windows, the searches and the traffic of a plan, against arithmetic."""

import numpy as np
import pytest

from inferlab import Chat, Choice, DatasetContext, Handle, Record, RequestOptions, Run
from inferlab.contracts.options import LoadOptions
from inferlab.measure.planning import build_workload
from inferlab.measure.point import Point
from inferlab.measure.stand_in import StandInTokenizer
from inferlab.measure.trials import Decision
from inferlab.plugins import CompletionsClient, Latency, Throughput
from inferlab.simulation.costs import Costs, Terms
from inferlab.simulation.profile import Profile
from inferlab.sweep.plan.prompts import beginning, with_history
from inferlab.sweep.plan.search import Tried, fewest_replicas, most_traffic
from inferlab.sweep.plan.traffic import Traffic
from inferlab.sweep.plan.windows import Windows
from support.measuring import Ids, Words


def point_of(dataset, **load):
    metrics = {"latency": Latency(), "throughput": Throughput()}
    return Point(dataset, CompletionsClient(), None, metrics, load=LoadOptions(**load))


def test_a_bad_spell_is_found_whole_where_fixed_windows_would_halve_it():
    def record(sent_s):
        first_s = sent_s + (1.0 if 45 <= sent_s < 75 else 0.1)
        error = "refused" if sent_s in (100, 101, 102) else None
        return Record(sent_s, first_s + 1, [Choice("a", chunk_times_s=[first_s])], 1, 0, 1, error)

    run = Run([record(float(second)) for second in range(180)], RequestOptions(), Handle("m"), print)
    found = Windows(point_of(Ids()), ["mean_ttft_ms", "error_share"], 30, "trace").worst_of(run)
    assert (found["mean_ttft_ms"].value, found["mean_ttft_ms"].start_s) == (pytest.approx(1000), 45)
    assert found["error_share"].value == pytest.approx(3 / 30)
    whole = Windows(point_of(Ids()), ["mean_ttft_ms"], 300, "trace").worst_of(run)["mean_ttft_ms"]
    assert whole.value == pytest.approx((30 * 1000 + 147 * 100) / 177)


@pytest.mark.parametrize("guess", [0.2, 6, 7, 9, 200])
@pytest.mark.parametrize(
    ("passing", "fewest"),
    [(range(1, 65), 1), (range(7, 65), 7), ([5, *range(7, 65)], 5), ([64], 64), ([], None)],
)
def test_the_search_finds_the_fewest_from_any_guess(passing, fewest, guess):
    def attempt(replicas):
        outcome, share = ("sustained", 0.9) if replicas in passing else ("failed", 1.1)
        return Tried(Decision(outcome, in_flight=100), share)

    assert fewest_replicas(attempt, guess, most=64) == fewest


def test_a_smooth_curve_takes_few_simulations_from_a_bad_guess():
    tried = []

    def attempt(replicas):
        tried.append(replicas)
        share = (29.5 / replicas) ** 1.5
        return Tried(Decision("sustained" if share <= 1 else "failed", in_flight=100), share)

    assert fewest_replicas(attempt, 8, most=256) == 30
    assert len(tried) <= 5


@pytest.mark.parametrize("replicas", [1, 2, 7])
@pytest.mark.parametrize("truth", [1.0, 1.1, 1.9, 5.0])
def test_the_headroom_is_never_more_than_the_truth_and_close_to_it(replicas, truth):
    assert truth / 1.05 < most_traffic(lambda times: times <= truth, replicas) <= truth


def test_a_short_file_at_a_rate_is_repeated_with_prompts_that_share_no_start():
    point, profile = point_of(Words(10), rate=20), Profile(identity={"model": "m"}, costs=Costs([Terms(10)]))
    traffic = Traffic.of(point, build_workload(point, None), profile, window_s=10)
    sessions = traffic.applied(point).dataset.requests(DatasetContext(0, StandInTokenizer()))
    prompts = [session.turns[0].prompt for session in sessions]
    assert traffic.duration_s >= 30
    assert len({prompt[:16] for prompt in prompts}) == len(prompts) > 20 * traffic.duration_s


def test_more_of_a_trace_makes_its_bursts_larger_and_keeps_their_times():
    point = Traffic("trace").applied(point_of(Ids(times_s=(0.0,) * 100 + (60.0,) * 100)), times=2.5)
    due_s = np.array(build_workload(point, None).due_s)
    assert [sum(due_s == 0), sum(due_s == 60)] == pytest.approx([250, 250], abs=15)


def test_a_conversation_is_made_whole_and_its_beginning_keeps_the_order_of_roles():
    turns = [Chat([{"role": "user", "content": letter * 100}]) for letter in "ab"]
    whole = with_history(turns, [5])
    assert [message["role"] for message in whole.messages] == ["user", "assistant", "user"]
    assert len(whole.messages[1]["content"].split()) == 5
    first, answer, last = (message["content"] for message in beginning(whole, 0.75).messages)
    assert (first, answer) == ("a" * 100, whole.messages[1]["content"])
    assert 40 < len(last) < 55
