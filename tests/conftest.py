import os

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# The references run on torch's threads. If those spin as they wait, a busy machine slows them 30 times.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with random weights and a chat tokenizer."""
    from support.models import write_model

    return write_model(tmp_path_factory.mktemp("tiny-llama"))
