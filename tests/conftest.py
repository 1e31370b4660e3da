import pytest


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with random weights and a chat tokenizer."""
    from support.models import write_model

    return write_model(tmp_path_factory.mktemp("tiny-llama"))
