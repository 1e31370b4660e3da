import gzip
import json
import math
import shutil

import numpy as np
import pytest
import tokenizers

from inferlab import Chat, ConfigError, DatasetContext, Tokenizer
from inferlab.plugins import PromptsDataset, RandomDataset, TimedTraceDataset
from support.models import SHARED_DATA, SMOLLM, SPECIAL_TOKENS
from support.sweeps import trace_preset

needs_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the public traces are not here")
HEADER = "timestamp,input_length,output_length\n"


@pytest.fixture
def context(tiny_model):
    return DatasetContext(0, Tokenizer(tiny_model))


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        data = text.encode() if isinstance(text, str) else text
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return str(tmp_path / name)

    return write


def trace(*rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    return "".join(json.dumps(dict(zip(keys, row, strict=False))) + "\n" for row in rows)


def shape(requests):
    return [(pytest.approx(r.arrival_s), len(r.prompt), r.output_len) for r in requests]


def shared_start(first, second):
    pairs = zip(first.prompt, second.prompt, strict=False)
    return next(
        (place for place, (a, b) in enumerate(pairs) if a != b), min(len(first.prompt), len(second.prompt))
    )


@pytest.mark.model
def test_random_lengths_are_those_of_vllm_bench_serve():
    # Recorded from vLLM 0.32's RandomDataset.
    dataset = RandomDataset(6, 100, 20, range_ratio={"input": 0.5, "output": 0.25})
    requests = list(dataset.requests(DatasetContext(12345, Tokenizer(SMOLLM))))
    assert [len(request.prompt) for request in requests] == [120, 72, 129, 81, 70, 130]
    assert [request.output_len for request in requests] == [22, 22, 25, 19, 24, 18]


def test_random_prompts_hold_the_start_token_and_no_other_special_one(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = tokenizers.processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    backend.post_processor = start
    backend.save(str(folder / "tokenizer.json"))
    requests = list(RandomDataset(20, 300).requests(DatasetContext(0, Tokenizer(str(folder)))))
    assert len(requests) == 20
    for request in requests:
        first, *rest = request.prompt
        assert (first, len(rest)) == (1, 299)
        assert min(rest) >= len(SPECIAL_TOKENS)


def test_more_random_prompts_than_tokens_share_only_their_prefix(context):
    requests = RandomDataset(3000, 20, prefix_len=10).requests(context)
    prompts = [tuple(request.prompt) for request in requests]
    assert len({prompt[:10] for prompt in prompts}) == 1
    assert len({prompt[:14] for prompt in prompts}) == 3000


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Hi, you\nwhat?"),
        ("a.txt.gz", "\ufeffHi, you\r\n\r\n  \r\nwhat?\r\n"),
        ("a.csv", 'id,prompt\n1,"Hi, you"\n2,what?\n'),
        ("a.CSV", "My prompts;\r\n;\r\nID; Prompt \r\n1;Hi, you\r\n;\r\n2;what?\r\n"),
        ("a.csv", "text\nHi, you\nwhat?\n"),
        ("a.tsv", "text\tid\nHi, you\t1\nwhat?\t2\n"),
        ("a.jsonl", '{"prompt": "Hi, you"}\n\n{"Text": "what?"}'),
        ("a.data", '{"turns": ["Hi, you", "more"]}\n{"turns": ["what?"]}'),
        ("a.json", '[\n {\n  "prompt": "Hi, you"\n },\n "what?"\n]\n'),
    ],
)
def test_every_layout_gives_the_same_prompts(write, context, name, text):
    assert [r.prompt for r in PromptsDataset(write(name, text)).requests(context)] == ["Hi, you", "what?"]


def test_a_conversation_is_sent_up_to_its_last_answer(write, context):
    said = [("system", "s"), ("user", "q1"), ("assistant", "a1"), ("user", "q2"), ("assistant", "a2")]
    messages = [{"role": role, "content": content} for role, content in said]
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    sharegpt = [{"from": speakers[role], "value": content} for role, content in said]
    rows = [
        {"messages": messages},
        {"conversations": []},
        {"conversations": sharegpt},
        {"mine": messages[:4]},
    ]
    path = write("a.json", json.dumps(rows[:3]))
    assert [r.prompt for r in PromptsDataset(path).requests(context)] == [Chat(messages[:4])] * 2
    [request] = PromptsDataset(write("b.json", json.dumps(rows[3:])), column="mine").requests(context)
    assert request.prompt == Chat(messages[:4])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": 7}', "a.jsonl, line 3, field 'prompt': it must be text"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": " "}', "line 2, field 'prompt': it is empty"),
        ("a.jsonl", '{"question": "a"}', "line 1, .* only question.*dataset.column"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "a', "a.jsonl: line 2 is not JSON"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "line 1, field 'prompt': .*surrogate"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1, field 'messages': each message"),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "line 1, .*not 'usr'"),
        ("a.json", '["a", "b"', "ends before its list"),
        ("a.csv", "question\na", "no header .*dataset.column"),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,a, b', "a.csv: line 4 has more cells"),
        ("a.csv", 'id,prompt\n1,"never closed\n2,b', "a.csv: line 2 is not a CSV row"),
        ("a.txt", "é".encode("utf-16"), "not UTF-8"),
        ("a.txt", "\n", "holds no prompt"),
    ],
)
def test_bad_prompts_are_refused_with_their_place(write, context, name, text, message):
    with pytest.raises(ConfigError, match=message):
        PromptsDataset(write(name, text)).requests(context)


def test_a_missing_file_is_named(context):
    with pytest.raises(ConfigError, match=r"cannot read nowhere\.txt: No such file"):
        PromptsDataset("nowhere.txt").requests(context)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.jsonl.gz", trace((1500, 1200, 3), (0, 7, 4))),
        ("t.csv", HEADER + '"1,001,500","1,200",3\n1000000,7.0,4'),
        ("t.csv", (HEADER + "1.001.500,1.200,3\n1000000,7,4").replace(",", ";")),
        ("t.jsonl", trace((1500.0, 1200.0, 3.0, [1.0, 2.0, 3.0]), ("0", "7", "4"))),
        (
            "t.csv",
            "\ufeffTitle\r\n\r\nTimestamp;Input Length;OUTPUT_LENGTH\r\n1500,5;1 200;3\r\n;;\r\n0,5;7;4\r\n",
        ),
        ("t.txt", HEADER + "2023-11-16 18:17:05.4799600,1200,3\n2023-11-16 18:17:03.9799600,7,4"),
        ("t.csv", HEADER + "2024-01-02T00:00:00.5Z,1200,3\n2024-01-02T00:59:59+01:00,7,4"),
        ("t.csv", HEADER + "13.01.2024 00:00:00.5,1200,3\n12.01.2024 23:59:59,7,4"),
        ("t.csv", HEADER + "1/13/2024 12:00:00.5 AM,1200,3\n1/12/2024 11:59:59 PM,7,4"),
        ("t.csv", HEADER + "01/02/2024 10:00:01.5,1200,3\n01/02/2024 10:00:00,7,4"),
        ("t.csv", HEADER + "2024/02/03 00:00:00.5,1200,3\n2 Feb 2024 23:59:59,7,4"),
    ],
)
def test_every_spelling_gives_the_same_trace(write, context, name, text):
    assert shape(TimedTraceDataset(write(name, text)).requests(context)) == [(1.5, 1200, 3), (0, 7, 4)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.jsonl", trace((0, 5, 1), (1, -5, 1)), "t.jsonl, line 2, field 'input_length': .* not -5"),
        ("t.jsonl", trace((0, 5, 1.5)), "line 1, field 'output_length'"),
        ("t.jsonl", trace((0, True, 1)), "line 1, field 'input_length'"),
        ("t.jsonl", trace((0, 10**12, 1)), "line 1, field 'input_length'"),
        ("t.jsonl", trace((0, 5, 1), (math.nan, 5, 1)), "line 2, field 'timestamp'"),
        ("t.jsonl", trace((0, 32, 1, [1, 2])), "line 1, field 'hash_ids': .*chunk_hash_size=512"),
        ("t.jsonl", trace((0, 32, 1, [1.5])), "line 1, field 'hash_ids'"),
        ("t.jsonl", '{"time": 0, "input_length": 5, "output_length": 1}', "dataset.label_timestamp"),
        ("t.csv", HEADER + "0,5,1\n\n1,5", "line 4, field 'output_length': .* not nothing"),
        ("t.csv", HEADER + "soon,5,1", "line 2, field 'timestamp'"),
        ("t.csv", HEADER + "n/a,5,1\n7,5,1", "line 2, field 'timestamp': .*n/a"),
        ("t.csv", HEADER + "01/02/2024 10:00,5,1\n02/02/2024 10:00,5,1", "day/month or month/day"),
        ("t.csv", HEADER.replace(",", ";") + "0;1.000;1", "thousands or decimals"),
        ("t.csv", HEADER, "holds no row"),
    ],
)
def test_bad_rows_are_refused_with_their_place(write, context, name, text, message):
    with pytest.raises(ConfigError, match=message):
        TimedTraceDataset(write(name, text)).requests(context)


@pytest.mark.parametrize(
    ("scale", "lengths", "shared"), [(1, [1200, 1100, 600], 1024), (0.1, [120, 110, 60], 102)]
)
@pytest.mark.model
def test_rows_share_as_many_tokens_as_their_hashes_say(write, scale, lengths, shared):
    big = 2**64 - 1
    path = write(
        "t.jsonl", trace((0, 1200, 9, [big, 7, 1]), (0, 1100, 9, [big, 7, 2]), (0, 600, 9, [big - 1, 7]))
    )
    requests = TimedTraceDataset(path, length_scale=scale).requests(DatasetContext(0, Tokenizer(SMOLLM)))
    assert [len(list(request.prompt)) for request in requests] == lengths
    assert (shared_start(*requests[:2]), shared_start(*requests[1:])) == (shared, 0)


def test_hashes_in_a_csv_cell_mean_the_same_as_in_json(write, context):
    rows = trace((1, 20, 1, [5, 6]), (3, 5, 1), (4, 20, 1, [5, 7]))
    as_json = trace_preset("bailian", write("t.jsonl", rows))
    cells = ',hash_ids\n1,20,1,"[5, 6]"\n3,5,1,\n4,20,1,[5 7]'
    as_csv = trace_preset("bailian", write("t.csv", HEADER.strip() + cells))
    first, second = ([(r.arrival_s, list(r.prompt)) for r in d.requests(context)] for d in (as_json, as_csv))
    assert first == second
    assert first[1][0] == 2
    assert shared_start(*as_csv.requests(context)[::2]) == 16


def test_rows_too_long_are_refused_skipped_or_cut(write, tiny_model):
    path = write("t.jsonl", trace((0, 200, 10), (1000, 90, 10), (2000, 20, 500)))
    told = []
    context = DatasetContext(0, Tokenizer(tiny_model), context_len=100, note=told.append)
    with pytest.raises(ConfigError, match=r"line 1, .*2 of 3 rows do not fit"):
        TimedTraceDataset(path).requests(context)
    assert shape(TimedTraceDataset(path, overflow="skip").requests(context)) == [(0, 90, 10)]
    cut = TimedTraceDataset(path, overflow="truncate", time_scale=0.5).requests(context)
    assert shape(cut) == [(0, 90, 10), (0.5, 90, 10), (1, 20, 80)]
    assert [message[:11] for message in told] == ["2 of 3 rows"] * 2


@needs_data
def test_the_public_files_give_their_published_totals(context):
    mooncake = trace_preset("mooncake", SHARED_DATA / "mooncake_conversation_trace.jsonl").requests(context)
    assert sum(len(request.prompt) for request in mooncake) == 144_793_823
    assert mooncake[-1].arrival_s == pytest.approx(3536.999)
    azure = trace_preset("azure", SHARED_DATA / "azure_code_trace.csv").requests(context)
    assert np.sum([(len(r.prompt), r.output_len) for r in azure], axis=0).tolist() == [18_059_974, 245_896]
    assert len(PromptsDataset(str(SHARED_DATA / "mt_bench_questions.jsonl")).requests(context)) == 80
    assert len(PromptsDataset(str(SHARED_DATA / "sharegpt_sample.json")).requests(context)) == 500
