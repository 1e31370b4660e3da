"""Corpus scores through `run`, held against sacrebleu's command line."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web

import inferlab
from inferlab.cli import main, run
from support.models import SHARED_DATA
from support.scripted_server import ScriptedServer, usage
from support.sweeps import ROOT, read_results

pytestmark = pytest.mark.usefixtures("compose_once")
NTREX = [SHARED_DATA / "ntrex" / f"newstest2019-{name}.txt" for name in ("src.eng", "ref.deu")]
MADE_UP = [ROOT / "experiments" / f"translation.{language}.txt" for language in ("en", "de")]
CARD = {"extensions": ["beam_width"], "max_model_len": 512, "setup": {"encoder_decoder": True}}


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def flawed(reference, number, width):
    """Greedy search loses every fourth word. Beams lose fewer, and each width others."""
    gap = 4 if width == 1 else 9
    words = [word for place, word in enumerate(reference.split()) if (place + number * width) % gap]
    return " ".join(words[:-1] if width == 2 and number % 50 == 1 else words)


def translator(files, answer=flawed):
    """It takes 10 ms for each beam."""
    known = dict(zip(lines(files[0]), enumerate(lines(files[1])), strict=True))

    async def script(request, body):
        number, reference = known.get(body["prompt"].partition(": ")[2], (0, "a warm-up"))
        width = body.get("beam_width") or body["n"]
        await asyncio.sleep(0.01 * width)
        texts = [answer(reference, number, width), *(f"worse {n}" for n in range(1, body.get("n", 1)))]
        choices = [{"index": n, "text": text, "finish_reason": "stop"} for n, text in enumerate(texts)]
        counts = usage(len(body["prompt"].split()), sum(len(text.split()) for text in texts))
        return web.json_response({"choices": choices, "usage": counts})

    return ScriptedServer(script=script, card=CARD, virtual_time=True)


def load(server, files, folder="out"):
    return [
        *("engine=remote", f"engine.url={server.url}", "request.stream=false", "+metric=translation"),
        *("dataset=parallel", f"dataset.source_path={files[0]}", f"dataset.reference_path={files[1]}"),
        *("dataset.template='German: {source}'", f"output_dir={folder}", "tracking.uri=null"),
    ]


def sacrebleu(form, *arguments):
    command = [sys.executable, "-m", "sacrebleu", *map(str, arguments), "-m", "bleu", "chrf", "-w", "6"]
    return subprocess.run([*command, "-f", form], capture_output=True, check=True, text=True).stdout


def compared(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(["compare", *arguments, "--format", "json"]) == status
    return json.loads(capsys.readouterr().out)["pairs"]


@pytest.mark.skipif(not NTREX[0].exists(), reason="needs ../shared/data")
def test_scores_signatures_and_the_paired_bootstrap_are_those_of_sacrebleus_command_line(capsys):
    with translator(NTREX) as server:
        widths = ["request.beam_width=2,4", "baseline={request.beam_width:2}", "repeats=2"]
        assert run([*load(server, NTREX), *widths]) == 0
    for width in (2, 4):
        answers = (flawed(reference, n, width) for n, reference in enumerate(lines(NTREX[1])))
        Path(f"{width}.txt").write_text("\n".join(answers) + "\n", encoding="utf-8")
    alone = json.loads(sacrebleu("json", NTREX[1], "-i", "2.txt"))
    paired = sacrebleu("text", NTREX[1], "-i", "2.txt", "4.txt", "--paired-bs")
    cells = np.array(re.findall(r"([\d.]+) \([\d.]+ ± ([\d.]+)\)", paired), float).reshape(2, 2, 2)
    their_p_values = list(map(float, re.findall(r"\(p = ([\d.]+)\)", paired)))

    table, shown = inferlab.load_results("out"), capsys.readouterr().out
    [pair] = compared(capsys, "out")
    p_values = {each["metric"]: each["p_value"] for each in pair["metrics"]}
    for column, (ours, theirs) in enumerate(zip(("corpus_bleu", "corpus_chrf"), alone, strict=True)):
        scores, margins = cells[:, column].T  # a row for each width
        assert table[ours][0] == pytest.approx(theirs["score"], abs=1e-6)
        assert table[ours].tolist() == pytest.approx(scores, abs=1e-6)
        assert table[f"{ours}_ci95"].tolist() == pytest.approx(margins, abs=1e-4)  # repeats narrow nothing
        assert 0.01 < p_values[ours] == pytest.approx(their_p_values[column], abs=1e-4)
        assert read_results("out")[0]["signatures"][ours] == theirs["signature"]
        assert theirs["signature"] in shown


def test_the_experiment_picks_the_cheapest_width_that_is_as_good_as_the_best(capsys):
    def answer(reference, number, width):
        """Width 8 gets one more sentence right than width 2."""
        return reference if (width, number) == (8, 0) else flawed(reference, number, min(width, 2))

    with translator(MADE_UP, answer) as server:
        at = ["engine=remote", f"engine.url={server.url}", "model=scripted", "tracking.uri=null"]
        assert run(["+experiment=translation", *at, "repeats=1", "output_dir=out"]) == 0
    assert {body["max_tokens"] for body in server.bodies} == {128, 511}  # the first is a warm-up's
    sentence, _, header, _, *rows = Path("out/summary.md").read_text().splitlines()
    assert sentence.startswith("**Pick request.beam_width=2: of the 3 valid points with corpus BLEU that")
    assert "behind the best" in sentence
    table = inferlab.load_results("out")
    gain = table["corpus_bleu"][1] - table["corpus_bleu"][0]
    assert "corpus_bleu gain" in header
    assert f"| {gain:+.2f} (+" in rows[1]

    greedy, two, four = (f"out/{name}" for name in table["point"][:3])
    gate = ["--metric", "corpus_bleu", "--fail-if-worse", "5"]
    assert compared(capsys, two, greedy, *gate, status=1)[0]["metrics"][0]["judgement"] == "worse"
    [same] = compared(capsys, two, four, *gate)[0]["metrics"]
    assert (same["judgement"], same["p_value"]) == ("no detectable difference", 1)

    Path(two, "0", "bootstrap.json").write_text("{")
    [damaged] = compared(capsys, two, four, "--metric", "corpus_bleu")
    assert damaged["metrics"][0]["judgement"] is None
    assert "bootstrap.json is damaged" in " ".join(damaged["remarks"])


@pytest.mark.parametrize(
    ("other", "warning"),
    [("dataset.shuffle=true", "scored the same prompts"), ("metric.translation.tokenize=char", "|tok:char|")],
)
def test_scores_of_other_sentences_or_by_other_rules_are_not_compared(other, warning, capsys):
    with translator(MADE_UP) as server:
        assert run([*load(server, MADE_UP, "a"), "dataset.num_prompts=9"]) == 0
        assert run([*load(server, MADE_UP, "b"), "dataset.num_prompts=9", other]) == 0
    [pair] = compared(capsys, "a", "b", "--metric", "corpus_bleu")
    assert pair["metrics"][0]["judgement"] is None
    assert "cannot be compared" in pair["remarks"][0]
    assert warning in pair["remarks"][0]
