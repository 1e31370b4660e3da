"""The manual's links lead somewhere, and its commands compose."""

import re
import shlex
import tomllib
from copy import deepcopy
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from inferlab.cli import run

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```\w*\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RUN = re.compile(r"(?:^|&& )(?:\S+/bin/)?run (.+?)(?: +# .*)?$", re.MULTILINE)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_commands(page):
    """The arguments of each, be it in a code block or inline."""
    blocks = [block.replace("\\\n", "") for block in CODE_BLOCK.findall(page.read_text())]
    inline = [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", prose(page))]
    return [line for code in blocks + inline for line in RUN.findall(code) if line != "KEY=VALUE"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    broken = []
    for link in map(urlsplit, re.findall(r"\]\(([^)]+)\)", prose(page))):
        target = page.parent / (link.path or page.name)
        if not link.scheme and not (
            target.exists() and (not link.fragment or link.fragment in anchors(target))
        ):
            broken.append(link.geturl())
    assert broken == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The working directory of someone who has saved the manual's experiment."""
    (experiment,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.DOTALL)
    (tmp_path / "experiments").mkdir()
    (tmp_path / "experiments/mine.yaml").write_text(experiment)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_LOGIN", "someone")
    monkeypatch.setenv("OPENAI_API_KEY", "never-sent")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "never-sent")


@pytest.fixture
def example_plugins(tmp_path, monkeypatch):
    """The packages in docs/, as if installed. Hydra's store would keep their plugins for later tests."""
    Plugins.instance()  # stores Hydra's own configs, once for the process
    monkeypatch.setattr(ConfigStore.instance(), "repo", deepcopy(ConfigStore.instance().repo))
    for file in (ROOT / "docs").glob("*/pyproject.toml"):
        project = tomllib.loads(file.read_text())["project"]
        info = tmp_path / "site" / f"{project['name'].replace('-', '_')}-0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {project['name']}\n")
        entries = (f"{name} = {module}\n" for name, module in project["entry-points"]["inferlab"].items())
        (info / "entry_points.txt").write_text("".join(["[inferlab]\n", *entries]))
        monkeypatch.syspath_prepend(file.parent)
    monkeypatch.syspath_prepend(tmp_path / "site")


@pytest.mark.parametrize("arguments", sorted({line for page in PAGES for line in run_commands(page)}))
def test_every_run_command_composes(arguments, readers_folder, example_plugins, capsys):
    if extra := re.search(r"hydra/(launcher|sweeper)=([a-z]+)", arguments):
        pytest.importorskip(f"hydra_plugins.hydra_{extra[2]}_{extra[1]}")
    assert run([*shlex.split(arguments), "--cfg", "job"]) == 0, capsys.readouterr().err
