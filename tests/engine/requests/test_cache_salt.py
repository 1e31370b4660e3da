"""A salt keeps a caller's prefixes from everyone else's, in pages and in recurrent snapshots."""

import pytest

from inferlab.engine import LLM, EngineOptions
from support.core import prompt_of
from support.models import write_hybrid_model, write_model
from support.serving import COMPLETIONS, serving

PROMPT = prompt_of(121)
GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module", params=[write_model, write_hybrid_model], ids=["attention", "recurrent"])
def llm(request, tmp_path_factory):
    model = request.param(tmp_path_factory.mktemp("model"))
    with LLM(model, EngineOptions(device="cpu", dtype="float32", cache_gb=0.01)) as llm:
        yield llm


@pytest.mark.parametrize("search", [{}, {"n": 2}, {"beam_width": 2}], ids=str)
def test_a_prefix_is_reused_only_under_its_own_salt_and_the_answer_is_the_same(llm, search):
    llm.reset_prefix_cache()
    body, salts = {"prompt": PROMPT, **GREEDY, **search}, ["a", "b", None, "a", "b", None]
    with serving(llm) as server:
        answers = [server.ok(COMPLETIONS, body | {"cache_salt": salt}) for salt in salts]
    assert [one["usage"]["prompt_tokens_details"]["cached_tokens"] for one in answers] == [0] * 3 + [112] * 3
    assert len({one["choices"][0]["text"] for one in answers}) == 1


def test_an_answer_is_cached_under_its_salt_too(llm):
    (first,) = llm.generate(PROMPT[:10], cache_salt="c", **GREEDY)
    turn = PROMPT[:10] + first.token_ids
    assert [llm.generate(turn, cache_salt=salt)[0].cached_tokens for salt in ("d", None, "c")] == [0, 0, 16]
