"""Finds the prediction that stands for a measurement, although their engines have other keys."""

from collections.abc import Iterator
from typing import Any

from inferlab.results.measured import PointResults
from inferlab.results.wording import show

REPLICAS = "engine.replicas"
LOAD = ("dataset.", "load.", "request.", "seed")
# A run decides these for itself, so they may differ between two runs of one command.
DECIDED = ("load.window", "load.workers", "dataset.num_prompts")
# These change how a load is sent or checked, and not what the server is asked to do.
INCIDENTAL = ("load.window", "load.workers", "load.timeout_s")
NOT_ITS_OWN = "so the errors are not the prediction's alone"


def counterparts(
    predicted: list[PointResults], measured: list[PointResults]
) -> Iterator[tuple[PointResults, PointResults]]:
    """Each prediction and measurement that agree in all that varies on either side."""
    points = [*predicted, *measured]
    conditions = {id(point): _conditions(point) for point in points}
    varied = {key for side in (predicted, measured) for key in _varied([conditions[id(p)] for p in side])}
    varied -= set(DECIDED) - {key for point in points for key in point.swept}
    if not {p.swept.get("case") for p in predicted} & {p.swept.get("case") for p in measured}:
        varied.discard("case")  # each side has named its cases in its own way

    def agreement(one: PointResults, other: PointResults) -> int | None:
        """In how many keys they agree, or None if they differ in one."""
        ours, theirs = conditions[id(one)], conditions[id(other)]
        shared = varied & ours.keys() & theirs.keys()
        return len(shared) if all(ours[key] == theirs[key] for key in shared) else None

    for measurement in measured:
        # A setting that is left to the profile matches any, but less well than the same one does.
        scores = [agreement(prediction, measurement) for prediction in predicted]
        best = max(score or 0 for score in scores)
        yield from (
            (each, measurement) for each, score in zip(predicted, scores, strict=True) if score == best
        )


def mismatches(a: PointResults, b: PointResults) -> Iterator[str]:
    """Warnings that the prediction is not of what was measured."""
    one, other = _conditions(a), _conditions(b)
    differing = [key for key in one if key in other and one[key] != other[key] and key not in INCIDENTAL]
    digests = {next(iter(point.results.values())).environment.get("dataset_digest") for point in (a, b)}
    load = [key for key in differing if key.startswith(LOAD)]
    if len(digests) == 1:  # the same prompts, wherever their file lay
        load = [key for key in load if key != "dataset.path"]
    server = [key for key in differing if key == "model" or key.startswith("engine.")]
    for what, keys in (("loads", load), ("servers", server)):
        if changes := "; ".join(f"{key}: {show(one[key])} -> {show(other[key])}" for key in keys):
            yield f"warning: the {what} differ, {NOT_ITS_OWN} ({changes})"
    if len(digests) > 1 and not any(key.startswith(("dataset.", "seed")) for key in load):
        yield f"warning: the loads differ, {NOT_ITS_OWN} (the dataset has other contents)"


def _conditions(point: PointResults) -> dict[str, Any]:
    """Its load, and those of its engine's settings that are set, by the names that engines share."""
    conditions: dict[str, Any] = {}
    settings = point.settings | point.swept
    for key, value in settings.items():
        if key.startswith(LOAD) or key in ("case", "model"):
            conditions[key] = value
        elif key.startswith("engine.") and value is not None and key.count(".") <= 1 + (".flags." in key):
            conditions[f"engine.{key.rpartition('.')[2].replace('-', '_')}"] = value
    conditions.pop("engine.plugin", None)
    if (urls := settings.get("engine.url")) and REPLICAS not in conditions:
        conditions[REPLICAS] = len(urls) if isinstance(urls, list) else 1
    return conditions


def _varied(side: list[dict[str, Any]]) -> set[str]:
    keys = {key for conditions in side for key in conditions}
    return {key for key in keys if any(conditions.get(key) != side[0].get(key) for conditions in side)}
