import pytest

from inferlab import DatasetContext, Tokenizer


@pytest.fixture
def told():
    return []


@pytest.fixture
def context(tiny_model, told):
    return DatasetContext(0, Tokenizer(tiny_model), note=told.append)
