"""Takes the loads out of a sweep's results, so that they can add to a profile."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.probe.settings import SETTINGS
from inferlab.results.files import Result
from inferlab.results.folder import read_any
from inferlab.results.terminal import say
from inferlab.simulation.profile import Profile, identity_of
from inferlab.simulation.replay import Served

MOST_REQUESTS = 2000  # of each load, from its start; the fit plays them many times


def loads_in(folder: Path, profile: Profile) -> list[list[Served]]:
    """One for each replica of each measurement. Results of another model or version are refused."""
    loads: list[list[Served]] = []
    for point in read_any(folder).points:
        for repeat, result in point.results.items():
            rows = point.requests(repeat)
            if not result.prediction:
                profile.check_is_of(_identity(result), str(point.folder))
            if reason := _why_unfit(result, rows, profile):
                say(f"note: {point.folder} is left out, as {reason}", stderr=True)
            else:
                loads += _by_replica(rows)
    if not loads:
        raise ConfigError(f"{folder} holds no measurement that can add to a profile")
    return loads


def _identity(result: Result) -> dict[str, str]:
    return identity_of(Handle(result.config.get("model", ""), facts=result.environment.get("engine", {})))


def _why_unfit(result: Result, rows: list[dict[str, Any]], profile: Profile) -> str | None:
    if result.prediction:
        return "it is a prediction"
    if not result.verdict.valid or not rows or any(row["error"] or row.get("retries") for row in rows):
        return "it is invalid, or some of its requests failed"
    if not all(
        row["first_token_s"] and row.get("prompt_tokens") and row.get("output_tokens") for row in rows
    ):
        return "its answers were not streamed, or their tokens not counted"
    if any(len(row["outputs"]) > 1 for row in rows):
        return "its requests had several answers each"
    if any((result.config.get("engine", {}).get("router") or {}).get(key) for key in ("argv", "url")):
        return "a router hid which replica served each request"
    dataset = result.config.get("dataset", {})
    shares_nothing = any(dataset.get(key, ...) == value for key, value in SETTINGS.shares_no_prefix.items())
    is_uncounted = profile.limits.prefix_caching and all(row.get("cached_tokens") is None for row in rows)
    if is_uncounted and (not shares_nothing or any(row.get("turn") for row in rows)):
        return "its prompts may share prefixes, and the server did not say what it had cached"
    return None


def _by_replica(rows: list[dict[str, Any]]) -> Iterator[list[Served]]:
    replicas = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["sent_s"]):
        counts = row["prompt_tokens"], row.get("cached_tokens") or 0, row["output_tokens"]
        replicas[row.get("replica")].append(
            Served(row["sent_s"], *counts, [row["first_token_s"], row["finished_s"]])
        )
    return (load[:MOST_REQUESTS] for load in replicas.values())
