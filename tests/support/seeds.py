"""The seeds of long random tests. benchmarks/all_seeds.py runs those that `make test` has no time for."""

import os


def seeds(*usual, out_of):
    return range(out_of) if os.environ.get("ALL_SEEDS") else usual
