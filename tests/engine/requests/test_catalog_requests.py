"""Catalogs as a caller meets them: files, names, inline lists, and what the answers carry."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferlab.engine import LLM, EngineOptions, RequestError, SetupError, read_catalog
from inferlab.engine.requests import catalogs
from support.core import Reference
from support.models import END_ID
from support.serving import CHAT, COMPLETIONS, serving, text_of

ITEMS = [" red", " red wine", "Grüße", " a b c d e f g h i j k l m n o p q r s t"]
AS_JSON = json.dumps(ITEMS)
FILES = {
    "list.json": AS_JSON,
    "LIST.JSON": "\ufeff" + json.dumps(ITEMS, indent=2, ensure_ascii=False),
    "json.txt": AS_JSON,
    "object.json": json.dumps({f"sku-{9 - index}": item for index, item in enumerate(ITEMS)}),
    "lines.jsonl": "\n\n".join(map(json.dumps, ITEMS)) + "\n",
    "lines.txt": "\n".join(ITEMS),
    "spaces.txt": " \t\n".join(ITEMS),
    "windows.txt": "\ufeff" + "\r\n".join(ITEMS) + "\r\n \r\n\r\n",
    "lines.txt.gz": gzip.compress("\n".join(ITEMS).encode()),
}
BAD_FILES = [
    ("empty.txt", "\n", "no items"),
    ("empty.json", "[]", "no items"),
    ("cut.json", '["a",\n"b"', "line 2 is not JSON"),
    ("cut.jsonl", '"a"\n\n"b', "line 3 is not JSON"),
    ("number.json", "7", "a list of items"),
    ("label2id.json", '{"yes": 0, "no": 1}', r"item 0 \(0\) must be text"),
    ("wrapped.json", '{"name": "x", "labels": ["yes", "no"]}', "'labels' could hold all items"),
    ("hole.json", '["a", null]', r"item 1 \(None\)"),
    ("table.csv", "id,label\n1,yes\n", "which cells"),
    ("latin.txt", "Grüße".encode("latin-1"), "not UTF-8"),
    ("wide.txt", "yes\nno".encode("utf-16-le"), "not UTF-8"),
    ("plain.gz", "yes", "gzipped"),
]


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


@pytest.fixture(scope="module", params=["builtin", "transformers"])
def llm(request, tiny_model, tmp_path_factory):
    named = {"drinks": written(tmp_path_factory.mktemp("c") / "items.json", AS_JSON), "ids": "random:5000x3"}
    with LLM(tiny_model, EngineOptions(dtype="float32", catalogs=named), core=request.param) as llm:
        yield llm


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_items_however_it_was_saved(tmp_path, name):
    assert read_catalog(written(tmp_path / name, FILES[name])) == ITEMS


@pytest.mark.parametrize(("name", "content", "cause"), BAD_FILES, ids=[case[0] for case in BAD_FILES])
def test_a_file_that_holds_no_catalog_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(SetupError, match=f"{name}.*{cause}"):
        read_catalog(written(tmp_path / name, content))


def test_a_catalog_that_is_missing_or_does_not_suit_the_model_stops_the_start(tiny_model, tmp_path):
    with pytest.raises(SetupError, match=r"typo\.json is no file"):
        LLM("a model that is never looked for", EngineOptions(catalogs={"a": "typo.json"}))
    path = written(tmp_path / "ids.json", "[[5], [6, 600]]")
    with pytest.raises(SetupError, match=r"ids\.json .* item 1 \(\[6, 600\]\) holds id 600"):
        LLM(tiny_model, EngineOptions(catalogs={"a": path}))


def test_a_named_catalog_answers_as_its_list_does_and_every_item_fits_unless_told(llm):
    named = llm.generate("a b", catalog="drinks", beam_width=1000, n=10)
    assert sorted(beam.item for beam in named) == [0, 1, 2, 3]
    assert [beam.text for beam in named] == [ITEMS[beam.item] for beam in named]
    inline = llm.generate("a b", structured_outputs={"choice": ITEMS}, beam_width=1000, n=10)
    assert [(beam.item, beam.score) for beam in inline] == [(b.item, pytest.approx(b.score)) for b in named]
    short = llm.generate("a b", catalog="drinks", beam_width=1000, n=10, max_tokens=16)
    assert [beam.item for beam in short] == [beam.item for beam in named if beam.item != 3]


@pytest.mark.parametrize("catalog", [{"catalog": "drinks"}, {"structured_outputs": {"choice": ITEMS}}])
def test_items_rank_by_their_probability_unless_a_length_penalty_is_set(llm, tiny_model, catalog):
    prompt, reference = [303], Reference(tiny_model)
    items = [llm.tokenize(prompt=item) for item in ITEMS]
    sums = [reference.sum_of(prompt, [*ids, END_ID]) for ids in items]
    means = [total / (1 + len(ids)) for total, ids in zip(sums, items, strict=True)]

    def ranked(scores):
        best_first = sorted(enumerate(scores), key=lambda pair: -pair[1])
        return [(item, pytest.approx(score, abs=1e-3)) for item, score in best_first]

    body = {"prompt": prompt, "beam_width": 4, "n": 4, **catalog}
    assert [item for item, _ in ranked(sums)] != [item for item, _ in ranked(means)]
    assert [(beam.item, beam.score) for beam in llm.generate(**body)] == ranked(sums)
    assert [(beam.item, beam.score) for beam in llm.generate(**body, length_penalty=1)] == ranked(means)
    with serving(llm) as server:
        choices = server.ok(COMPLETIONS, body | {"length_penalty": None})["choices"]
    assert [(choice["item"], choice["score"]) for choice in choices] == ranked(sums)


def test_a_search_with_no_catalog_still_divides_by_its_length(llm):
    fields = {"beam_width": 2, "max_tokens": 3, "ignore_eos": True, "structured_outputs": {"choice": None}}
    (default,), (summed,) = (llm.generate([300], **fields, length_penalty=one) for one in (None, 0))
    assert default.score == pytest.approx(summed.score / 4)


def test_text_ids_and_token_names_are_the_same_item_and_the_first_counts(llm):
    ids = llm.tokenize(prompt=" a b")
    for items in ([" a b", ids, ["Ġa", "Ġb"]], [["Ġa", "Ġb"], " a b"]):
        (beam,) = llm.generate("a", structured_outputs={"choice": items}, beam_width=3, n=3)
        assert (beam.item, beam.text, beam.token_ids) == (0, " a b", ids)


def test_a_synthetic_catalog_fills_a_wide_search(llm):
    beams = llm.generate("a b", catalog="ids", beam_width=200, n=200, ignore_eos=True)
    assert len({beam.item for beam in beams}) == len({tuple(beam.token_ids) for beam in beams}) == 200
    assert {len(beam.token_ids) for beam in beams} == {3}


def test_over_http_beams_carry_their_score_and_items_their_index(llm):
    chat = {"messages": [{"role": "user", "content": "a"}], "catalog": "drinks"}
    with serving(llm) as server:
        assert server.ok("/v1/models")["data"][0]["catalogs"] == {"drinks": 4, "ids": 5000}
        (free,) = server.ok(COMPLETIONS, {"prompt": "a", "beam_width": 4})["choices"]
        beams = server.ok(CHAT, {**chat, "beam_width": 4, "n": 2})["choices"]
        *deltas, last = (event["choices"][0] for event in server.stream(CHAT, {**chat, "temperature": 1}))
    best = llm.generate("a", use_beam_search=True, n=4)[0]
    assert (free["text"], free["score"], "item" in free) == (best.text, pytest.approx(best.score), False)
    expected = llm.chat(**chat, beam_width=4, n=2)
    assert [(one["item"], one["score"]) for one in beams] == [
        (b.item, pytest.approx(b.score)) for b in expected
    ]
    assert "".join(map(text_of, [*deltas, last])) == ITEMS[last["item"]]
    assert not any("item" in delta or "score" in delta for delta in deltas)


def test_half_a_character_is_refused_by_its_item(llm):
    for item in ("\ud800", ["a", "\ud800"]):
        with pytest.raises(RequestError, match=r"item 1 .* is not valid Unicode"):
            llm.generate("a", structured_outputs={"choice": ["a", item]})


def test_a_list_is_built_once_beside_other_requests_and_few_are_kept(llm, monkeypatch):
    build, built, go_on = catalogs.trie_of, [], threading.Event()

    def slow_build(items, *more):
        built.append(items[0])
        assert items[0] != "slow" or go_on.wait(600)
        return build(items, *more)

    def ask(*items):
        return llm.generate("a", structured_outputs={"choice": list(items)})[0].text

    monkeypatch.setattr(catalogs, "trie_of", slow_build)
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(ask, "slow") for _ in range(4)]
        assert ask("quick") == "quick"
        go_on.set()
        assert [one.result() for one in waiting] == ["slow"] * 4
    assert (ask("slow"), sorted(built)) == ("slow", ["quick", "slow"])

    monkeypatch.setattr(catalogs, "KEPT_BYTES", 200)  # two of these tries
    ask("other"), ask("slow"), ask("quick")
    assert built[2:] == ["other", "quick"]
