"""What a plugin declares holds, whatever its names are."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest

from inferlab import InputFile, Request, Secret
from inferlab.cli import main, run
from support.sweeps import files_holding, read_results


@dataclass(frozen=True)
class Folder:
    source: "InputFile | None" = None
    login: Secret = ""

    def requests(self, context):
        return [Request(file.read_text(), 2) for file in Path(self.source).iterdir()]


@dataclass(frozen=True)
class Happiness:
    better: ClassVar = {"smiles_ms": "higher"}

    level: float = 1.0

    def measure(self, run):
        return {"smiles_ms": self.level}


@pytest.fixture
def own(server, monkeypatch):
    monkeypatch.setattr("inferlab.plugins.RandomDataset", Folder)
    monkeypatch.setattr("inferlab.plugins.Goodput", Happiness)
    Path("texts").mkdir()
    Path("texts/one").write_text("one")
    remote = ["engine=remote", f"engine.url={server.url}", "load.warmups=0"]
    return [*remote, "dataset.source=texts", "output_dir=out", "tracking.uri=null"]


def test_a_point_is_known_by_its_input_files_and_not_by_its_secrets(own, server, capsys):
    assert [run([*own, f"dataset.login=hush-{number}"]) for number in range(2)] == [0, 0]
    assert (len(server.bodies), read_results("out")[0]["config"]["dataset"]["login"]) == (1, "<hidden>")
    Path("texts/one").write_text("two")
    assert (run(own), len(server.bodies)) == (0, 2)
    assert run([*own, "dataset.login=hush-1,hush-2"]) == 2
    assert run([*own, "dataset.login=hush-1", "--cfg", "job"]) == 0
    assert (files_holding("hush", "out"), "hush" in "".join(capsys.readouterr())) == ([], False)


def test_a_metrics_own_direction_outweighs_its_name(own):
    for level in (1, 2):
        assert run([*own, "repeats=2", f"metric.goodput.level={level}", f"output_dir=at{level}"]) == 0
    gate = ["--metric", "smiles_ms", "--fail-if-worse", "5"]
    assert (main(["compare", "at1", "at2", *gate]), main(["compare", "at2", "at1", *gate])) == (0, 1)
