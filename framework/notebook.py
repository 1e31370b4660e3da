"""inferlab from Python. Hydra and pandas load on the first call, not with the package."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas


def run_experiment(name: str | None = None, overrides: Sequence[str] = ()) -> Path:
    """Do what `run +experiment=NAME OVERRIDES...` does, and return the sweep's folder.

    A wrong config raises ConfigError. A point that fails raises nothing: see its `verdict` in `load_results`.
    """
    from inferlab.sweep.run import run_sweep

    if isinstance(overrides, str):
        raise TypeError('overrides is a list of strings, such as ["repeats=3"]')
    return run_sweep([f"+experiment={name}", *overrides] if name else overrides).folder


def load_results(folder: str | Path) -> "pandas.DataFrame":
    """A row for each point of a sweep, with the columns of its summary.csv."""
    import pandas

    from inferlab.results.folder import read_any
    from inferlab.results.table import records

    return pandas.DataFrame(records(read_any(Path(folder).expanduser())))
