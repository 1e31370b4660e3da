"""What a sweep sends where some of its servers speculate, and what it measures again."""

from pathlib import Path

import pytest

from inferlab.cli import run
from inferlab.results.compare import compare
from inferlab.sweep.point_runner import PointRunner
from support.scripted_server import ScriptedServer
from support.sweeps import read_results

pytestmark = pytest.mark.usefixtures("compose_once")

DRAFTS = "vllm:spec_decode_num_drafts_total 0\nvllm:spec_decode_num_accepted_tokens_total 0\n"
SMALL = ["dataset.num_prompts=2", "dataset.input_len=12", "dataset.output_len=1", "load.concurrency=1"]
SMALL += ["load.warmups=0", "engine=remote", "output_dir=out", "tracking.uri=null"]


@pytest.fixture
def drafting():
    with ScriptedServer(metrics=lambda server: DRAFTS) as running:
        yield running


@pytest.fixture
def sweep(tiny_model):
    def sweep(servers, *overrides, status=0):
        """Gives each result's `dataset.text`."""
        urls = ",".join(server.url for server in servers)
        assert run([*SMALL, f"tokenizer={tiny_model}", f"engine.url={urls}", *overrides]) == status
        return [result["config"]["dataset"]["text"] for result in read_results("out")]

    return sweep


def prompts(server):
    return [body["prompt"] for body in server.bodies]


def test_points_that_came_before_the_server_that_speculates_get_its_prompts_too(
    sweep, server, drafting, capsys
):
    assert sweep([server, drafting]) == ["prose", "prose"]
    assert prompts(server)[2:] == prompts(drafting) != prompts(server)[:2]
    assert "Measuring again, as a server of this run speculates" in capsys.readouterr().err
    assert sweep([server, drafting], "repeats=2") == ["prose"] * 4
    assert (len(server.bodies), len(drafting.bodies)) == (6, 4)


def test_a_sweep_that_is_cut_short_shows_no_point_with_other_prompts(sweep, server, drafting, monkeypatch):
    measure = PointRunner._measure

    def measure_until_drafted(*arguments, **options):
        if drafting.bodies:
            raise KeyboardInterrupt
        return measure(*arguments, **options)

    monkeypatch.setattr(PointRunner, "_measure", measure_until_drafted)
    assert (sweep([server, drafting], "repeats=2", status=130), len(server.bodies)) == (["prose"], 4)


def test_points_that_come_after_it_are_measured_once(sweep, server, drafting):
    assert sweep([drafting, server]) == ["prose", "prose"]
    assert prompts(server) == prompts(drafting)


def test_a_server_that_has_begun_to_speculate_is_measured_again(sweep, drafting):
    drafting.metrics = lambda server: ""
    Path("ids").write_text("A file of this name is not the option's value.")
    assert sweep([drafting]) == ["ids"]
    Path("ids").unlink()
    assert (sweep([drafting]), len(drafting.bodies)) == (["ids"], 2)
    drafting.metrics = lambda server: DRAFTS
    assert sweep([drafting]) == ["prose"]
    (pair,) = compare(*sorted(Path("out").glob("point-*")), [], []).pairs
    assert any("only one of the servers speculates" in remark for remark in pair.remarks)


def test_a_changed_text_file_is_measured_again(sweep, server):
    for words, sent in [("old words ", 2), ("old words ", 2), ("new words ", 4)]:
        Path("book.txt").write_text(words * 20)
        assert (sweep([server], "dataset.text=book.txt"), len(server.bodies)) == (["book.txt"], sent)


def test_a_capacity_search_is_made_again_with_the_prompts_of_the_others(sweep, server, drafting):
    search = ["capacity.limits.mean_e2el_ms=60000", "capacity.over=concurrency", "capacity.max_concurrency=1"]
    assert sweep([server, drafting], *search, "dataset.num_prompts=8") == ["prose", "prose"]
    assert Path("out/sweep.json").read_text().count("Capacity with") == 2
