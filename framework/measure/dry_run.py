"""Checks a point without sending anything."""

from contextlib import suppress

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.tokenizer import TokenizerUnknown
from inferlab.load.workers import check_open_files
from inferlab.measure.metering import expected_names, metrics_for
from inferlab.measure.planning import build_workload
from inferlab.measure.point import Point
from inferlab.measure.probing import first_look
from inferlab.measure.sizing import first_size


def check(point: Point, handle: Handle | None = None) -> set[str] | None:
    """Raise ConfigError for bad input, and give the names of the metrics to come, if they are known.

    Without a handle, what needs the model is left for later.
    """
    if point.in_process and point.load.workers > 1:
        raise ConfigError("load.workers must be 1 for a client that calls the engine in this process")
    with suppress(TokenizerUnknown):
        workload = build_workload(point, handle, planned_size(point))
        check_open_files(workload.plan())
        return expected_names(metrics_for(point, workload.requests), workload.requests)
    return expected_names({**point.automatic_metrics, **point.metrics}, [])


def planned_size(point: Point) -> int:
    """The sessions of its first load, as far as the dataset leaves that open."""
    return first_look(point) if point.question.limits else first_size(point)
