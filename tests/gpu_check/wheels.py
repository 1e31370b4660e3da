"""Gathers the wheels of those dependencies that are not in image.txt, for a machine with no network."""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import distributions
from pathlib import Path

from gpu_check import ROOT

WHEELS = ROOT / "wheels"
UNUSED = {"mlflow"}  # the sweeps run without tracking


def main(python_version, architecture):
    image = Path(__file__).with_name("image.txt").read_text().splitlines()
    wanted = dependencies_but({name_of(line) for line in image if line[:1].isalpha()})
    shutil.rmtree(WHEELS, ignore_errors=True)
    with tempfile.TemporaryDirectory() as built:
        # Hydra's parser comes only as source, and pip fetches nothing but wheels for another machine.
        pip("wheel", "--wheel-dir", built, *wanted)
        platforms = [f"--platform=manylinux{glibc}_{architecture}" for glibc in ("2014", "_2_28")]
        target = ["--python-version", python_version, *platforms, "--only-binary", ":all:"]
        pip("download", "--dest", WHEELS, "--find-links", built, *target, *wanted)
    print(f"{WHEELS} holds {sum(wheel.stat().st_size for wheel in WHEELS.iterdir()) / 2**20:.1f} MiB")


def lacking():
    """The dependencies that this Python does not have."""
    return dependencies_but({name_of(package.name) for package in distributions() if package.name})


def dependencies_but(names):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [line for line in dependencies if name_of(line) not in names | UNUSED]


def name_of(requirement):
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0].lower())


def pip(command, *arguments):
    options = ["--quiet", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
