"""Imports what needs Triton, which only Linux has."""

from importlib import import_module

import pytest


def import_with_triton(name):
    """Skips where there is no Triton. `importorskip(name)` would also skip if one of our imports broke."""
    pytest.importorskip("triton")
    return import_module(name)
