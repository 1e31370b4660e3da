"""What BLEU and chrF make of other scripts, several references, failures and cut answers."""

from importlib.util import find_spec

import pytest
from sacrebleu import corpus_bleu, corpus_chrf

from inferlab import Choice, ConfigError, Handle, Record, Request, RequestOptions, Run
from inferlab.plugins import Translation

CAT, DOG = "the cat sat on the mat", "a dog ran across the road"


def run_of(answers, references, finish_reason="stop"):
    """An answer of None is a request that failed."""
    records = [
        Record(
            0,
            1,
            [] if answer is None else [Choice(answer, finish_reason=finish_reason), Choice("second best")],
            error="HTTP 500" if answer is None else None,
            request=Request("", 8, references=own, id=number, session=number),
        )
        for number, (answer, own) in enumerate(zip(answers, references, strict=True))
    ]
    return Run(records[::-1], RequestOptions(), Handle("m"), print)


def test_several_references_and_the_options_reach_sacrebleu():
    answers, files = (
        ["The cat sat on a mat", "a dog ran over the road"],
        [[CAT, DOG], ["a cat on a mat", None]],
    )
    run = run_of(answers, [[CAT, "a cat on a mat"], [DOG]])
    assert Translation(lowercase=True, chrf_word_order=2).measure(run) == {
        "corpus_bleu": corpus_bleu(answers, files, lowercase=True).score,
        "corpus_chrf": corpus_chrf([each.lower() for each in answers], files, word_order=2).score,
    }


def test_a_failed_request_scores_no_more_than_a_wrong_answer_even_where_the_model_says_too_much():
    wordy, wrong, references = f"{CAT} and then it slept there all day long", "x y z q v w", [[CAT], [DOG]]
    failed, answered, empty = (
        Translation().measure(run_of([wordy, a], references)) for a in (None, wrong, "")
    )
    assert empty["corpus_bleu"] > answered["corpus_bleu"] == failed["corpus_bleu"]
    assert 0 < failed["corpus_chrf"] < min(answered["corpus_chrf"], empty["corpus_chrf"])


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("我们明天去看 NBA 的比赛。", "zh"),
        ("พรุ่งนี้เราจะไปทะเล", "char"),
        ("Sie zog im Mai nach 北京 um.", "13a"),
    ],
)
def test_the_tokenizer_follows_the_script_of_the_references(reference, tokenizer):
    run = run_of([reference[:-2]], [[reference]])
    assert f"|tok:{tokenizer}|" in Translation().score_corpus(run)["corpus_bleu"].signature
    expected = corpus_bleu([reference[:-2]], [[reference]], tokenize=tokenizer).score
    assert Translation().measure(run)["corpus_bleu"] == expected > 30


@pytest.mark.skipif(find_spec("MeCab") or find_spec("mecab_ko"), reason="the tokenizers are installed")
@pytest.mark.parametrize(
    ("reference", "extra"), [("明日は海に行きます。", "ja"), ("내일 바다에 갑니다.", "ko")]
)
def test_a_tokenizer_that_is_not_installed_is_named_before_any_load(reference, extra):
    requests = [Request("", 8, reference=reference)]
    with pytest.raises(ConfigError, match=rf"sacrebleu\[{extra}\].*tokenize=char"):
        Translation().expected_names(requests)
    assert Translation("char").expected_names(requests) == ["corpus_bleu", "corpus_chrf"]


def test_a_load_without_references_is_refused():
    with pytest.raises(ConfigError, match="id 7 has no reference"):
        Translation().expected_names([Request("a", 8, id=7)])


def test_answers_that_ran_into_the_output_length_get_a_warning():
    [finding] = Translation().check_run(run_of(["the cat", None], [[CAT], [DOG]], "length"), {})
    assert (finding.severity, finding.message[:19]) == ("warning", "1 of 1 translations")
    assert list(Translation().check_run(run_of([CAT], [[CAT]]), {})) == []
