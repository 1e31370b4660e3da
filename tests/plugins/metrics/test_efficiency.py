from dataclasses import replace

import pytest

from inferlab import Choice, Handle, Record, RequestOptions, Run
from inferlab.plugins.metrics.efficiency import Efficiency, Limits, Watched, roofline_s
from support.models import write_model

# SmolLM2-135M in bfloat16, on two cores that reach 832 GFLOP/s and 41 GB/s.
SMOLLM = Limits(832e9, 41e9, 106.2e6, 28.3e6, 30 * 576, 2, 30 * 2 * 192 * 2, 0, 832e9)


def record(prompt, output, width=1, sent_s=0.0, finished_s=1.0):
    return Record(sent_s, finished_s, [Choice()] * width, prompt, 0, width * output)


def measured(records, handle):
    notes = []
    with Efficiency().watch(handle) as watched:
        return Efficiency().measure(Run(records, RequestOptions(), handle, notes.append, watched)), notes


@pytest.mark.parametrize(("width", "seconds"), [(20, 1.48), (60, 3.30)])
def test_beams_are_bound_by_arithmetic(width, seconds):
    assert roofline_s([record(512, 32, width)] * 4, 4, SMOLLM) == pytest.approx(seconds, abs=0.01)


def test_greedy_requests_are_bound_by_reading_the_weights_once_a_step():
    weights_s, cache_s = 128 * 269e6 / 41e9, 127 * 192 * 23040 / 41e9
    assert roofline_s([record(128, 128)] * 2, 2, SMOLLM) == pytest.approx(weights_s + 2 * cache_s)
    assert roofline_s([record(128, 128)] * 2, 1, SMOLLM) == pytest.approx(2 * weights_s + 2 * cache_s)


def test_cached_tokens_are_no_work():
    expected = (2 * 106.2e6 * 1000 + 4 * 30 * 576 * (4000**2 - 3000**2) / 2) / 832e9
    assert roofline_s([replace(record(4000, 1), cached_tokens=3000)], 1, SMOLLM) == pytest.approx(expected)


def test_time_with_nothing_in_flight_is_not_held_against_the_engine():
    records = [record(512, 32, 20, *times) for times in [(0, 1), (0.5, 2), (10, 10.5), (10, 11)]]
    run = Run(records, RequestOptions(), Handle("model"), print, Watched(SMOLLM))
    assert Efficiency().measure(run)["efficiency"] == pytest.approx(1.48 / 3, abs=0.005)


def test_an_efficiency_over_one_is_flagged():
    notes = []
    Efficiency().measure(
        Run([record(512, 32, 60)] * 4, RequestOptions(), Handle("model"), notes.append, Watched(SMOLLM))
    )
    assert "over 1" in notes[0]


@pytest.mark.parametrize(
    "options",
    [RequestOptions(beam_width=1000, catalog="a"), RequestOptions(beam_width=1000, beams_returned=5)],
)
def test_where_answers_do_not_show_the_rows_that_ran_the_engine_must_count_them(options):
    def measure(counters):
        run = Run([record(1000, 3, 5)] * 2, options, Handle("model"), notes.append, Watched(SMOLLM, counters))
        return Efficiency().measure(run)

    notes = []
    operations = 2 * 106.2e6 * 1000 + 2 * 134.5e6 * 77 + 4 * 30 * 576 * (1000**2 / 2 + 77 * 1001.5)
    assert measure({"decode_rows": 2 * 77})["floor_s"] == pytest.approx(2 * operations / 832e9)
    assert measure({}) == {}
    assert notes == ["efficiency was not measured: the engine does not count the beams that it runs"]


@pytest.mark.model
def test_the_peaks_are_measured_and_the_sizes_are_the_models(tiny_model):
    numbers, notes = measured(
        [record(1000, 1)], Handle(tiny_model, facts={"device": "cpu", "dtype": "float32"})
    )
    layer_weights = 2 * (2 * 64 * 128 + 2 * 64 * 64 + 3 * 64 * 96)
    operations = 2 * layer_weights * 1000 + 4 * 2 * 128 * 1000**2 / 2
    assert numbers["floor_s"] == pytest.approx(operations / (numbers["peak_gflop_per_s"] * 1e9))
    assert notes == []


def test_an_engine_elsewhere_gets_a_note():
    numbers, notes = measured([record(9, 9)], Handle("model", url="http://server.invalid"))
    assert (numbers, notes) == ({}, ["efficiency was not measured: the engine is not on this machine"])


@pytest.mark.model
def test_an_unknown_architecture_gets_a_note(tmp_path):
    numbers, notes = measured([record(9, 9)], Handle(write_model(tmp_path, "gemma", with_weights=False)))
    assert numbers == {}
    assert "'gemma'" in notes[0]


def test_an_encoder_reads_a_source_once_and_each_of_its_tokens_meets_all_others():
    t5 = Limits(100e9, 1e15, 22e6, 16e6, 3072, 4, 24_576, 0, 100e9, 22e6, encoder_attention_width=3072)
    encoder = 2 * 22e6 * 40 + 4 * 3072 * 40 * 40
    decoder = 2 * 38e6 * (1 + 4 * 29) + 4 * 3072 * 4 * 29 * (40 + 15)
    assert roofline_s([record(40, 30, 4)], 1, t5) == pytest.approx((encoder + decoder) / 100e9)
    assert roofline_s([replace(record(40, 30, 4), cached_tokens=40)], 1, t5) == pytest.approx(decoder / 100e9)
