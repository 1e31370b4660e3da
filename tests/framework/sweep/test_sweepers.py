"""What a sweeper says of predictions."""

from pathlib import Path

import pytest
import yaml

from inferlab.config.compose import Composer
from inferlab.config.registry import discover
from inferlab.contracts.findings import Verdict
from inferlab.contracts.predictions import Prediction
from inferlab.results.files import Result
from inferlab.results.measured import PointResults
from inferlab.sweep.sweepers import BEST, run_sweeper

pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
LATENCIES_MS = {"1": 110, "2": 100, "3": 200}


def predict(overrides):
    seed = overrides[0].removeprefix("seed=")
    result = Result(
        config={},
        environment={},
        metrics={"mean_e2el_ms": LATENCIES_MS[seed]},
        verdict=Verdict.of([]),
        prediction=Prediction({"mean_e2el_ms": 0.1}),
    )
    return PointResults(Path(seed), {"seed": seed}, {0: result}, {})


def test_the_best_of_predictions_has_its_error_and_counts_its_rivals(tmp_path):
    sweeper = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=10", "hydra.sweeper.sampler.seed=0"]
    composer = Composer(discover(), [*sweeper, "seed=1,2,3"])
    assert run_sweeper(composer, tmp_path, lambda batch: list(map(predict, batch))) == [
        "Best predicted mean_e2el_ms: 100 ~10%, with seed=2. "
        "Given the expected error, 1 of the other points may be as good."
    ]
    assert yaml.safe_load((tmp_path / BEST).read_text())["predicted"] is True
