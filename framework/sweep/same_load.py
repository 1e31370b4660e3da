"""Tells whether a stored measurement's load is the one that its point would send now."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from inferlab.config.schema import NAME_KEY, meanings_of_unset, plain
from inferlab.contracts.requests import Chat
from inferlab.contracts.tokenizer import TokenizerMissing, load_tokenizer
from inferlab.measure.dry_run import planned_size
from inferlab.measure.planning import build_workload
from inferlab.measure.point import Point
from inferlab.measure.stand_in import PLANNED_IN_WORDS
from inferlab.measure.window import FEWEST_FOR_EACH_USER
from inferlab.results.measured import PointResults
from inferlab.sweep.stored_results import STORED

HAD_NO_STEADY_STATE = ("too_short", "batch_job")


def load_changes(stored: PointResults, repeat: int, point: Point) -> Iterator[str]:
    """Says in words how it differs. The point's digest has already matched all its other settings."""
    result, dataset = stored.results[repeat], point.dataset
    searched = result.config.get("capacity", {}).get("limits", {}) if result.decision else {}
    if {metric: limit for metric, limit in searched.items() if limit is not None} != point.question.limits:
        yield "a capacity search sends each load for as long as its own limits need"

    if "num_prompts" in meanings_of_unset(type(dataset)):
        had, asked = result.config["dataset"]["num_prompts"], plain(dataset)["num_prompts"]
        needed = point.prompts_for(planned_size(point))
        if had != asked if asked else had < needed:
            yield f"dataset.num_prompts was {had} and is now {asked or needed}"

    width = point.with_model_width(
        result.environment.get("engine", {}).get("beam_width", 1)
    ).request.beam_width
    if (had := result.config.get("request", {}).get("beam_width", width)) != width:
        yield f"request.beam_width was {had} and is now {width}"

    was_in_words = any(note.message.startswith(PLANNED_IN_WORDS) for note in result.verdict.notes)
    if was_in_words and _has_tokenizer(result.config["model"]):
        yield "its prompts were common words, and the model's tokenizer can now be had"

    if result.inputs is None:  # which releases before 0.3.0 did not store
        yield from _changes_since_0_2(stored, repeat, point)

    load = replace(point.load, self_timed=result.config["load"]["self_timed"])
    is_steady = load.window == "steady" or (
        load.window == "auto" and bool(load.users or point.question.limits)
    )
    if load.users == 1 or is_steady == (result.window == "steady"):
        return
    if not is_steady:
        yield "load.window was steady and is now all"
    elif not any(note.code in HAD_NO_STEADY_STATE for note in result.verdict.notes):
        sessions = {row.get("session", row["index"]) for row in stored.requests(repeat)}
        if len(sessions) >= FEWEST_FOR_EACH_USER * (load.users or 0):
            yield "the load was measured whole, and is now measured in its steady state (see load.window)"


def _has_tokenizer(model: str) -> bool:
    try:
        load_tokenizer(model, Path.cwd(), is_optional=True).encode("")
    except TokenizerMissing:
        return False
    return True


def _changes_since_0_2(stored: PointResults, repeat: int, point: Point) -> Iterator[str]:
    """What the same config led to in those releases, and does not now."""
    result = stored.results[repeat]
    has_other_rules = any(name in STORED.metrics_with_other_rules for name in point.metrics)
    if result.scored and has_other_rules and not point.request.has_catalog:
        yield "an earlier release marked answers by other rules"
    try:
        workload = build_workload(point, None)
    except Exception:  # the point has been checked, so the fault is that of the tokenizer's stand-in
        return
    is_regrouped = workload.has_turns and not any(row.get("turn") for row in stored.requests(repeat))
    as_text = result.config["client"][NAME_KEY] in STORED.clients_with_other_chats
    if is_regrouped or any(r.sampling or (as_text and isinstance(r.prompt, Chat)) for r in workload.requests):
        yield "an earlier release sent this file's rows otherwise"
