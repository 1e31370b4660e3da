"""The pick's sentence, the paired test behind it, and the chart that shows it."""

import json

import numpy as np
import pytest
from scipy import stats

import inferlab
from inferlab.cli import main
from inferlab.results.charts.trade_off import pareto_front
from inferlab.results.folder import read_sweep
from inferlab.results.intervals import margin_over_prompts, paired_difference
from inferlab.results.pick import pick_point
from support.sweeps import write_sweep

NOISE = np.array([0.99, 1.0, 1.01])
WIDTHS = {2: (100, 0.4), 4: (200, 0.6), 10: (400, 0.7), 20: (402, 0.7)}
FASTEST = {"lowest": "mean_e2el_ms"}


def sweep(folder, pick, noise=NOISE, **options):
    points = [
        ({"width": w}, {"mean_e2el_ms": ms * noise, "mrr": [mrr] * len(noise)})
        for w, (ms, mrr) in WIDTHS.items()
    ]
    return write_sweep(folder, points, pick=pick, **options)


def claims(differences):
    low, high = paired_difference(list(differences))
    return not low <= 0 <= high


@pytest.mark.parametrize(
    ("pick", "sentence"),
    [
        (
            FASTEST | {"at_least": {"mrr": 0.6}},
            "Pick width=4: of the 3 valid points with mean reciprocal rank of at least 0.6, it has the "
            "lowest mean latency, 200 ms, 50% below the runner-up (width=10), and the data can tell them "
            "apart.",
        ),
        (
            FASTEST | {"at_least": {"mrr": 0.7}},
            "0.5% below the runner-up (width=20), but the data cannot tell",
        ),
        ({"highest": "mrr", "at_most": {"mean_e2el_ms": 300}}, "0.600, 50% above the runner-up (width=2)"),
        (
            {"highest": "mrr", "at_most": {"mean_e2el_ms": 150}},
            "Pick width=2: it is the only valid point with",
        ),
        ({"highest": "mrr", "at_most": {"mean_e2el_ms": 201}}, "200 ±5 ms, may yet miss the limit."),
        (
            FASTEST | {"at_least": {"mrr": 0.65}, "at_most": {"mean_e2el_ms": 190}},
            "No valid point has mean reciprocal rank of at least 0.65 and mean latency of at most 190 ms: "
            "the nearest is width=4, with",
        ),
        ({"lowest": "mean_e2e_ms"}, "no valid point has mean_e2e_ms. Did you mean mean_e2el_ms?"),
    ],
)
def test_the_sentence(tmp_path, pick, sentence):
    assert sentence in pick_point(read_sweep(sweep(tmp_path, pick))).sentence


def test_an_invalid_point_never_wins_and_one_repeat_claims_nothing(tmp_path):
    path = sweep(tmp_path, FASTEST, noise=np.ones(1)) / "p0/0/result.json"
    verdict = {"valid": False, "reasons": [{"code": "errors", "message": "many"}], "notes": []}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"verdict": verdict}))
    assert inferlab.load_results(tmp_path)["picked"].tolist() == [False, True, False, False]
    sentence = pick_point(read_sweep(tmp_path)).sentence
    assert "1 left out" in sentence
    assert "one repeat cannot tell them apart" in sentence


def test_the_report_opens_with_the_sentence_then_the_chart_then_the_table(tmp_path, capsys):
    sweep(tmp_path, FASTEST | {"at_least": {"mrr": 0.6}})
    (tmp_path / "charts").mkdir()
    (tmp_path / "charts/mine.svg").write_text("<svg/>")
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out.lstrip().startswith("Pick width=4: ")
    assert (tmp_path / "summary.md").read_text().startswith("**Pick width=4: ")
    page, chart = (tmp_path / "report.html").read_text(), (tmp_path / "charts/trade-off.svg").read_text()
    assert page.index("Pick width=4") < page.index(chart) == page.index("<svg") < page.index("<table")
    for text in ("Pareto front", "the pick", "mean reciprocal rank of at least 0.6", "Mean latency (ms)"):
        assert f">{text}<" in chart

    index = json.loads((tmp_path / "sweep.json").read_text())
    (tmp_path / "sweep.json").write_text(json.dumps(index | {"points": index["points"][:1]}))
    assert main(["report", str(tmp_path)]) == 0
    assert "trade-off.svg" not in (left := [file.name for file in (tmp_path / "charts").iterdir()])
    assert "mine.svg" in left


def test_the_pareto_front_is_what_no_other_point_beats():
    gains = np.array([[1, 5], [2, 4], [2, 4], [2, 3], [0, 5], [3, 0]])
    assert pareto_front(gains).tolist() == [True, True, True, False, False, True]


@pytest.mark.parametrize("prompts", [10, 30, 100, 1000])
@pytest.mark.parametrize("scores", ["right or wrong", "graded"])
def test_the_paired_test_claims_a_difference_that_is_not_there_at_most_8_times_in_100(prompts, scores):
    draw = np.random.default_rng(0)
    ease = draw.beta(0.5, 0.5, (100, 1, prompts))  # both points find the same prompts hard
    luck = draw.random((100, 2, prompts))
    trials = (luck < ease).astype(float) if scores == "right or wrong" else ease * luck
    assert sum(claims(one - other) for one, other in trials) <= 8


def test_the_paired_test_is_as_keen_as_the_exact_sign_test_and_as_students():
    for wins, losses in [(4, 0), (5, 0), (6, 0), (7, 1), (10, 2), (14, 6), (20, 6)]:
        differences = [1] * wins + [-1] * losses + [0] * (100 - wins - losses)
        assert claims(differences) == (stats.binomtest(wins, wins + losses).pvalue < 0.05)
    one, other = np.random.default_rng(0).random((2, 2000)) + np.array([[0.1], [0]])
    expected = stats.ttest_rel(one, other).confidence_interval()
    assert paired_difference(list(one - other)) == pytest.approx(expected, rel=0.005)


def test_a_share_of_prompts_is_never_certain():
    wilson = stats.binomtest(34, 100).proportion_ci(method="wilson")
    assert margin_over_prompts([1] * 34 + [0] * 66) == pytest.approx((wilson.high - wilson.low) / 2, rel=0.03)
    assert margin_over_prompts([1] * 20) > 0.1


def pick_of(folder, points, pick, *, config=None, **stored):
    """`stored` gives a value for each point of further fields of result.json."""
    write_sweep(folder, [({"n": n}, metrics) for n, metrics in enumerate(points)], pick=pick)
    for file in folder.glob("p*/*/result.json"):
        number, result = int(file.parents[1].name[1:]), json.loads(file.read_text())
        result["config"] |= config[number] if config else {}
        file.write_text(json.dumps(result | {key: values[number] for key, values in stored.items()}))
    return pick_point(read_sweep(folder))


@pytest.mark.parametrize(
    ("means", "highs", "tied"),
    [
        ([100, 115], [101, 116], 2),  # one load may differ from the next by that much
        ([100, 150], [101, 151], 0),
        ([100, 150], [160, 151], 2),
        ([100, 110, 112, 300], [101, 111, 113, 301], 3),
    ],
)
@pytest.mark.parametrize("pick", [FASTEST, {"highest": "request_throughput"}])
def test_with_one_repeat_only_a_wide_and_sure_lead_is_no_tie(tmp_path, means, highs, tied, pick):
    points = [{"mean_e2el_ms": [ms], "request_throughput": [4000 / ms]} for ms in means]
    bounds = [
        {"mean_e2el_ms": {"low": 2 * ms - high, "high": high}} for ms, high in zip(means, highs, strict=True)
    ]
    found = pick_of(tmp_path, points, pick, bounds=bounds)
    assert (found.point.swept, len(found.tied)) == ({"n": 0}, tied)
    assert found.sentence.startswith("A tie of n=0 and n=1" if tied else "Pick n=0:")


def test_equal_points_are_seldom_told_apart_however_many_there_are(tmp_path):
    draws = np.random.default_rng(0).normal(100, 5, (40, 6, 3))
    picks = [
        pick_of(tmp_path / str(trial), [{"mean_e2el_ms": repeats} for repeats in points], FASTEST)
        for trial, points in enumerate(draws)
    ]
    assert sum(not pick.tied for pick in picks) <= 1


@pytest.mark.parametrize(
    ("stored", "completed", "is_picked"),
    [
        ({}, 32, False),
        ({}, 300, True),  # an earlier release stored no bounds
        ({"bounds": [{"p99_ttft_ms": {"low": 20, "high": None}}]}, 300, False),
        ({"bounds": [{"p99_ttft_ms": {"low": 20, "high": 520}}]}, 1000, False),
        ({"bounds": [{"p99_ttft_ms": {"low": 20, "high": 90}}]}, 1000, True),
    ],
)
def test_a_percentile_keeps_a_limit_only_if_its_bound_does(tmp_path, stored, completed, is_picked):
    points = [{"mean_e2el_ms": [20], "p99_ttft_ms": [28], "completed": [completed]}]
    found = pick_of(tmp_path, points, FASTEST | {"at_most": {"p99_ttft_ms": 100}}, **stored)
    assert (found.point is not None, "Raise dataset.num_prompts" in found.sentence) == (
        is_picked,
        not is_picked,
    )


@pytest.mark.parametrize(
    ("loads", "price", "grew", "is_picked"),
    [
        ([{"rate": 8}, {"rate": 8}], "usd_per_hour", False, False),
        ([{"self_timed": True}] * 2, "usd_per_hour", False, False),
        ([{"rate": 8}, {"rate": 8}], "usd_per_hour", True, True),
        ([{"rate": 8}, {"rate": 4}], "usd_per_hour", False, True),
        ([{"concurrency": 8}] * 2, "usd_per_hour", False, True),
        ([{"rate": 8}, {"rate": 8}], "usd_per_million_input", False, True),
    ],
)
def test_cost_by_the_hour_picks_nothing_among_points_that_kept_up(tmp_path, loads, price, grew, is_picked):
    notes = [[], [{"code": "queue_grew", "message": ""}] * grew]
    found = pick_of(
        tmp_path,
        [{"usd_per_1k_requests": [0.078]}, {"usd_per_1k_requests": [0.16]}],
        {"lowest": "usd_per_1k_requests"},
        config=[{"load": load, "metric": {"cost": {price: 2}}} for load in loads],
        verdict=[{"valid": True, "reasons": [], "notes": each} for each in notes],
    )
    assert (found.point is not None, "cost needs capacity" in found.sentence) == (is_picked, not is_picked)
