"""A probe's folder: the profile, and the loads that it was fitted to."""

import itertools
import json
from dataclasses import asdict
from pathlib import Path

from inferlab.contracts.errors import ConfigError
from inferlab.probe.fitting import refit
from inferlab.probe.observations import Load, Observations
from inferlab.results import files
from inferlab.simulation.profile import PROFILE, Profile, profile_text, read_profile
from inferlab.simulation.replay import Served

LOADS = "loads.json"
EARLIER = "earlier"
FEWEST_REQUESTS = 8  # of a load that is added


def read_observations(folder: Path) -> Observations | None:
    return files.read(folder / LOADS, Observations) if (folder / LOADS).is_file() else None


def write_observations(folder: Path, seen: Observations) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files.write_text(folder / LOADS, json.dumps(asdict(seen), separators=(",", ":")) + "\n")


def write_profile(folder: Path, profile: Profile) -> Profile:
    """Gives it as others will read it, with its numbers rounded."""
    folder.mkdir(parents=True, exist_ok=True)
    files.write_text(folder / PROFILE, profile_text(profile))
    return read_profile(folder)


def set_aside(folder: Path, *names: str) -> Path | None:
    """Makes room for new files, and says where the old ones now are."""
    if not (old := [folder / name for name in names if (folder / name).exists()]):
        return None
    place = next(p for number in itertools.count(1) if not (p := folder / EARLIER / str(number)).exists())
    place.mkdir(parents=True)
    for file in old:
        file.rename(place / file.name)
    return place


def add_loads(source: Path, loads: list[list[Served]], to: Path, *, is_for_any_load: bool = False) -> Profile:
    """Fits the profile in `source` again with more loads of one replica, and writes it to the folder `to`.

    Its errors are then of loads like these. With `is_for_any_load`, the probe's own loads count too.
    """
    if not (loads := [load for load in loads if len(load) >= FEWEST_REQUESTS]):
        raise ConfigError(f"a load must have {FEWEST_REQUESTS} streamed answers or more to add to a profile")
    profile = read_profile(source)
    if profile.unpredictable:
        raise ConfigError(
            f"no load can add to a profile whose server cannot be predicted: {profile.unpredictable}"
        )
    seen = read_observations(source if source.is_dir() else source.parent)
    checks = [load.served for load in seen.of("check")] if seen and is_for_any_load else []
    refitted = refit(profile, loads, checks)
    set_aside(to, PROFILE)
    if seen:
        seen.loads += [Load("added", load) for load in loads]
        write_observations(to, seen)
    return write_profile(to, refitted)
