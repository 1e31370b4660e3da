"""One measurement, from dataset to verdict."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace

from inferlab.errors import ConfigError
from inferlab.load import Outcome
from inferlab.options import LoadOptions, RequestOptions
from inferlab.point import Point
from inferlab.preparing import Preparer
from inferlab.records import Handle, Record, Run
from inferlab.tokenizer import TokenizerUnknown
from inferlab.verdict import Evidence, Finding, Verdict, judge
from inferlab.workers import check_open_files, run_load
from inferlab.workload import build_workload


@dataclass(frozen=True)
class Measurement:
    records: list[Record]
    metrics_by_plugin: dict[str, dict[str, float]]  # empty if no request succeeded
    verdict: Verdict
    dataset_digest: str
    request: RequestOptions  # these two with the defaults that depend on the dataset decided
    load: LoadOptions

    @property
    def metrics(self) -> dict[str, float]:
        return {name: value for numbers in self.metrics_by_plugin.values() for name, value in numbers.items()}

    @property
    def failure(self) -> str | None:
        """Why no request succeeded, if none did."""
        if any(record.error is None for record in self.records):
            return None
        return self.verdict.reasons[0].message


def measure(point: Point, handle: Handle, progress: Callable[[int, int], None] | None = None) -> Measurement:
    """Empty the cache, warm up, send the load and judge it. `progress` gets (finished, all) requests."""
    notes = [Finding("engine", note) for note in handle.notes]

    def noting(code: str) -> Callable[[str], None]:
        return lambda message: notes.append(Finding(code, message))

    emptied = handle.reset_cache is not None and handle.reset_cache()
    if not emptied:
        noting("unverified")("the server's cache could not be emptied; made-up prompts were salted anew")
    salt = 0 if emptied else 1 + secrets.randbits(32)
    workload = build_workload(point, handle, salt, noting("dataset"))
    check_open_files(workload)

    def report(done: int) -> None:
        if progress:
            progress(done, len(workload.requests))

    report(0)
    warmups = Outcome()
    if workload.load.warmups:
        warmups = run_load(workload.warmups(salt), handle, nullcontext(), lambda done: None)
    watched: dict[str, object] = {}
    outcome = run_load(workload, handle, _watching(point, handle, watched), report)

    records = _count_missing_usage(outcome.records, workload.preparer, noting("unverified"))
    run = Run(records, workload.options, handle, noting("unverified"))
    metrics = {
        name: {
            key: float(value)
            for key, value in metric.measure(replace(run, watched=watched.get(name))).items()
        }
        for name, metric in (point.metrics.items() if run.completed else ())
    }
    names = [name for numbers in metrics.values() for name in numbers]
    verdict = judge(
        Evidence(outcome, warmups, len(workload.requests), workload.options, handle, names), notes
    )
    return Measurement(records, metrics, verdict, point.dataset_digest(), workload.options, workload.load)


def check(point: Point, handle: Handle | None = None) -> None:
    """Raise ConfigError for bad input. Without a handle, what needs the model is left for later."""
    if point.seed < 0:
        raise ConfigError(f"seed must be 0 or more, not {point.seed}")
    if point.in_process and point.load.workers > 1:
        raise ConfigError("load.workers must be 1 for a client that calls the engine in this process")
    with suppress(TokenizerUnknown):
        check_open_files(build_workload(point, handle))


@contextmanager
def _watching(point: Point, handle: Handle, watched: dict[str, object]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, metric in point.metrics.items():
            if watch := getattr(metric, "watch", None):
                watched[name] = stack.enter_context(watch(handle))
        yield


def _count_missing_usage(
    records: list[Record], preparer: Preparer, note: Callable[[str], None]
) -> list[Record]:
    """Where the server gave no counts, count with the tokenizer: chunks are not tokens."""

    def lacks_usage(record: Record) -> bool:
        return record.error is None and None in (record.prompt_tokens, record.output_tokens)

    def counted(record: Record) -> Record:
        output_tokens = sum(
            len(choice.token_ids or preparer.tokenizer.encode(choice.text, add_special_tokens=False))
            for choice in record.choices
        )
        return replace(record, prompt_tokens=record.expected_prompt_tokens, output_tokens=output_tokens)

    if not any(map(lacks_usage, records)):
        return records
    if not (preparer.counts_text or preparer.tokenizer.on_disk):
        note("tokens could not be counted. Set tokenizer= to count them")
        return records
    note("tokens were counted by the tokenizer")
    return [counted(record) if lacks_usage(record) else record for record in records]
