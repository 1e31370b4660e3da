import pytest

from inferlab.engine import LLM, EngineOptions
from support.serving import serving


@pytest.fixture(scope="module")
def server(tiny_model):
    with LLM(tiny_model, EngineOptions(device="cpu", dtype="float32")) as llm, serving(llm) as caller:
        yield caller
