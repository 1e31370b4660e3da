"""Line N of one file stays with line N of the other, however the two were saved."""

import pytest

from inferlab import ConfigError, DatasetContext
from inferlab.measure.stand_in import StandInTokenizer
from inferlab.plugins import ParallelDataset


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def requests(source, *references, context=None, **options):
        names = [f"de{number}.txt" for number in range(len(references))]
        for name, text in zip(["en.txt", *names], [source, *references], strict=True):
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        context = DatasetContext(0, StandInTokenizer(), **context or {})
        return ParallelDataset("en.txt", names, **options).requests(context)

    return requests


@pytest.mark.parametrize(
    "source", ["one\ntwo", "one\ntwo\n\n \n", "\ufeffone \r\ntwo\r\n", "one\rtwo\r", "one\r\r\ntwo\r\r\n"]
)
def test_line_ends_and_a_byte_order_mark_change_nothing(read, source):
    requests = read(source, "eins\nzwei\n", template=r"{{German}}:\n{source}")
    pairs = [(each.prompt, each.reference) for each in requests]
    assert pairs == [("{German}:\none", "eins"), ("{German}:\ntwo", "zwei")]


@pytest.mark.parametrize(
    "line", [*(f"a{mark}b" for mark in "\u2028\u2029\x85\x0b\x0c\r"), '"a, b"', '{"a": 1}']
)
def test_a_line_is_sent_as_it_stands(read, line):
    requests = read(f"{line}\ntwo\n", "eins\nzwei\n")
    assert [(each.prompt, each.reference) for each in requests] == [(line, "eins"), ("two", "zwei")]


def test_a_line_that_is_empty_in_every_file_is_left_out_and_ids_stay_line_numbers(read):
    notes = []
    requests = read("one\n\nthree", "eins\n \ndrei", "\n\n3", context={"note": notes.append})
    assert [(each.id, each.references) for each in requests] == [(1, ["eins", ""]), (3, ["drei", "3"])]
    assert notes == ["1 line, from line 2 on: left out, as empty in every file"]


def test_shuffled_lines_keep_their_translations(read):
    numbers = "\n".join(map(str, range(1, 21)))
    requests = read(numbers, numbers, shuffle=True, num_prompts=5)
    assert all(each.prompt == each.reference == str(each.id) for each in requests)
    assert [each.id for each in requests] != [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("source", "reference", "options", "message"),
    [
        ("a\nb\nc\n", "x\ny\n", {"num_prompts": 1}, "en.txt has 3 lines and de0.txt has 2"),
        ("a\n\nb\nc", "x\ny\n\nz", {}, "en.txt, line 2: it is empty, and that of de0.txt is not"),
        ("a\nb\nc", "x\n\nz", {}, "de0.txt, line 2: it is empty, and that of en.txt is not"),
        ("\n", "", {}, "en.txt holds no text"),
        ("a", "größer".encode("cp1252"), {}, "dataset.reference_path: cannot read de0.txt: it is not UTF-8"),
        ("a", "x", {"template": "{text}"}, "dataset.template must hold {source}"),
    ],
)
def test_bad_input_is_refused_with_its_place(read, source, reference, options, message):
    with pytest.raises(ConfigError) as refusal:
        read(source, reference, **options)
    assert message in str(refusal.value)


def test_the_default_length_has_a_token_for_each_byte_as_far_as_a_shared_context_allows(read):
    def lengths(**context):
        return [each.output_len for each in read("a\nb", f"x\n{'ü' * 200}", context=context)]

    assert lengths() == lengths(context_len=512, encoder_decoder=True) == [128, 400]
    assert lengths(context_len=512) == [128, 256]
