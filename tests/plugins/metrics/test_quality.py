"""References, and the figures of quality and cost, against other implementations and arithmetic."""

import json
import random
from collections import Counter

import numpy as np
import pandas
import pytest
from sklearn.metrics import label_ranking_average_precision_score, ndcg_score, recall_score

from inferlab import Choice, ConfigError, DatasetContext, Handle, Record, Request, RequestOptions, Run
from inferlab.plugins import Cost, PromptsDataset, Quality

WORDS = [f"word{n}x" for n in range(12)]


def record(answers, references=(), **fields):
    request = Request("", 1, references=references)
    return Record(0, 1, [Choice(answer) for answer in answers], request=request, **fields)


def measured(metric, records, notes=None):
    return metric.measure(
        Run(records, RequestOptions(), Handle("m"), (notes if notes is not None else []).append)
    )


def rows(path, seed=0, **options):
    return PromptsDataset(str(path), **options).requests(DatasetContext(seed, None))


def chrf_by_its_paper(answer, reference):
    """Popović (2015): character n-grams up to 6 with no spaces, and recall counted twice."""
    answer, reference = answer.replace(" ", ""), reference.replace(" ", "")
    shares = []
    for n in range(1, 1 + min(6, len(answer), len(reference))):
        ours, theirs = (Counter(t[i : i + n] for i in range(len(t) - n + 1)) for t in (answer, reference))
        shares.append([(ours & theirs).total() / each.total() for each in (ours, theirs)])
    precision, recall = np.mean(shares, axis=0)
    return 100 * 5 * precision * recall / (4 * precision + recall) if recall else 0


def test_rankings_agree_with_scikit_learn():
    draw = random.Random(0)
    rankings = [draw.sample(WORDS, len(WORDS)) for _ in range(60)]
    references = [draw.sample(WORDS, draw.randint(1, 3)) for _ in rankings]
    found = measured(Quality(), list(map(record, rankings, references)))
    relevant = np.array([[word in each for word in WORDS] for each in references])
    ranks = np.array([[ranking.index(word) for word in WORDS] for ranking in rankings])
    for k in (1, 5, 10):
        assert found[f"ndcg_at_{k}"] == pytest.approx(ndcg_score(relevant, -ranks, k=k))
        assert found[f"recall_at_{k}"] == pytest.approx(recall_score(relevant, ranks < k, average="samples"))
    # With only the first right answer relevant, average precision is the reciprocal rank.
    first = ranks == np.where(relevant, ranks, 99).min(1, keepdims=True)
    assert found["mrr"] == pytest.approx(label_ranking_average_precision_score(first, -ranks))
    assert found["exact_match"] == pytest.approx(ndcg_score(relevant, -ranks, k=1))


def test_texts_agree_with_pandas_and_with_chrf_as_published():
    draw, words = random.Random(1), ["at", "Cat", "sat", "on", "upon", "MAT"]
    answers, references = (
        [" ".join(draw.choices(words, k=draw.randint(1, n))) for _ in range(80)] for n in (4, 2)
    )
    found = measured(
        Quality(), [record([f" {a.upper()}\n"], [r]) for a, r in zip(answers, references, strict=True)]
    )
    table = pandas.DataFrame({"answer": answers, "right": references}).map(str.lower)
    assert 0 < found["exact_match"] == (table.answer == table.right).mean()
    spaced = " " + table + " "
    assert found["contains"] == (np.char.find(list(spaced.answer), list(spaced.right)) >= 0).mean()
    assert found["contains"] < (np.char.find(list(table.answer), list(table.right)) >= 0).mean()
    assert found["chrf"] == pytest.approx(np.mean(list(map(chrf_by_its_paper, table.answer, table.right))))


def test_a_failed_request_scores_0_and_an_answer_counts_once():
    records = [
        record(["<think>no</think> Paris", " paris", "Rome"], ["Paris"]),
        record([], ["Rome"], error="503"),
    ]
    found = measured(Quality(k=2), records)
    shares = ["exact_match", "contains", "final_answer", "recall_at_2", "ndcg_at_2", "mrr"]
    assert found == dict.fromkeys(shares, 0.5) | {"chrf": 50}


def test_turns_that_a_failure_kept_from_being_sent_score_0():
    first, lost, cut = (
        Request("", 1, session=n, reference=right) for n, right in ((1, None), (1, "a"), (0, "a"))
    )
    records = [record(["a"], ["a"]), Record(0, 1, error="503", request=first)]
    run = Run(records, RequestOptions(), Handle("m"), print, unsent=[lost, cut])
    assert Quality().measure(run)["exact_match"] == 0.5


def test_a_reference_may_be_a_place_in_the_catalog():
    ranked = Record(0, 1, [Choice(item=4), Choice(item=0)], request=Request("", 1, reference="0"))
    found = measured(Quality(k=[1, 2], match="item"), [ranked])
    assert (found["recall_at_1"], found["recall_at_2"], found["mrr"]) == (0, 1, 0.5)


@pytest.mark.parametrize(
    ("name", "text", "references"),
    [
        ("a.jsonl", '{"prompt": "p", "Gold": ["x", 7, 8.0, null]}', ["x", "7", "8"]),
        ("a.jsonl", '{"prompt": "p", "gold": 0}', ["0"]),
        ("a.jsonl", '{"prompt": "p", "gold": "[1, 2]", "answer": "other"}', ["[1, 2]"]),
        ("a.csv", 'prompt,gold\np,"[""x"", ""y""]"', ["x", "y"]),
        ("a.csv", "prompt;gold\np;['x', 'y']", ["x", "y"]),
        ("a.csv", "prompt,gold\np,['x' \"y's\"]", ["x", "y's"]),
        ("a.csv", "prompt,gold\np,[citation needed]", ["[citation needed]"]),
    ],
)
def test_references_are_read_as_files_hold_them(tmp_path, name, text, references):
    (tmp_path / name).write_text(text)
    [request] = rows(tmp_path / name, reference_column="gold")
    assert (request.references, request.reference) == (references, references[0])


@pytest.mark.parametrize("rest", ["", ', "gold": " "', ', "gold": []', ', "gold": NaN', ', "gold": {"a": 1}'])
def test_a_row_with_no_reference_is_named(tmp_path, rest):
    (tmp_path / "a.jsonl").write_text('{"prompt": "p", "gold": "x"}\n{"prompt": "q"' + rest + "}")
    with pytest.raises(ConfigError, match="line 2, field 'gold'"):
        rows(tmp_path / "a.jsonl", reference_column="gold")


def test_a_rows_reference_is_for_its_last_turn(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"turns": ["one", "two"], "gold": "x"}')
    [session] = rows(tmp_path / "a.jsonl", reference_column="gold", sessions=True)
    assert [turn.references for turn in session.turns] == [[], ["x"]]


def test_a_shuffled_sample_is_seeded_and_keeps_each_rows_id_and_reference(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": f"p{n}", "gold": n}) for n in range(100)))
    first, again, other = (
        rows(path, seed, shuffle=True, num_prompts=10, reference_column="gold") for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len({request.id for request in first} - set(range(10))) > 5
    assert all(
        (request.prompt, request.reference) == (f"p{request.id}", str(request.id)) for request in first
    )


def test_cost_by_the_hour_and_by_tokens():
    done = Record(0, 1800, [Choice()], prompt_tokens=1000, cached_tokens=600, output_tokens=250)
    records = [done, done, Record(0, 1, error="503")]
    assert measured(Cost(usd_per_hour=2), records) == pytest.approx(
        {"usd_per_1k_requests": 500, "usd_per_million_output_tokens": 2000}
    )
    prices = {"usd_per_million_input": 2, "usd_per_million_output": 8}
    assert measured(Cost(**prices), records)["usd_per_1k_requests"] == pytest.approx(2 + 2)
    assert measured(Cost(**prices, usd_per_million_cached=0), records) == pytest.approx(
        {"usd_per_1k_requests": 0.8 + 2, "usd_per_million_output_tokens": 11.2}
    )
    notes = []
    assert measured(Cost(**prices), [done, Record(0, 1, [Choice()], prompt_tokens=5)], notes) == {}
    assert "could not be counted" in notes[0]


def test_tokens_are_billed_as_cached_and_as_written():
    done = Record(
        0, 1, [Choice()], prompt_tokens=1000, cached_tokens=600, output_tokens=0, cache_write_tokens=300
    )
    prices, notes = {"usd_per_million_input": 4, "usd_per_million_cached": 1, "usd_per_million_output": 8}, []
    found = measured(Cost(**prices, usd_per_million_cache_write=5), [done], notes)
    assert (found["usd_per_1k_requests"], notes) == (pytest.approx(0.4 + 0.6 + 1.5), [])
    assert measured(Cost(**prices), [done], notes)["usd_per_1k_requests"] == pytest.approx(1.6 + 0.6)
    assert "usd_per_million_cache_write" in notes[0]


@pytest.mark.parametrize(
    "prices", [{}, {"usd_per_million_input": 1}, {"usd_per_hour": 1, "usd_per_million_output": 1}]
)
def test_cost_needs_one_whole_price(prices):
    with pytest.raises(ConfigError, match="usd_per_hour"):
        Cost(**prices)
