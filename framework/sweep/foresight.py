"""Refuses, before any load, a sweep whose question its metrics cannot answer."""

from collections.abc import Sequence
from contextlib import suppress

from inferlab.config.catalog import Catalog
from inferlab.config.options import SweepOptions
from inferlab.config.schema import suggestion
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.protocols import ForeseeingMetric
from inferlab.results.scores import AGREEMENT
from inferlab.sweep.assignment import Assignment


def check_question(options: SweepOptions, assignments: Sequence[Assignment], catalog: Catalog) -> None:
    chosen = {name for assignment in assignments for name in assignment.point.metrics}
    expected = {name for assignment in assignments for name in assignment.expected_metrics or ()}
    is_known = all(assignment.expected_metrics is not None for assignment in assignments)
    if "quality" in chosen and options.baseline:
        expected.add(AGREEMENT)
    elif "quality" in chosen and is_known and "exact_match" not in expected:
        raise ConfigError(
            "metric=quality has nothing to hold the answers against. Name the right ones in "
            "dataset.reference_column, or the point to agree with in baseline.KEY=VALUE."
        )
    for name in options.pick.metrics:
        if is_known and name not in expected:
            hint = _hint(name, chosen, catalog) or suggestion(name, expected)
            raise ConfigError(
                f"pick: no point will have the metric {name}."
                + (hint or f" They will have {', '.join(sorted(expected))}.")
            )


def _hint(name: str, chosen: set[str], catalog: Catalog) -> str | None:
    """What would give the metric."""
    if name == AGREEMENT:
        return " It needs +metric=quality and a baseline."
    for offer in catalog.offers:
        if offer.kind == "metric" and name in _usual_names(offer.cls):
            if offer.name not in chosen:
                return f" Add +metric={offer.name}."
            needs = {"quality": "dataset.reference_column", "latency": "a stream, and beams have none"}
            return f" It needs {needs[offer.name]}." if offer.name in needs else None
    if name.startswith(("recall_at_", "ndcg_at_")):
        return " It needs +metric=quality, with that number in metric.quality.k."
    return None


def _usual_names(cls: type) -> list[str]:
    with suppress(Exception):  # it may have no defaults
        if isinstance(metric := cls(), ForeseeingMetric):
            return list(metric.expected_names([]))
    headline = getattr(cls, "headline", ())
    return list(headline) if isinstance(headline, Sequence) else []
