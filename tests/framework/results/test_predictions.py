"""A prediction is never mistaken for a measurement. The folders are written by hand, with round numbers."""

import json
import math
from xml.etree import ElementTree

import pytest

import inferlab
from inferlab.cli import main
from inferlab.results.folder import read_sweep
from inferlab.results.pick import fastest, pick_point
from inferlab.results.table import summarize
from support.sweeps import mlflow_runs, write_sweep

LATENCY = "mean_e2el_ms"


def predicted(swept, metrics, error=0.1, **fields):
    """`error` is that of every metric, or a dictionary of those that have one."""
    errors = error if isinstance(error, dict) else dict.fromkeys(metrics, error)
    return swept, metrics, {"prediction": {"errors": errors}, **fields}


def picked(folder, points, **pick):
    return pick_point(read_sweep(write_sweep(folder, points, pick=pick)))


def compared(capsys, *arguments):
    main(["compare", *map(str, arguments), "--format", "json"])
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def mixed(tmp_path):
    errors = {LATENCY: 0.1, "output_throughput": 0.025}
    points = [
        ({"n": 1}, {LATENCY: [190, 200, 210], "output_throughput": [50] * 3, "own": [7] * 3}),
        predicted({"n": 2}, {LATENCY: [100] * 3, "output_throughput": [78, 80, 82], "own": [8] * 3}, errors),
    ]
    return write_sweep(tmp_path / "mixed", points, baseline={"n": 1})


def test_a_table_tells_the_expected_error_from_the_interval_over_repeats(mixed):
    table = summarize(read_sweep(mixed))
    assert table.rows == [
        ["1", "200 ±25", "50.0 ±0.0", "7.00 ±0.00", "baseline", "valid"],
        ["2", "100 ~10%", "80.0 ±5.0 ~2.5%", "8 ~?", "2.00x ~25%", "predicted"],  # 224.8 / 90 is 2.5
    ]
    assert "simulated, not measured" in table.footnotes[0]


def test_a_program_sees_which_rows_are_predicted(mixed):
    measurement, prediction = inferlab.load_results(mixed).to_dict("records")
    assert (measurement["verdict"], measurement["predicted"]) == ("valid", False)
    assert (prediction["verdict"], prediction["predicted"]) == ("predicted", True)
    assert prediction[f"{LATENCY}_expected_error"] == 0.1
    assert "own_expected_error" not in prediction


def test_an_invalid_prediction_is_still_a_prediction(tmp_path):
    write_sweep(tmp_path, [predicted({}, {LATENCY: [100]})], reasons=[{"code": "errors", "message": "some"}])
    assert summarize(read_sweep(tmp_path)).rows == [["100 ~10%", "invalid prediction: errors"]]
    assert inferlab.load_results(tmp_path)["predicted"].tolist() == [True]


def test_a_measured_speed_up_over_a_predicted_baseline_is_marked(tmp_path):
    points = [predicted({"n": 1}, {LATENCY: [200]}), ({"n": 2}, {LATENCY: [100]})]
    write_sweep(tmp_path, points, baseline={"n": 1})
    assert summarize(read_sweep(tmp_path)).rows[1] == ["2", "100", "2.00x ~10%", "valid"]
    assert inferlab.load_results(tmp_path)["speedup_expected_error"][1] == pytest.approx(0.1)


def test_every_chart_of_a_prediction_says_so_by_itself(tmp_path):
    points = [predicted({"n": n}, {LATENCY: [100 / n], "request_throughput": [n]}) for n in (1, 2)]
    assert main(["report", str(write_sweep(tmp_path, points))]) == 0
    charts = list((tmp_path / "charts").glob("*.svg"))
    assert len(charts) >= 8
    for chart in charts:
        text = " ".join(ElementTree.parse(chart).getroot().itertext())
        assert "(predicted)" in text, chart.name
    assert "Expected error of the mean latency: 10%" in (tmp_path / "charts" / "trade-off.svg").read_text()
    page = (tmp_path / "report.html").read_text()
    assert "2 predicted" in page
    assert "one measurement a point" not in page
    assert "| 100 \\~10% |" in (tmp_path / "summary.md").read_text()


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/runs.db"


def test_mlflow_marks_the_predictions_and_only_them(mixed, uri):
    for _ in range(2):
        assert main(["sync", str(mixed), "--uri", uri]) == 0
    parent, children = mlflow_runs(uri, mixed)
    assert (parent.info.run_name, parent.data.tags["predicted"]) == ("partly predicted: mixed", "partly")
    measurement, prediction = sorted(children, key=lambda run: run.info.run_name)
    assert (measurement.info.run_name, prediction.info.run_name) == ("n=1", "predicted: n=2")
    assert (prediction.data.tags["verdict"], prediction.data.tags["predicted"]) == ("predicted", "true")
    assert prediction.data.metrics[f"{LATENCY}_expected_error"] == 0.1
    assert "predicted" not in measurement.data.tags
    assert measurement.data.metrics.keys() == {LATENCY, "output_throughput", "own"}


def test_a_plans_answer_comes_first_and_leaves_mlflow_when_it_no_longer_holds(tmp_path, uri):
    points = [
        predicted({"engine.replicas": n}, {"worst_p99_ttft_ms": [ms]}) for n, ms in ((1, 9000), (2, 80))
    ]
    plan = {"swept": {}, "limits": {"p99_ttft_ms": 200}, "window_s": 300, "routing": "sticky", "profile": "p"}
    plans = [plan | {"status": "confirmed", "needed": 2}]
    write_sweep(tmp_path, points, experiment="plan", plans=plans, findings=["You need 2."])
    assert main(["sync", str(tmp_path), "--uri", uri]) == 0
    page = (tmp_path / "report.html").read_text()
    assert page.index("You need 2.") < page.index("limit of 200 ms") < page.index("<table>")
    assert "2 needed" in page
    assert (tmp_path / "summary.md").read_text().startswith("**You need 2.**")
    logged = mlflow_runs(uri, tmp_path)[0].data
    assert (logged.metrics["plan.needed"], logged.tags["mlflow.note.content"]) == (2, "You need 2.")

    later = {"plans": [plan | {"status": "disagreed"}], "findings": ["Unknown."]}
    (tmp_path / "sweep.json").write_text(
        json.dumps(json.loads((tmp_path / "sweep.json").read_text()) | later)
    )
    assert main(["sync", str(tmp_path), "--uri", uri]) == 0
    logged = mlflow_runs(uri, tmp_path)[0].data
    assert math.isnan(logged.metrics["plan.needed"])
    assert (logged.tags["plan.status"], logged.tags["mlflow.note.content"]) == ("disagreed", "Unknown.")


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize(("other", "is_tie"), [(122, True), (123, False)])  # 110 / 0.9 is 122.2
def test_a_lead_counts_only_beyond_both_expected_errors(tmp_path, repeats, other, is_tie):
    points = [predicted({"n": ms}, {LATENCY: [ms] * repeats}) for ms in (other, 100)]
    pick = picked(tmp_path, points, lowest=LATENCY)
    assert pick.point.label == "n=100"
    assert bool(pick.tied) == is_tie
    assert ", by prediction: of the 2 predicted points" in pick.sentence
    assert "100 ms ~10%" in pick.sentence
    assert ("more than the expected error" in pick.sentence) != is_tie


def test_no_lead_is_claimed_where_the_error_is_unknown(tmp_path):
    points = [predicted({"n": ms}, {LATENCY: [ms] * 2}, {}) for ms in (100, 900)]
    pick = picked(tmp_path, points, lowest=LATENCY)
    assert len(pick.tied) == 2
    assert "with an unknown error" in pick.sentence


def test_a_limit_is_met_only_with_the_expected_error_to_spare(tmp_path):
    points = [predicted({"n": n}, {"usd": [n], LATENCY: [ms]}) for n, ms in ((1, 120), (2, 95), (3, 90))]
    pick = picked(tmp_path, points, lowest="usd", at_most={LATENCY: 100})
    assert pick.point.label == "n=3"
    assert "n=2 has mean latency of 95 ms ~10%, but with its expected error it may miss" in pick.sentence


def test_a_trial_within_the_expected_error_of_its_limit_is_not_picked(tmp_path):
    def trial(rate, ms, outcome):
        fields = {"decision": {"outcome": outcome}, "config": {"capacity": {"limits": {LATENCY: 100}}}}
        return predicted({"rate": rate}, {"served": [rate], LATENCY: [ms]}, **fields)

    trials = [(1, 90, "sustained"), (2, 95, "sustained"), (3, 105, "failed"), (4, 120, "failed")]
    assert picked(tmp_path, [trial(*each) for each in trials], highest="served").point.label == "rate=1"
    limits = inferlab.load_results(tmp_path)["limits"].tolist()
    assert limits == ["met", "perhaps met", "perhaps missed", "missed"]


@pytest.mark.parametrize(("ms", "aside"), [(95, "Predictions are left out"), (50, "so measure it too")])
def test_a_prediction_never_displaces_a_measurement(tmp_path, ms, aside):
    points = [predicted({"engine": "simulated"}, {LATENCY: [ms]}), ({"engine": "remote"}, {LATENCY: [100]})]
    pick = picked(tmp_path, points, lowest=LATENCY)
    assert pick.point.label == "engine=remote"
    assert aside in pick.sentence
    assert fastest(read_sweep(tmp_path)).startswith("The only measured point, engine=remote,")


def test_a_prediction_is_picked_where_no_measurement_qualifies(tmp_path):
    points = [({"n": 1}, {LATENCY: [100]}), predicted({"n": 2}, {LATENCY: [50]})]
    pick = picked(tmp_path, points, lowest=LATENCY, at_most={LATENCY: 60})
    assert pick.sentence.startswith("Pick n=2, by prediction: ")
    assert "the nearest is n=1, with mean latency of 100 ms." in pick.sentence


@pytest.fixture
def both(tmp_path):
    """A prediction and a measurement, neither of which has a headline."""
    foreseen = {LATENCY: [110], "output_throughput": [80], "p90_tpot_ms": [30], "std_e2el_ms": [1]}
    seen = {LATENCY: [100], "output_throughput": [100], "p90_tpot_ms": [20], "std_e2el_ms": [1]}
    errors = {LATENCY: 0.2, "output_throughput": 0.2}
    return (
        write_sweep(tmp_path / "predicted", [predicted({}, foreseen, errors, headline=[])]),
        write_sweep(tmp_path / "measured", [({}, seen, {"headline": []})]),
    )


@pytest.mark.parametrize("order", [1, -1])
def test_compare_gives_each_error_in_either_order(both, capsys, order):
    (pair,) = compared(capsys, *both[::order])["pairs"]
    assert [pair["a_predicted"], pair["b_predicted"]] == [True, False][::order]
    found = {each["metric"]: each["accuracy"] for each in pair["metrics"]}
    assert {name: (round(each["error_percent"]), each["is_within"]) for name, each in found.items()} == {
        LATENCY: (10, True),
        "output_throughput": (-20, False),  # 100 is 25% above 80
        "p90_tpot_ms": (50, None),
    }
    assert found[LATENCY]["expected_percent"] == pytest.approx([-100 / 6, 25])


@pytest.mark.parametrize("form", ["text", "markdown"])
def test_compare_calls_a_prediction_neither_better_nor_worse(both, capsys, form):
    assert main(["compare", *map(str, both), "--format", form]) == 0
    out = " ".join(capsys.readouterr().out.replace("|", " ").replace("\\", "").split())
    assert "metric A, predicted B, measured error expected error within it" in out
    assert "mean_e2el_ms 110 ~20% 100 +10.0% -16.7% to +25.0% yes" in out
    assert "1 of the 2 figures" in out
    assert not any(word in out for word in ("better", "worse", "95%", "Outputs", "warning"))


def test_two_predictions_compare_as_predictions(tmp_path, capsys):
    a, b = (
        write_sweep(tmp_path / str(ms), [predicted({}, {LATENCY: [ms] * 2, "mean_ttft_ms": [ms + 900] * 2})])
        for ms in (100, 200)
    )
    latency, first_token = compared(capsys, a, b)["pairs"][0]["metrics"]
    assert (latency["judgement"], first_token["judgement"]) == (
        "predicted worse",
        "within the expected error",
    )
    assert latency["interval"] == pytest.approx([180 / 110, 220 / 90])


@pytest.mark.parametrize("ms", [50, 200])
@pytest.mark.parametrize("kinds", [(True, False), (False, True), (True, True)])
def test_a_prediction_neither_passes_nor_fails_a_gate(tmp_path, capsys, kinds, ms):
    points = [({}, {LATENCY: [each, each + 1, each + 2]}) for each in (100, ms)]
    folders = [
        str(write_sweep(tmp_path / name, [predicted(*point) if kind else point]))
        for name, point, kind in zip("ab", points, kinds, strict=True)
    ]
    assert main(["compare", *folders, "--fail-if-worse", "5"]) == 2
    assert "is a prediction" in capsys.readouterr().err


def served(swept, **config):
    return swept, {LATENCY: [100]}, {"config": config}


def simulated(rate, **engine):
    swept = {"load.rate": rate} | {f"engine.{key}": value for key, value in engine.items()}
    return predicted(swept, {LATENCY: [100]}, config={"load": {"rate": rate}, "engine": engine})


def test_points_are_paired_although_their_engines_have_other_keys(tmp_path, capsys):
    grid = [simulated(r, replicas=n, max_num_seqs=m) for r in (2, 4) for n in (1, 2) for m in (None, 8, 64)]
    real = [
        served(
            {"engine.flags.max-num-seqs": most},
            load={"rate": 4},
            engine={"url": ["a", "b"], "flags": {"max-num-seqs": most}},
        )
        for most in (8, 64)
    ]
    pairs = compared(capsys, write_sweep(tmp_path / "a", real), write_sweep(tmp_path / "b", grid))["pairs"]
    assert [(pair["a"], pair["b"]) for pair in pairs] == [
        (f"engine.flags.max-num-seqs={most}", f"load.rate=4 engine.replicas=2 engine.max_num_seqs={most}")
        for most in (8, 64)
    ]
    assert "differ" not in str(pairs)


def test_compare_says_when_the_loads_or_the_fleets_differ(tmp_path, capsys):
    a = write_sweep(tmp_path / "a", [simulated(2, replicas=3)])
    b = write_sweep(tmp_path / "b", [served({}, load={"rate": 4}, engine={"url": "a"})])
    *_, loads, servers = compared(capsys, a, b)["pairs"][0]["remarks"]
    assert loads.startswith("warning: the loads differ")
    assert loads.endswith("(load.rate: 2 -> 4)")
    assert servers.endswith("(engine.replicas: 3 -> 1)")


def test_one_folder_sets_its_predictions_against_its_measurements(tmp_path, capsys):
    points = [simulated(2), simulated(4), served({"case": "real"}, load={"rate": 4})]
    found = compared(capsys, write_sweep(tmp_path, points))
    assert [(pair["a"], pair["b"]) for pair in found["pairs"]] == [("load.rate=4", "case=real")]
    assert "warning: there is no counterpart for load.rate=2" in found["remarks"]
