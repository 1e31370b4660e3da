"""Against answers in the form that SGLang's source gives them."""

import pytest
from aiohttp import web

from inferlab import ConfigError
from inferlab.plugins import SglangClient
from support.measuring import Words, notes, reasons, run
from support.scripted_server import DONE, ScriptedServer, event, stream

FULL = {"type": "length", "length": 3}


def output(ids, tokens, ending=None, **meta):
    counts = {"prompt_tokens": 8, "cached_tokens": 0, "completion_tokens": tokens} if tokens else {}
    text = "".join(f" {each}" for each in ids)
    return {"text": text, "output_ids": ids, "meta_info": {"finish_reason": ending, **counts, **meta}}


def measured(answer, dataset=None, **options):
    """`answer` is JSON or, as a tuple, the pieces of a stream."""
    bodies = []

    async def generate(request):
        if request.path != "/generate":
            return web.Response(status=404)
        bodies.append(await request.json())
        return await stream(request, *answer) if isinstance(answer, tuple) else web.json_response(answer)

    with ScriptedServer(elsewhere=generate, virtual_time=True) as server:
        return run(server, dataset, SglangClient(), request=options), bodies


def test_beams_come_inside_the_best_one_with_their_scores():
    beams = [output([1, 2, 3], 6, FULL, sequence_score=-0.5), output([1, 2, 4], 0, FULL, sequence_score=-0.7)]
    answer = output([1, 2, 3], 6, FULL, sequence_score=-0.5, beam_results=beams)
    extra_body = {"sampling_params": {"top_k": 5}, "priority": 1}
    measurement, [body] = measured(answer, beam_width=8, beams_returned=2, extra_body=extra_body)
    sampling = {"max_new_tokens": 3, "temperature": 0, "ignore_eos": False, "n": 2, "beam_width": 8}
    assert body == {
        "input_ids": list(range(8)),
        "stream": False,
        "priority": 1,
        "sampling_params": sampling | {"top_k": 5},
    }
    row = measurement.records[0].row()
    assert (row["outputs"], row["scores"], row["output_tokens"]) == ([" 1 2 3", " 1 2 4"], [-0.5, -0.7], 6)
    assert reasons(measurement) == set()
    assert "beam search" not in notes(measurement)


def test_a_release_without_beams_is_caught():
    samples = [output([1, 2, 3], 3, FULL), output([1, 2, 3], 3, FULL)]
    measurement, _ = measured(samples, beam_width=2)
    assert measurement.records[0].output_tokens == 6
    assert reasons(measurement) == {"ignored_setting"}


@pytest.mark.parametrize("pieces", [([1], [1, 2], [1, 2, 3]), ([1], [2], [3])], ids=["whole", "incremental"])
def test_a_stream_is_timed_by_its_tokens(pieces):
    first, second, third = (
        event(output(ids, n, FULL if n == 3 else None)) for n, ids in enumerate(pieces, 1)
    )
    measurement, [body] = measured((0.1, first, 0.015, second, 0.015, third + DONE), Words())
    assert (body["text"], body["stream"]) == ("0 " * 40, True)
    assert measurement.records[0].choices[0].text == " 1 2 3"
    assert measurement.metrics["mean_ttft_ms"] == pytest.approx(100, abs=2)
    assert measurement.metrics["mean_tpot_ms"] == pytest.approx(20, abs=1)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((event(output([1], 1)),), "ended before"),
        ((event({"error": {"message": "too long"}}), DONE), "too long"),
        (output([], 0, {"type": "abort", "message": "needs --page-size 1"}), "needs --page-size 1"),
        ({"choices": []}, "not in the form"),
    ],
)
def test_a_broken_answer_fails_with_its_cause(answer, cause):
    assert cause in measured(answer)[0].records[0].error


def test_a_key_that_the_route_lacks_is_refused():
    with pytest.raises(ConfigError, match=r"Set request\.length_penalty=null"):
        measured({}, beam_width=2, length_penalty=0)
