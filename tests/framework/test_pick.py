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
