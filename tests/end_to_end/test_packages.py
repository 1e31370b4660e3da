import os
import shutil
import subprocess
from pathlib import Path

import inferlab
from inferlab.cli import main, run
from support.sweeps import ROOT, install, mlflow_runs, read_results

FOLDER_OF = {
    "framework": ".",
    "conf": "conf",
    "engine": "engine",
    "experiments": "experiments",
    "plugins": "plugins",
}
CACHES = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")


def files_in(folder):
    return {file.relative_to(folder) for file in folder.rglob("*") if file.is_file()}


def test_the_wheel_holds_every_file_and_runs_the_beam_sweep_from_an_empty_folder(tiny_model):
    source = Path("source").resolve()
    for folder in FOLDER_OF:
        shutil.copytree(ROOT / folder, source / folder, ignore=CACHES)
    expected = {
        Path(place, file) for folder, place in FOLDER_OF.items() for file in files_in(source / folder)
    }
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    site = install(source)
    assert files_in(site / "inferlab") == expected
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "inferlab"}

    Path("empty/experiments").mkdir(parents=True)
    mine = f"defaults: [beam_sweep, _self_]\nmodel: {tiny_model}\ndataset: {{input_len: 16, output_len: 4}}"
    Path("empty/experiments/mine.yaml").write_text(mine)
    command = [site / "bin" / "run", "+experiment=mine"]
    done = subprocess.run(
        command, cwd="empty", env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr

    (folder,) = Path("empty/outputs/mine").iterdir()
    assert [result["metrics"]["total_output_tokens"] for result in read_results(folder)] == [
        8 * 4 * width for width in (4, 4, 20, 20, 60, 60)
    ]
    assert len(mlflow_runs(f"sqlite:///{Path.cwd()}/empty/outputs/mlflow.db", folder)[1]) == 6
    assert done.stdout.count("baseline") == 3
    assert done.stderr.count("Starting the builtin engine") == 1
    assert {path.name for path in Path("empty").iterdir()} == {"experiments", "outputs"}


def test_the_example_plugin_works_in_a_multirun(monkeypatch, capsys):
    monkeypatch.syspath_prepend(
        install(shutil.copytree(ROOT / "docs/example_plugin", "./example", ignore=CACHES))
    )
    assert main(["plugins"]) == 0
    listing = capsys.readouterr().out
    assert "metric=slowest  (inferlab-example)  Mean latency of the slowest requests." in listing
    assert "metric.slowest.count=3" in listing

    assert (
        run(["+experiment=parrot", "-m", "metric.slowest.count=1,12", "output_dir=out", "tracking.uri=null"])
        == 0
    )
    frame = inferlab.load_results("out")
    assert frame["total_output_tokens"].tolist() == [48, 48, 192, 192]
    assert ((frame["slowest_ms"] / frame["mean_e2el_ms"]).round(6) >= 1).all()
    assert "slowest_ms" in capsys.readouterr().out


def test_a_broken_package_is_named_and_stops_only_runs_that_need_it(remote, monkeypatch, capsys):
    packages = {
        "crashing": "raise ImportError('no libfoo')",
        "misspelt": "import inferlab\n@inferlab.hookimpl\ndef inferlab_metric(): ...",
        "rival": "import inferlab\nfrom inferlab.plugins.metrics.server import Server\n"
        "@inferlab.hookimpl\ndef inferlab_metrics(): return {'goodput': Server}",
    }
    for name, code in packages.items():
        info = Path(f"site/{name}-1.dist-info")
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[inferlab]\n{name} = {name}\n")
        Path(f"site/{name}.py").write_text(code)
    monkeypatch.syspath_prepend(Path("site").resolve())

    assert main(["plugins"]) == 0
    listing = capsys.readouterr().out
    assert "The package crashing did not load: ImportError: no libfoo" in listing
    assert "The package misspelt did not load: PluginValidationError: unknown hook" in listing
    assert "The metric 'goodput' is offered by inferlab and rival" in listing
    assert run(remote) == 0
    assert run([*remote, "+metric=goodput"]) == 2
    assert "inferlab and rival" in capsys.readouterr().err
    assert run([*remote, "+metric=foo"]) == 2
    assert "no libfoo" in capsys.readouterr().err
