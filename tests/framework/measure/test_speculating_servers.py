"""The prompts, figures and verdict for a server that speculates. Times are virtual, and so exact."""

import asyncio

import pytest

from inferlab.plugins import ChatClient, RandomDataset
from support.measuring import Ids, Words, notes, run
from support.scripted_server import DONE, ScriptedServer, event, stream, text, usage

DRAFTS = "vllm:spec_decode_num_drafts_total 0\nvllm:spec_decode_num_accepted_tokens_total 0\n"
PREFILL_S, STEP_S = 0.1, 0.004
WORDS = [" a", " remarkably", " long", " way"]


def drafting(**options):
    return ScriptedServer(**{"metrics": lambda server: DRAFTS, "virtual_time": True} | options)


def alarms(measured):
    return {finding.code for finding in measured.verdict.findings if finding.severity != "note"}


def in_steps(sizes, *, as_burst=False, is_buffered=False, words=WORDS, is_known=True, **options):
    """Measures an answer whose steps give `sizes` tokens, each step as one chunk or as a burst of them."""
    tokens = sum(sizes)

    async def script(request, body):
        response, held, said = await stream(request), b"", iter(words * tokens)
        for number, size in enumerate(sizes):
            await asyncio.sleep(STEP_S if number else PREFILL_S)
            step = [next(said) for _ in range(size)]
            held += b"".join(map(text, step)) if as_burst else text("".join(step))
            if not is_buffered:
                await response.write(held)
                held = b""
        await response.write(held + text("", "length") + event({"usage": usage(8, tokens)}) + DONE)
        return response

    with drafting(script=script, **{} if is_known else {"metrics": None}) as server:
        return run(server, Ids(output_len=tokens), request={"ignore_eos": True}, **options)


@pytest.mark.parametrize("as_burst", [False, True])
@pytest.mark.parametrize("sizes", [[1, 3, 1, 4, 2], [4, 4, 2, 3], [1, 3], [1, 64, 64], [17, 17]], ids=str)
def test_tpot_counts_the_tokens_after_the_first_step_and_itl_the_chunks(sizes, as_burst):
    measured = in_steps(sizes, as_burst=as_burst)
    decoding_ms, chunks = 1000 * STEP_S * (len(sizes) - 1), sum(sizes) if as_burst else len(sizes)
    true = {
        "mean_ttft_ms": 1000 * PREFILL_S,
        "mean_tpot_ms": decoding_ms / sum(sizes[1:]),
        "mean_itl_ms": decoding_ms / (chunks - 1),
        "tokens_per_chunk": sum(sizes) / chunks,
    }
    assert {name: measured.metrics[name] for name in true} == pytest.approx(true, rel=1e-4)
    assert (alarms(measured), "tokens_per_chunk" in measured.headline) == (set(), not as_burst)


def test_a_first_chunk_is_counted_in_a_script_with_no_spaces():
    assert in_steps([3, 2, 2], words=["天气"]).metrics["mean_tpot_ms"] == pytest.approx(2)


def test_long_chunks_are_steps_even_if_the_server_does_not_say_that_it_speculates():
    assert alarms(in_steps([1, 32, 32], is_known=False)) == set()


@pytest.mark.parametrize("as_burst", [False, True])
def test_an_answer_of_one_step_keeps_its_time_and_has_no_tpot(as_burst):
    measured = in_steps([6], as_burst=as_burst)
    assert (alarms(measured), measured.metrics["mean_ttft_ms"]) == (set(), pytest.approx(100))
    assert "mean_tpot_ms" not in measured.metrics
    assert "A proxy that buffers would look the same" in notes(measured)


@pytest.mark.parametrize("as_burst", [False, True])
def test_a_proxy_that_buffers_is_still_caught(as_burst):
    measured = in_steps([1, 5, 5, 5], as_burst=as_burst, is_buffered=True)
    assert (alarms(measured), "mean_ttft_ms" in measured.metrics) == ({"buffered"}, False)


def test_steps_of_special_tokens_are_no_false_usage():
    measured = in_steps([1, 16, 15], words=[" Yes", " sir", *[""] * 30])
    assert (alarms(measured), measured.metrics["total_output_tokens"]) == (set(), 32)
    assert measured.metrics["mean_tpot_ms"] == pytest.approx(8 / 31)


def test_unset_text_is_prose_and_ids_are_invalid(tiny_model):
    with drafting() as server:
        found = [
            alarms(run(server, RandomDataset(1, 40, 2, text=kind), tokenizer=tiny_model))
            for kind in (None, "prose", "ids")
        ]
    unset, prose, ids = (body["prompt"] for body in server.bodies)
    assert found == [set(), set(), {"random_ids"}]
    assert unset == prose != ids


def test_with_no_tokenizer_prose_is_sent_as_its_own_text(tmp_path, monkeypatch):
    monkeypatch.setattr("inferlab.contracts.tokenizer._fetch_once", lambda name: "there is none")
    (path := tmp_path / "tale.txt").write_text(tale := "The fox ran off, and the hen slept on. " * 5)
    with drafting() as server:
        measured = run(server, RandomDataset(1, 200, 2, text=str(path)), ChatClient())
    assert tale.strip() in server.bodies[0]["messages"][0]["content"]
    assert alarms(measured) == {"repeated_text"}


def test_a_server_is_not_asked_twice_for_an_answer_that_it_could_draft_from(tiny_model):
    sent_before = set()
    with drafting(ttft_s=0.1) as server:
        for _ in range(2):  # too few prompts to spare a round, so one is sent as a warm-up
            options = {"tokenizer": tiny_model, "sent_before": sent_before, "concurrency": 2, "warmups": 1}
            run(server, RandomDataset(8, 64, 2), **options)
        endings = [tuple(body["prompt"][-32:]) for body in server.bodies]
        first, second = (run(server, Words(2), sent_before=sent_before) for _ in range(2))
    assert len(set(endings)) == len(endings) == 2 * (1 + 2 + 8)
    assert ["2 of 2 prompts had been sent" in notes(each) for each in (first, second)] == [False, True]
