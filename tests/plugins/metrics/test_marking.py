"""Answers as models word them, each with the marks that a reader would give. The cases are model-labelled."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from inferlab import Choice, Record, Request, RequestOptions
from inferlab.plugins import Quality
from inferlab.plugins.metrics import formulas
from support.measuring import run
from support.models import SHARED_DATA
from support.scripted_server import ScriptedServer

SOLUTIONS = SHARED_DATA / "gsm8k_solutions.jsonl"
WORKED = "She sells 16 - 7 = <<16-7=9>>9 eggs.\nShe makes 9 * 2 = $<<9*2=18>>18.\n#### 18"


def scores(answers, references, **options):
    request = Request("", 1, references=references, options=RequestOptions(**options))
    return Quality().score_request(Record(0, 1, [Choice(answer) for answer in answers], request=request))


def marks(answer, reference):
    """`exact_match`, `contains` and `final_answer`, as in "011"."""
    given = scores([answer], [reference])
    return "".join(f"{given[name]:.0f}" for name in ("exact_match", "contains", "final_answer"))


def assert_marks(reference, **answers_by_marks):
    expected = {answer: name[1:] for name, answers in answers_by_marks.items() for answer in answers}
    assert {answer: marks(answer, reference) for answer in expected} == expected


def test_words_are_whole():
    assert_marks(
        "Paris",
        _111=["Paris.", "paris!", "**Paris**", '"Paris."', " PARIS\n", "*Paris*", "Paris。"],
        _011=["It is Paris, of course.", "Paris's", "The answer is Paris, not Rome.", "首都是Paris。"],
        _010=["Paris is large. The answer is Rome."],
        _000=["Parisian", "comparison", "It is not Paris.", "It isn't Paris", "", "."],
    )
    assert_marks("correct", _000=["incorrect", "That is not correct."], _011=["That is correct."])
    assert_marks("New York", _111=["new  york"], _011=["In New\nYork."], _000=["New Yorker", "York"])
    assert_marks("the Eiffel Tower", _111=["Eiffel Tower", "The Eiffel-Tower."], _000=["the tower"])
    assert_marks("C++", _111=["c++."], _000=["C", "C#"])
    assert_marks("café", _111=["Cafe\u0301"], _000=["caf", "cafés"])
    assert_marks("St. Louis", _011=["The answer is St. Louis."])
    assert_marks("Apollo 11", _011=["It was Apollo 11."], _000=["Gemini 11", "Apollo 110"])
    assert_marks("भारत", _011=["यह भारत है।"], _000=["भारतीय"])
    assert_marks("?", _111=["?"], _000=["!", ""])


def test_text_without_spaces_is_searched_by_its_characters():
    assert_marks("北京", _111=["北京。"], _011=["中国的首都是北京。", "答案是北京"], _000=["南京"])
    assert_marks("東京", _011=["日本の首都は東京です。"])
    assert_marks("서울", _011=["수도는 서울입니다."])
    assert_marks("18", _011=["答案是18。", "一共有18个", "答案\uff1a\uff11\uff18"], _000=["有180个", "是-18"])


def test_numbers_are_whole_and_count_by_value():
    assert_marks("4", _000=["142", "4.5", "0.4", "1/4", "4,000", "B4", "4:30", "1.4.2", "4 million", "forty"])
    assert_marks("4", _111=["4.0", "4.", "Four.", "8/2"], _011=["It has four legs.", "4kg", "a 4-year-old"])
    assert_marks("18", _000=["-18", "\u221218", "-$18", "$-18", "negative 18"], _011=["- 18", "20-2=18"])
    assert_marks("-18", _111=["\u221218", "-$18", "-18.0", "**-18**"], _000=["18", "20-18"])
    assert_marks("29", _111=["29.00", "$29", "29 €", "29%", "29 dollars", "$29$", r"\(29\)", r"\$29.00"])
    assert_marks(
        "70000", _111=["70,000", "$70,000.00", "70\u202f000", "70{,}000", "7e4", "70 thousand", "7万"]
    )
    assert_marks("70000", _000=["70", "170,000", "70,0001", "7,0000"])
    assert_marks("0.5", _111=["1/2", ".5", "50%", "½", r"\frac{1}{2}", "0.50"], _000=["5", "5%", "0.51"])
    assert_marks("1.5", _111=["1 1/2", "1½", "3/2", r"1\frac{1}{2}"])
    assert_marks("50%", _111=["50 percent", "50", "0.5", r"50\%"], _000=["0.5%", "$50"])
    assert_marks("$5", _111=["5 dollars", "5"], _000=["€5"])
    assert_marks("5 km", _111=["5km"], _011=["It is 5 km away."], _001=["The answer is 5."], _000=["5 kg"])
    assert_marks("1", _111=["One."], _011=["The answer is 1"], _000=["No one knows."])
    assert_marks("eight", _111=["8", "Eight"], _000=["eighty", "eight hundred"])
    assert_marks("02134", _111=["02134"], _000=["2134"])
    assert_marks("2024-01-05", _011=["On 2024-01-05."], _000=["2024-05-01"])
    assert_marks("0.0000001", _000=["0.0000002"])
    assert_marks("3", _000=["9" * 5000, "1e999999999", "0/0"])


def test_a_one_letter_reference_is_a_choice():
    assert_marks(
        "B",
        _111=["B", "b", "(B)", "B)", "B.", "**B**", "[B]", r"\boxed{B}"],
        _011=[
            *(
                "Answer: B",
                "answer: b",
                "Option B",
                "B) Paris",
                "B. Vitamin A",
                "(b) Paris",
                "答案是B",
                "选B。",
            ),
            *("A tricky one, but I think B.", "The answer is (B) because A is wrong.", "B, not A"),
            *("A is wrong. B is correct.", "A) no\nB) yes\n\n**Answer:** B", r"So: $\boxed{\text{B}}$"),
            *("Answer: B) The cell's nucleus holds vitamin A", '{"answer": "B"}', "<answer>B</answer>"),
        ],
        _000=["A", "Bob", "A or B", "Answer: A or B", "Not B. Answer: C", "B12", "A) x\nB) y\nC) z"],
    )
    assert_marks(
        "A",
        _011=["The answer is A.", "A is correct", "A) A dog", "I would pick A", "Answer: A"],
        _000=[
            "Answer: B",
            "A dog would say B",
            "A good question.",
            "It is a dog",
            "The answer is a dog",
            "U.S.A.",
        ],
    )
    assert_marks("I", _011=["Answer: I"], _000=["I do not know.", "I'm not sure"])
    assert_marks("(C)", _111=["C"], _011=["It is vitamin C."], _000=["20 °C", "C++"])


def test_yes_and_no_are_verdicts():
    assert_marks(
        "no",
        _111=["No.", "**No**"],
        _011=["No, it is not.", "No it isn't", "I would say no.", "Yes? Well, the answer is no.", "False"],
        _000=["I do not know.", "I have no idea.", "No one knows", "Yes, no doubt.", "Yes or no", "Nobody"],
    )
    assert_marks("yes", _011=["Yes, and there is no other.", "Answer: yes"], _000=["eyes", "No, not yes."])
    assert_marks("True", _111=["true."], _011=["That is true", "Yes"], _000=["That is not true", "untrue"])


def test_the_final_answer_is_the_marked_one_or_else_the_last_number():
    assert_marks(
        "18",
        _011=[
            *(
                "9 * 2 = 18\n#### 18\nThat took 3 steps",
                r"So \boxed{18} for 9 eggs",
                "16 - 7 = 9, 9 * 2 = 18.",
            ),
            *("The answer is 18, as 9 times 2.", "The answer is **$18** a day for 9 eggs."),
            *(
                "The answer is 16. Wait, the answer is 18.",
                "The final answer is 9 * 2 = 18. It took 3 steps.",
            ),
            *("#### 1. Count\n9 eggs\n#### Step 2\nShe makes 18", "She makes **$18** for 9 eggs."),
            *("**Final Answer:**\n\n18 dollars for 9 eggs", "Answer: 16 eggs are laid a day. She makes 18."),
            *("#### 18\n\nQuestion: And 3 + 4?\n#### 7", "It makes 18. I hope the answer is clear."),
            *(
                r"\boxed{18 \text{ eggs}}",
                r"\boxed{x = 18}",
                "Answer: 18. That is 9 times 2",
                "#### 18.\nBy 2",
            ),
        ],
        _010=[
            "18 - 2 = 16",
            "9 * 2 = 18\n#### 20",
            r"18? \boxed{20}",
            "The answer is 18 or 19.",
            r"\boxed{18, 3}",
        ],
        _000=["The answer is not 18.", "I cannot tell."],
    )


def test_a_worked_reference_stands_for_its_result():
    assert_marks(
        WORKED, _111=["18", "9 * 2 = 18\n#### 18", "She makes $18.00."], _010=["18 + 2 = 20"], _000=["9"]
    )
    assert_marks(r"Adding up gives $\boxed{7}$.", _111=["The answer is 7"], _000=["8"])
    assert_marks("She makes 18 dollars every day.", _001=["#### 18"], _000=["#### 19"])


def test_formulas_count_by_their_meaning():
    assert_marks(
        r"\frac{1}{\sqrt{2}}", _001=[r"So \boxed{\frac{\sqrt2}{2}}"], _000=[r"\boxed{\sqrt{2}}", "2"]
    )
    assert_marks(r"Thus $\boxed{x^2+1}$.", _111=[r"The answer is $1 + x^2$."], _000=[r"\boxed{x^2-1}"])
    assert_marks("8", _001=[r"\boxed{2^3}"], _010=[r"\boxed{8\sqrt{3}}", r"\boxed{8\pi}", r"\boxed{x+8}"])
    assert_marks("5", _011=[r"\boxed{5 \text{ cm}^2}"], _010=[r"\boxed{5x}"], _000=["5²"])
    assert_marks("2", _010=["The answer is 2^10", "The answer is 2 + 15"])
    assert_marks("1024", _001=["The answer is 2^{10}."])


def test_a_formula_that_cannot_be_worked_out_is_given_up_on_any_thread(monkeypatch):
    monkeypatch.setattr(formulas, "TIMEOUT_S", 2)
    with ThreadPoolExecutor() as other_thread:
        given = other_thread.map(marks, [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{2^4}"], ["16", "16"])
        assert list(given) == ["000", "001"]


def test_numbers_may_be_in_shorthand():
    assert_marks("70000", _111=["70k", "$70K"], _011=["He made $70k."], _000=["70 km", "70kg"])
    assert_marks("70", _000=["$70k", "$70M"], _011=["70 K", "70K", "70m"])
    assert_marks("1500000", _111=["$1.5M", "1.5 x 10^6", r"1.5\times10^{6}"], _000=["1.5m"])
    assert_marks("2000", _000=["2k+1"])


def test_what_is_denied_is_not_given():
    assert_marks("cat", _000=["It is not a cat.", "That isn't the cat"], _011=["Not a dog but a cat"])
    assert_marks("toxic", _000=["non-toxic", "not_toxic"])
    assert_marks("not_entailment", _111=["Not entailment."], _000=["entailment"])


def test_a_marked_answer_ends_with_its_clause():
    assert_marks("18", _011=["The answer is $18, 2 more than before."], _010=["The answer is 18, 19 and 20"])
    assert_marks("B", _011=['{"answer": "B", "why": "A is off"}'])
    assert_marks("18", _011=["<answer>" * 9000 + "18</answer>"])


@pytest.mark.parametrize(
    "call",
    [
        'search({"q": "is it Paris"})',
        '<tool_call>\n{"name": "search", "arguments": {"q": "Paris"}}\n</tool_call>',
        '[search(q="Paris")]',
        '[TOOL_CALLS]search[ARGS]{"q": "Paris"}',
        '{"name": "search", "parameters": {"q": "Paris"}}',
    ],
)
def test_a_tool_call_that_the_server_left_as_text_is_no_answer(call):
    assert (marks(call, "Paris"), marks(call, call)) == ("000", "111")


def test_each_answer_of_a_ranking_finds_one_reference():
    assert scores(["Rome", "Paris."], ["Paris"])["mrr"] == 0.5
    assert scores(["1.10", "2"], ["1.1", "1.10"])["recall_at_5"] == 0.5


@pytest.mark.parametrize(("answer", "reference"), [("1.10", "1.1"), ("Yahoo!", "Yahoo"), ("us", "US")])
def test_two_items_of_a_catalog_are_never_one(answer, reference, tmp_path):
    (path := tmp_path / "items.json").write_text(json.dumps([f" {answer}", f" {reference}", " Rome"]))
    given = scores([f" {answer}", " Rome"], [reference], choices_path=str(path))
    assert {value for name, value in given.items() if name != "chrf"} == {0}
    assert scores([f" {answer}", f" {reference}"], [reference], catalog="loaded")["mrr"] == 0.5
    assert scores([" Rome"], ["rome"], choices_path=str(path))["exact_match"] == 1


@pytest.mark.parametrize(
    ("reference", "headline"),
    [
        (WORKED, ["final_answer"]),
        ("18", ["final_answer", "exact_match"]),
        ("B", ["final_answer", "exact_match"]),
        ("Paris", ["exact_match", "chrf"]),
        ("Sie verdient an jedem Tag 18 Dollar.", ["exact_match", "chrf"]),
    ],
)
def test_the_table_shows_the_figure_that_fits_the_references(reference, headline):
    dataset = SimpleNamespace(requests=lambda context: [Request("How much?", 2, reference=reference)])
    with ScriptedServer() as server:
        measured = run(server, dataset, metrics={"quality": Quality()})
    assert [name for name in measured.headline if name in measured.scores[0]] == [*headline, "recall_at_10"]


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="needs GSM8K's solutions")
def test_gsm8k_is_marked_as_its_authors_marked_it():
    rows = [json.loads(line) for line in SOLUTIONS.read_text().splitlines()]
    right = [row["is_correct"] for row in rows]
    as_published = [marks(row["solution"], row["answer"]) for row in rows]
    as_numbers = [marks(row["solution"], row["answer"].rpartition("####")[2]) for row in rows]
    assert sum(right) / len(right) == 0.55
    assert [each[2] == "1" for each in as_published] == [each[2] == "1" for each in as_numbers] == right
    assert [each[0] == "1" for each in as_published] == right
