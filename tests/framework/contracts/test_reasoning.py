"""What is reasoning and what is the answer, in a text, in a stream and in a session's history."""

from dataclasses import dataclass

import pytest

from inferlab import Chat, Choice, Request, Session
from inferlab.plugins import ChatClient, Quality
from support.measuring import notes, run
from support.models import CHAT_TEMPLATE, generated_tokenizer
from support.scripted_server import DONE, ScriptedServer, delta, stream

WHOLE = object()


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>Rome?</think>\n\nParis", "Paris"),
        ("<think>Rome?</think>\n<think>Lyon?</think> Paris", "Paris"),
        ("<think>Rome?</think>It is <think>Lyon?</think>Paris", "It is Paris"),
        ("<think>Rome?</think>Paris\n<think>Or Lyon", "Paris\n"),
        ("Let me see.\n<think>Rome?</think>Paris", "Let me see.\nParis"),
        ("[THINK]Rome?[/THINK]Paris", "Paris"),
        ("<seed:think>Rome?</seed:think>Paris", "Paris"),
        ("◁think▷Rome?◁/think▷Paris", "Paris"),
        ("<|channel>thought\nRome?<channel|>Paris", "Paris"),
        ("\n<think>Rome, or", ""),
        ("[THINK]Rome, or", ""),
        ("Rome? No.\n</think>\n\nParis", "Paris"),
        ("Rome? No.</think>yes", "yes"),
        ("maybe Rome </think> Paris", "Paris"),
        ("Rome? No.\n</think>", ""),
        ("<think>A tag?</think>Write `</think>` or `<think>`.", "Write `</think>` or `<think>`."),
        ("Paris. Models end their reasoning with </think> and then answer.", WHOLE),
        ("It ends with </think>.", WHOLE),
        ("The closing tag is </think>", WHOLE),
        ("</think> is the closing tag", WHOLE),
        ("Write `</think>`\nthere", WHOLE),
        ('Split at "</think>" first', WHOLE),
        ("Wrap it in <think> and </think> tags", WHOLE),
        ("It opens with <think>, as a rule", WHOLE),
        ("Like this:\n```\n<think>a</think>\n```", WHOLE),
        (" Paris", WHOLE),
    ],
)
def test_the_answer_is_the_text_without_its_reasoning(text, answer):
    assert Choice(text).answer == (text if answer is WHOLE else answer)


@dataclass(frozen=True)
class Questions:
    count: int
    turns: int = 1

    def requests(self, context):
        for number in range(self.count):
            chat = Chat([{"role": "user", "content": str(number)}])
            yield Session([Request(chat, 8, reference="Paris", continues=n > 0) for n in range(self.turns)])


def asked(*answers, turns=1, **options):
    """Each answer is its chunks, 0.1 s apart, and then its finish reason."""

    async def script(request, body):
        *chunks, ending = answers[int(body["messages"][-1]["content"])]
        deltas = [delta(**chunk if isinstance(chunk, dict) else {"content": chunk}) for chunk in chunks]
        return await stream(request, *(p for each in deltas for p in (0.095, each)), delta(ending), DONE)

    with ScriptedServer(script=script, card={"owned_by": "vllm"}, virtual_time=True) as server:
        measured = run(
            server, Questions(len(answers), turns), ChatClient(), metrics={"q": Quality()}, **options
        )
    return measured, [body["messages"][1]["content"] for body in server.bodies if len(body["messages"]) > 1]


def waits_for_answer_ms(measured):
    return measured.metrics["mean_ttfo_ms"] - measured.metrics["mean_ttft_ms"]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its template opens the reasoning unless that is turned off, as those of Qwen's thinking models do."""
    tokenizer, folder = generated_tokenizer(512), tmp_path_factory.mktemp("thinker")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    opening = "{{ '<think>\n' }}{% if enable_thinking is false %}{{ '</think>\n' }}{% endif %}"
    tokenizer.chat_template = CHAT_TEMPLATE + opening
    tokenizer.save_pretrained(folder)
    return str(folder)


CUT = ("Is it", " Paris", "length")
THOUGHT = ("Is it", " Rome?", "</think>", "Paris", "stop")
NO_THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}


@pytest.mark.parametrize(
    "chunks",
    [
        ("[THINK]", "Rome", "[/THINK]", "Paris"),
        ("<think>Rome</think>", "\n", "<think>Lyon</think>", "Paris"),
    ],
)
def test_reasoning_in_tags_is_neither_timed_nor_scored_nor_sent_back(chunks):
    measured, sent_back = asked((*chunks, "stop"), turns=2)
    assert (measured.metrics["exact_match"], sent_back) == (1, ["Paris"])
    assert waits_for_answer_ms(measured) == pytest.approx(300)


@pytest.mark.parametrize("cut", [("<think>Is it", "length"), ({"reasoning": "Is it"}, "length"), CUT])
def test_a_turn_that_ends_while_reasoning_leaves_no_empty_message(cut, thinker):
    measured, sent_back = asked(cut, turns=3, tokenizer=thinker)
    assert (sent_back, measured.metrics["sessions_completed"]) == (["...", "..."], 1)


@pytest.mark.parametrize("ending", ["tool_calls", "stop", "length"])
@pytest.mark.parametrize(("said", "contains"), [("Let me look.", 0), ("Paris, but let me check.", 1)])
def test_a_tool_call_is_no_answer(ending, said, contains):
    parts = {"name": "search"}, {"arguments": '{"q": "is it'}, {"arguments": ' Paris"}'}
    measured, _ = asked((said, *({"tool_calls": [{"function": part}]} for part in parts), ending))
    assert measured.records[0].choices[0].text == said + 'search{"q": "is it Paris"}'
    assert measured.metrics["contains"] == contains


def test_a_turn_that_ends_while_reasoning_is_noted():
    assert "1 turns ended while reasoning" in notes(asked(("<think>Is it", "length"), turns=2)[0])


def test_the_template_shows_that_an_answer_was_cut_off_while_reasoning(thinker):
    measured, _ = asked(CUT, tokenizer=thinker)
    assert (measured.metrics["contains"], "mean_ttfo_ms" in measured.metrics) == (0, False)
    measured, _ = asked(CUT, tokenizer=thinker, request=NO_THINKING)
    assert (measured.metrics["contains"], waits_for_answer_ms(measured)) == (1, 0)


def test_the_template_decides_what_a_lone_closing_tag_is(thinker):
    measured, _ = asked(("maybe Rome ", "</think>", " paris", "stop"), tokenizer=thinker)
    assert (measured.metrics["exact_match"], waits_for_answer_ms(measured)) == (1, pytest.approx(200))
    measured, _ = asked(("Paris\n", "</think>", "\nA tag", "stop"), tokenizer=thinker, request=NO_THINKING)
    assert (measured.metrics["contains"], waits_for_answer_ms(measured)) == (1, 0)


def test_a_server_that_takes_the_reasoning_out_leaves_answers(thinker):
    measured, _ = asked(({"reasoning": "Rome?"}, "Paris", "length"), ("Paris", "stop"), tokenizer=thinker)
    assert measured.metrics["exact_match"] == 1


@pytest.mark.parametrize(("other", "contains"), [(THOUGHT, 0), (("Paris", "stop"), 1)])
def test_with_no_template_the_other_answers_show_it(other, contains):
    measured, _ = asked(CUT, other)
    assert [measured.scores[index]["contains"] for index in (0, 1)] == [contains, 1]
