"""The pins must resolve on every system that the README names, whatever is installed on this one."""

import os
import subprocess
import sys
import tomllib

import pytest

from support.sweeps import ROOT

CLASSIFIERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["classifiers"]
PYTHONS = [line.rpartition(" ")[2] for line in CLASSIFIERS if line.startswith("Programming Language")]
LINUX = "x86_64-manylinux_2_28"


def resolve(platform, python, constraints=ROOT / "constraints.txt"):
    """From the index alone: uv reads none of pip's settings, so a local wheel of torch cannot step in."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--extra", "dev"]
    command += ["--constraint", constraints, "--python-platform", platform, "--python-version", python]
    # Nothing may need a compiler. Hydra's parser comes only as source, but is pure Python.
    command += ["--only-binary", ":all:", "--no-binary", "antlr4-python3-runtime", "--no-python-downloads"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("platform", [LINUX, "aarch64-manylinux_2_28", "aarch64-apple-darwin"])
def test_the_pins_resolve(platform, python):
    done = resolve(platform, python)
    assert done.returncode == 0, done.stderr
    assert ("nvidia-cublas" in done.stdout) == ("linux" in platform)


def test_a_triton_that_only_the_cpu_build_of_torch_allows_is_caught(tmp_path):
    (tmp_path / "pins.txt").write_text("torch==2.13.0\ntriton==3.7.0\n")
    done = resolve(LINUX, PYTHONS[0], tmp_path / "pins.txt")
    assert done.returncode != 0
    assert "torch==2.13.0 depends on triton" in done.stderr
