import json
import re

import numpy as np
import pytest
from scipy import stats

from inferlab.cli import main
from inferlab.results.intervals import margin, ratio
from support.sweeps import write_sweep

NOISE = np.array([0.99, 1.0, 1.01, 0.995, 1.005])


def sweep(folder, latency_by_width, **options):
    points = [
        ({"width": width}, {"mean_e2el_ms": latency * NOISE, "output_throughput": 1e5 / latency * NOISE})
        for width, latency in latency_by_width.items()
    ]
    return str(write_sweep(folder, points, **options))


def rows(capsys, metric):
    return [
        " ".join(line.split())
        for line in capsys.readouterr().out.splitlines()
        if line.startswith(f" {metric}")
    ]


def test_the_margin_is_students():
    values = [3.0, 4.5, 4.0, 5.5]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert margin(values) == pytest.approx((high - low) / 2)


def test_the_ratios_interval_is_close_to_welchs_on_logarithms():
    above, below = [120, 123, 118, 121, 125], [100, 101, 98]
    expected = stats.ttest_ind(np.log(above), np.log(below), equal_var=False).confidence_interval(
        1 - 0.05 / 3
    )
    assert ratio(above, below, comparisons=3).interval == pytest.approx(np.exp(expected), rel=1e-3)


@pytest.mark.parametrize("repeats", [2, 3, 5])
def test_intervals_miss_the_true_ratio_in_about_one_trial_of_twenty_at_most(repeats):
    trials = np.random.default_rng(0).lognormal(0, 0.1, (1000, 2, repeats)).tolist()
    intervals = [ratio(one, other).interval for one, other in trials]
    assert 0.01 < np.mean([not low <= 1 <= high for low, high in intervals]) < 0.06


def test_points_are_paired_by_their_swept_values_not_their_order(tmp_path, capsys):
    a = sweep(tmp_path / "a", {4: 100, 20: 200, 60: 400})
    b = sweep(tmp_path / "b", {60: 500, 4: 80, 20: 200})
    assert main(["compare", a, b]) == 0
    better, same, worse = rows(capsys, "mean_e2el_ms")
    assert better.startswith("mean_e2el_ms 100 80 0.80x (")
    assert better.endswith("better")
    assert same.endswith("no detectable difference")
    assert "1.25x" in worse
    assert worse.endswith("worse")


def test_it_says_what_else_differs(tmp_path, capsys):
    a = sweep(tmp_path / "a", {4: 100, 8: 100})
    reasons = [{"code": "client_lag", "message": "late"}]
    b = sweep(tmp_path / "b", {4: 100, 20: 100}, cpu="Y", output="b", reasons=reasons)
    main(["compare", a, b])
    out = capsys.readouterr().out
    assert "environment.hardware.cpu: X -> Y" in out
    assert "Outputs: differ in 2 of the 2" in out
    assert "warning: B is invalid: client_lag" in out
    assert "only A has width=8" in out
    main(["compare", f"{a}/p0", f"{a}/p1"])
    out = capsys.readouterr().out
    assert "Differs: width: 4 -> 8" in out
    assert "Outputs: identical" in out


def test_one_repeat_gives_a_ratio_but_no_judgement_and_no_gate(tmp_path, capsys):
    a, b = sweep(tmp_path / "a", {4: 100}), sweep(tmp_path / "b", {4: 200})
    assert main(["compare", f"{a}/p0/1", f"{b}/p0/1"]) == 0
    out = capsys.readouterr().out
    assert "2.00x" in out
    assert "run-to-run noise" in out
    assert "worse" not in out
    assert "confidence" not in out
    assert main(["compare", f"{a}/p0/1", f"{b}/p0/1", "--fail-if-worse", "5"]) == 2


@pytest.mark.parametrize(
    ("latency", "options", "status"),
    [
        (120, "--fail-if-worse 10", 1),
        (120, "--fail-if-worse 19.5", 0),  # the ratio is past the limit, but not its whole interval
        (80, "--fail-if-worse 0", 0),
        (120, "--fail-if-worse 10 --metric output_throughput", 1),
        (120, "--fail-if-worse 17 --metric output_throughput", 0),
        (120, "--fail-if-worse 10 --metric mean_e2e_ms", 2),
        (120, "--fail-if-worse nan", 2),
        (120, "--fail-if-worse mean_e2el_ms=10", 1),
        (120, "--fail-if-worse 25 --fail-if-worse output_throughput=10", 1),
        (120, "--fail-if-worse 1 --fail-if-worse mean_e2el_ms=25 --fail-if-worse output_throughput=25", 0),
        (120, "--fail-if-worse mean_e2e_ms=10", 2),
    ],
)
def test_the_gate_fails_only_if_a_whole_interval_is_past_the_limit(tmp_path, latency, options, status):
    a, b = sweep(tmp_path / "a", {4: 100}), sweep(tmp_path / "b", {4: latency})
    assert main(["compare", a, b, *options.split()]) == status


def test_a_figure_has_one_interval_in_the_table_and_in_the_gate(tmp_path, capsys):
    a, b = sweep(tmp_path / "a", {4: 100}), sweep(tmp_path / "b", {4: 120})
    assert main(["compare", a, "--fail-if-worse", "mean_e2el_ms=5", b]) == 1
    in_table, in_gate = re.findall(r"mean_e2el_ms .*(1\.20x \(.*?\))", capsys.readouterr().out)
    assert in_table == in_gate


def test_one_sweep_is_compared_with_its_own_baseline(tmp_path, capsys):
    a = sweep(tmp_path / "a", {4: 100, 8: 150, 2: 50}, baseline={"width": 4})
    assert main(["compare", a]) == 0
    assert [row.split()[-1] for row in rows(capsys, "mean_e2el_ms")] == ["worse", "better"]
    assert main(["compare", sweep(tmp_path / "b", {4: 100, 8: 150})]) == 2
    assert "has no baseline" in capsys.readouterr().err


def test_the_gate_allows_for_the_number_of_comparisons(tmp_path):
    same = dict.fromkeys(range(1, 30), 100)
    a, b = sweep(tmp_path / "a", {0: 100} | same), sweep(tmp_path / "b", {0: 102} | same)
    assert main(["compare", f"{a}/p0", f"{b}/p0", "--fail-if-worse", "0"]) == 1
    assert main(["compare", a, b, "--fail-if-worse", "0"]) == 0


def test_the_gate_fails_if_b_lacks_a_result(tmp_path):
    a, b = sweep(tmp_path / "a", {4: 100, 8: 100}), sweep(tmp_path / "b", {4: 100, 8: 100})
    for result in (tmp_path / "b" / "p1").glob("*/result.json"):
        result.unlink()
    assert main(["compare", a, b, "--fail-if-worse", "5"]) == 1


def test_the_gate_fails_if_b_lacks_a_point_but_not_if_one_point_is_named(tmp_path):
    a, b = sweep(tmp_path / "a", {4: 100, 8: 100}), sweep(tmp_path / "b", {4: 100})
    assert main(["compare", a, b, "--fail-if-worse", "5"]) == 1
    assert main(["compare", a, f"{b}/p0", "--fail-if-worse", "5"]) == 0
    assert main(["compare", b, a, "--fail-if-worse", "5"]) == 0


def test_the_gate_fails_if_only_b_is_invalid(tmp_path):
    a, b = sweep(tmp_path / "a", {4: 100}), sweep(tmp_path / "b", {4: 50})
    path = tmp_path / "b/p0/1/result.json"
    verdict = {"valid": False, "reasons": [{"code": "short_output", "message": "short"}], "notes": []}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"verdict": verdict}))
    assert main(["compare", a, b, "--fail-if-worse", "5"]) == 1


def test_a_folder_that_is_absent_or_from_a_later_release_gets_a_message(tmp_path, capsys):
    a = sweep(tmp_path / "a", {4: 100})
    assert main(["compare", a, str(tmp_path / "absent")]) == 2
    assert "no sweep's folder" in capsys.readouterr().err
    (tmp_path / "a/p0/2/result.json").write_text(json.dumps({"format": 2}))
    assert main(["report", a]) == 2
    assert "p0/2/result.json is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(("after", "status"), [([500, 501, 499], 1), ([0, 0, 0], 0), ([0, 1, 0], 0)])
def test_the_gate_sees_a_rise_from_zero(tmp_path, after, status):
    a, b = (
        write_sweep(tmp_path / name, [({}, {"mean_wait_ms": ms})])
        for name, ms in zip("ab", ([0] * 3, after), strict=True)
    )
    assert main(["compare", str(a), str(b), "--metric", "mean_wait_ms", "--fail-if-worse", "5"]) == status


def test_a_row_that_is_no_request_is_named_and_stops_nothing(tmp_path, capsys):
    a = sweep(tmp_path / "a", {4: 100})
    (tmp_path / "a/p0/0/requests.jsonl").write_text("{}\n")
    for command in (["report", a], ["compare", a, a]):
        assert main(command) == 0
        assert "requests.jsonl is damaged (line 1 is no request)" in capsys.readouterr().out
