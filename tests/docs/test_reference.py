"""docs/reference.md says what the code says."""

import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(DOCS / "make_reference.py"))


def test_the_reference_is_up_to_date(generator):
    stored = (DOCS / "reference.md").read_text(encoding="utf-8")
    assert stored == generator["reference"](), "Run: python docs/make_reference.py"


def test_every_key_has_a_meaning(generator):
    bare = [key.name for key in generator["all_keys"]() if not key.meaning]
    assert bare == [], "Write a docstring on the line below each of these fields"
