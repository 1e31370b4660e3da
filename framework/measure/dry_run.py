"""Checks a point by planning its workload, and sends nothing."""

from contextlib import suppress
from pathlib import Path

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.tokenizer import Tokenizer, TokenizerMissing, load_tokenizer
from inferlab.load.workers import check_open_files
from inferlab.measure.metering import expected_names, metrics_for
from inferlab.measure.planning import build_workload
from inferlab.measure.point import Point
from inferlab.measure.sizing import first_size
from inferlab.measure.stand_in import StandInTokenizer
from inferlab.measure.trials import first_look


def check(point: Point, handle: Handle | None = None) -> set[str] | None:
    """Raise ConfigError for bad input, and give the names of the metrics to come, if they are known.

    Before the engine has named its model, a stand-in takes the tokenizer's place, so nothing is fetched.
    """
    if point.in_process and point.load.workers > 1:
        raise ConfigError("load.workers must be 1 for a client that calls the engine in this process")
    point.check_target(handle)
    if handle or point.tokenizer:
        return _plan(point, handle)
    stand_in = StandInTokenizer()
    try:
        names = _plan(point, None, stand_in)
    except Exception:
        if not stand_in.was_used:
            raise
        # The fault may be the stand-in's. The model's own tokenizer decides, now or once the engine is up.
        if model := point.requested_model:
            with suppress(TokenizerMissing):
                _plan(point, None, load_tokenizer(model, Path.cwd(), is_optional=True))
    # With another tokenizer the requests may differ, so no metric is ruled out by them.
    return expected_names({**point.automatic_metrics, **point.metrics}, []) if stand_in.was_used else names


def _plan(point: Point, handle: Handle | None, tokenizer: Tokenizer | None = None) -> set[str] | None:
    workload = build_workload(point, handle, planned_size(point), tokenizer=tokenizer)
    check_open_files(workload.plan())
    return expected_names(metrics_for(point, workload.requests, handle), workload.requests)


def planned_size(point: Point) -> int:
    """The sessions of its first load, as far as the dataset leaves that open."""
    return first_look(point) if point.question.limits else first_size(point)
