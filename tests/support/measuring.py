"""Measures a point against a scripted server, with small defaults."""

import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

from inferlab import Record, Request, RequestOptions
from inferlab.contracts.findings import WARNINGS
from inferlab.contracts.options import LoadOptions
from inferlab.measure.dry_run import check
from inferlab.measure.measurement import measure
from inferlab.measure.point import Point, Question
from inferlab.plugins import CompletionsClient, Latency, RemoteEngine, Sessions, Throughput


@dataclass(frozen=True)
class Ids:
    """Prompts that share nothing and need no tokenizer."""

    count: int = 1
    input_len: int = 8
    output_len: int = 3
    times_s: tuple = ()

    def requests(self, context):
        for index in range(len(self.times_s) or self.count):
            prompt = list(range(index, index + self.input_len))
            yield Request(prompt, self.output_len, self.times_s[index] if self.times_s else None)


@dataclass(frozen=True)
class Words:
    """Texts that share nothing, and are the same each time, as a file's are."""

    count: int = 1
    output_len: int = 3

    def requests(self, context):
        return [Request(f"{index} " * 40, self.output_len) for index in range(self.count)]


@dataclass(frozen=True)
class Overworked:
    """A client whose process spends 30 ms on each request, for a server that takes no time."""

    @asynccontextmanager
    async def connect(self, handle, connections):
        async def send(request):
            time.sleep(0.03)
            return Record(time.perf_counter(), time.perf_counter(), prompt_tokens=8, output_tokens=3)

        yield send


def run(
    server,
    dataset=None,
    client=None,
    *,
    metrics=None,
    request=None,
    model=None,
    tokenizer=None,
    engine=None,
    log_path=None,
    sent_before=None,
    seed=0,
    question=None,
    **load,
):
    point = Point(
        dataset or Ids(),
        client or CompletionsClient(),
        engine or RemoteEngine(server.url),
        {"latency": Latency(), "throughput": Throughput(), **(metrics or {})},
        model=model,
        automatic_metrics={"sessions": Sessions()},
        tokenizer=tokenizer,
        seed=seed,
        question=question or Question(),
        request=RequestOptions(**request or {}),
        load=LoadOptions(**{"warmups": 0, "timeout_s": 300, **load}),
    )
    check(point)
    with point.engine.start(point.launch(log_path)) as handle:
        return measure(point, handle, sent_before=sent_before)


def reasons(measurement):
    """The verdict's codes, but for client_lag, which a busy test machine can raise at any time."""
    return {reason.code for reason in measurement.verdict.reasons} - {"client_lag"}


def alarms(measurement):
    """What a table's verdict would show, by code. Only in virtual time is all of it certain."""
    verdict = measurement.verdict
    shown = [*verdict.reasons, *(note for note in verdict.notes if note.code in WARNINGS)]
    return {finding.code: finding.message for finding in shown}


def notes(measurement):
    return " | ".join(f"{note.code}: {note.message}" for note in measurement.verdict.notes)
