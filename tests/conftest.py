import gc
import os
from collections import Counter

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# The references run on torch's threads. If those spin as they wait, a busy machine slows them 30 times.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Fewer full collections: with torch, transformers and MLflow imported, each goes through a million objects.
gc.set_threshold(*gc.get_threshold()[:2], 100)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with random weights and a chat tokenizer."""
    from support.models import write_model

    return write_model(tmp_path_factory.mktemp("tiny-llama"))


def pytest_terminal_summary(terminalreporter, config):
    """Under xdist too this runs once, in the process that has all the reports."""
    skipped = Counter(report.location[0] for report in terminalreporter.stats.get("skipped", ()))
    lack_data = sorted(name for name in skipped if b"SHARED_DATA" in (config.rootpath / name).read_bytes())
    if lack_data:
        terminalreporter.section("NOT TESTED: ../shared/data is missing or incomplete", red=True, bold=True)
        terminalreporter.line("The checks against public traces and recorded answers did not run:")
        for name in lack_data:
            terminalreporter.line(f"  {name}: {skipped[name]} skipped")
