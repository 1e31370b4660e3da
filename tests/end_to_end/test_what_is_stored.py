"""No secret reaches a stored file or MLflow, and a user's text stays text in all of them."""

import codecs
import csv
import html
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

import inferlab
from inferlab.cli import run
from inferlab.config.compose import Composer
from inferlab.config.registry import discover
from inferlab.results.charts.sections import draw_charts
from inferlab.sweep.assignment import make_assignment
from support.sweeps import ROOT, files_holding, mlflow_runs, read_results

pytestmark = pytest.mark.usefixtures("compose_once")

# It prints all that it was given, and quotes it in the error for one prompt.
TELLTALE = f"""
import os, sys, time
sys.path.insert(0, {str(ROOT / "tests")!r})
from aiohttp import web
from support.scripted_server import ScriptedServer
given = str([sys.argv, [value for value in os.environ.values() if "hu" + "sh" in value]])
print(given, "with", given.count("hu" + "sh"), "secrets", flush=True)
async def refuse_one(request, body):
    if body["prompt"].startswith("one"):
        return web.Response(status=400, text=request.headers["X-Login"] + given)
with ScriptedServer(port=int(sys.argv[1]), script=refuse_one):
    time.sleep(600)
"""
NAMES = ["<b>", "=1+1", "a $x^{$", "../up", "[red]*é*|", "\t=\x1b[2J", "_a", "-1", "名前"]


def test_no_credential_reaches_a_file_or_mlflow(small, tracked, uri, database, monkeypatch, capsys):
    for name, value in {"FIRST": "hush-1", "SECOND": "hush-2", "INHERITED_TOKEN": "hush-3"}.items():
        monkeypatch.setenv(name, value)
    Path("server.py").write_text(TELLTALE)
    secret = ["--token", "hush-4", "--auth-token=hush-5", "--api-key", "hush-6", "hush-7"]
    argv = [sys.executable, "server.py", "{port}", *secret, "--max-num-batched-tokens", 8192]
    overrides = ["engine=command", f"engine.argv={json.dumps(argv)}", "engine.flags.credentials=hush-8"]
    overrides += ["engine.env.VLLM_API_KEYS='hush-9,hush-10'", "engine.env.GITHUB_PAT=hush-11"]
    overrides += ["engine.env.DB_PASS=${oc.env:FIRST}", "client.headers.X-Login=${oc.env:SECOND}"]
    overrides += ["engine.flags.login=${oc.env:FIRST},${oc.env:SECOND}"]
    assert run([*small, *tracked, *overrides, "baseline={engine.flags.login:${oc.env:FIRST}}"]) == 0

    assert files_holding("hush", ".", database.parent) == []
    said = "".join(capsys.readouterr())
    assert ("hush" in said, "baseline" in said) == (False, True)
    assert [log.name for log in files_holding("with 13 secrets", "out") if log.suffix == ".log"] == [
        "engine.log"
    ] * 2
    engine = read_results("out")[0]["config"]["engine"]
    assert (engine["env"]["DB_PASS"], engine["argv"][-1]) == ("${oc.env:FIRST}", 8192)
    logged = {child.data.params["engine.flags.login"] for child in mlflow_runs(uri, "out")[1]}
    assert logged == {"${oc.env:FIRST}", "${oc.env:SECOND}"}


def folder_of(*overrides):
    composer = Composer(discover(), ["engine=command", 'engine.argv=[serve,"{port}"]', *overrides])
    return make_assignment(composer.point([]), composer.registry, composer.options, Path("out")).folder


@pytest.mark.parametrize(
    ("override", "is_the_same_point"),
    [
        ('engine.argv=[serve,"{port}",--api-key,hush-1,${oc.env:VALUE},"--token=${oc.env:VALUE}"]', True),
        ("engine.env.GITHUB_PAT=${oc.env:VALUE}", True),
        ('engine.argv=[serve,"{port}",--tokenizer,${oc.env:VALUE}]', False),
        ("engine.flags.max-num-batched-tokens=${oc.env:VALUE}", False),
        ("engine.env.COST_PER_TOKEN=${oc.env:VALUE}", False),
    ],
)
def test_a_setting_makes_another_point_and_a_credential_does_not(
    small, monkeypatch, override, is_the_same_point
):
    folders = set()
    for value in ("4096", "8192"):
        monkeypatch.setenv("VALUE", value)
        folders.add(folder_of(*small, override))
    assert (len(folders) == 1) == is_the_same_point


@pytest.mark.parametrize(
    ("override", "released", "is_resumed"),
    [
        ('engine.argv=[serve,"{port}",--api-key,hush-1]', "e70c848eee", True),
        ("engine.env={GITHUB_PAT:hush-1,HF_TOKEN:hush-2}", "48c292efcc", True),
        ("engine.flags.cache=false", "6c6a5068fb", False),  # it was measured with the flag left out
    ],
)
def test_a_point_of_an_earlier_release_is_found_by_the_digest_that_it_had(
    small, override, released, is_resumed
):
    earlier = Path("out", f"point-{released}")
    earlier.mkdir(parents=True)
    assert (folder_of(*small, override) == earlier) == is_resumed


def test_a_cases_name_stays_text_wherever_it_is_shown(remote, tracked, uri, monkeypatch, capsys):
    monkeypatch.setattr("inferlab.results.report.draw_charts", draw_charts)
    Path("experiments").mkdir()
    Path("experiments/odd.yaml").write_text(yaml.safe_dump({"cases": dict.fromkeys(NAMES)}, sort_keys=False))
    assert run(["+experiment=odd", *remote, *tracked, "metric=[throughput]"]) == 0

    assert inferlab.load_results("out")["case"].tolist() == NAMES
    assert len(list(Path("out").glob("case=*/0/result.json"))) == len(NAMES)
    assert {child.data.params["case"] for child in mlflow_runs(uri, "out")[1]} == set(NAMES)
    assert Path("out/summary.csv").read_bytes().startswith(codecs.BOM_UTF8)  # or Excel misreads the é
    with Path("out/summary.csv").open(encoding="utf-8-sig", newline="") as file:
        assert not any(row["case"].startswith(tuple("=+-@\t\r")) for row in csv.DictReader(file))
    markdown, page = (Path("out", name).read_text() for name in ("summary.md", "report.html"))
    assert all(f"| {cell} |" in markdown for cell in (r"\<b\>", r"a \$x^{\$", r"\[red\]\*é\*\|"))
    assert all(f"<td>{html.escape(name)}</td>" in page for name in NAMES[:5])
    drawn = "".join(
        "".join(ElementTree.parse(svg).getroot().itertext()) for svg in Path("out").glob("*/*.svg")
    )
    terminal = "".join(capsys.readouterr())
    assert all(name in drawn and name in terminal for name in NAMES[:5])
    assert "\x1b" not in markdown + page + terminal
