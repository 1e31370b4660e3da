import pytest

from support.scripted_core import write_sentencepiece_model


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory):
    return write_sentencepiece_model(tmp_path_factory.mktemp("sentencepiece"))
