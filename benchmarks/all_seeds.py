"""Runs the long random tests with all their seeds. `make test` has a seed for each of their settings.

python benchmarks/all_seeds.py [PYTEST_OPTION ...]
"""

import os
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1] / "tests"

if __name__ == "__main__":
    os.environ["ALL_SEEDS"] = "1"
    files = [str(file) for file in sorted(TESTS.rglob("test_*.py")) if b"support.seeds" in file.read_bytes()]
    sys.exit(pytest.main([*files, *sys.argv[1:]]))
