"""Recorded sessions of coding agents, as lengths, times and hashes of blocks."""

import itertools
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace

from inferlab import ConfigError, DatasetContext, Request, Session
from inferlab.plugins.datasets.files import files_at, read_rows
from inferlab.plugins.datasets.overflow import fit_trace
from inferlab.plugins.datasets.rows import Row, RowNotes
from inferlab.plugins.datasets.synthetic import key_of
from inferlab.plugins.datasets.traces import FAILED, Entry, SessionTrace, read_hashes, scaled, without

USUAL_BLOCK_SIZE = 64

Agent = list["Entry | Agent"]  # one within another is a subagent


@dataclass(frozen=True)
class _Trace:
    """One session, while it is read."""

    row: Row
    id: str | int
    block_size: int
    namespace: int  # keeps its hashes apart from those of other sessions
    places: Iterator[int]


@dataclass(frozen=True)
class WekaDataset(SessionTrace):
    """Weka's traces of coding agents: a JSON file for each session, or a folder of them."""

    def __post_init__(self) -> None:
        if not self.path:
            raise ConfigError("dataset=weka needs a file or a folder: set dataset.path")

    def requests(self, context: DatasetContext) -> list[Session]:
        notes = RowNotes()
        traces = itertools.islice(self._traces(), self.num_prompts)
        agents = [(trace.block_size, self._agent(trace.row, trace, 0.0, notes)) for trace in traces]
        entries = [entry for _, agent in agents for entry in _entries(agent)]
        if not entries:
            raise ConfigError(f"{self.path} holds no session with a request")
        notes.tell(context)
        fitted, source = iter(fit_trace(entries, self.overflow, context, "in")), self.source(context)

        def session(agent: Agent, chunk_len: float) -> Session:
            turns: list[Request | Session] = []
            skipped_s, awaits = 0.0, False  # what those that were left out would have waited for
            for step in agent:
                if isinstance(step, list):
                    turns.append(session(step, chunk_len))
                elif entry := next(fitted):
                    delay_s, awaits = (entry.delay_s or 0.0) + skipped_s, awaits or entry.awaits_subagents
                    entry = replace(entry, delay_s=delay_s, awaits_subagents=awaits)
                    turns.append(entry.request(source, chunk_len))
                    skipped_s, awaits = 0.0, False
                else:
                    skipped_s, awaits = skipped_s + (step.delay_s or 0.0), awaits or step.awaits_subagents
            return Session(turns)

        return [session(agent, block_size * self.length_scale) for block_size, agent in agents]

    def _traces(self) -> Iterator[_Trace]:
        files = files_at(str(self.path))
        hint = "A Weka trace is a JSON object with a list of `requests`."
        rows = (row for file in files for row in read_rows(str(file), ["requests"], hint))
        for place, row in enumerate(rows):
            block_size = USUAL_BLOCK_SIZE if row.get("block_size") is None else row.count("block_size")
            namespace = 0 if row.get("hash_id_scope") == "global" else key_of(f"session {place}")
            id_ = row.id("id")
            yield _Trace(row, place if id_ is None else id_, block_size, namespace, itertools.count(1))

    def _agent(self, parent: Row, trace: _Trace, ended_s: float, notes: RowNotes) -> Agent:
        """`ended_s` is when the last answer before it ended.

        A subagent's times count from the session's start or, in older traces, from its own. Those lie
        before `ended_s`, so it begins at once, as in Weka's own replay.
        """
        given = parent.get("requests")
        if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
            raise parent.error("requests", "it must be a list of objects, as in Weka's traces")
        agent: Agent = []
        is_first, awaits, failed_s = True, False, 0.0
        for fields in given:
            row = Row.of(parent.path, f"{trace.row.place}, request {next(trace.places)}", fields)
            if row.get("type") == "subagent":
                agent.append(self._agent(row, trace, ended_s, notes))
                awaits = awaits or row.get("status") != "async_launched"
                continue
            time_s, think_s = row.duration("t") or 0.0, row.duration("think_time")
            pause_s = max(0.0, time_s - ended_s) if think_s is None or is_first else think_s
            delay_s = failed_s + min(pause_s, math.inf if self.max_delay_s is None else self.max_delay_s)
            if entry := self._entry(row, trace, delay_s, notes):
                agent.append(replace(entry, awaits_subagents=awaits))
                awaits, failed_s = False, 0.0
            else:
                notes.add(row, FAILED)
                failed_s = delay_s
            is_first, ended_s = False, time_s + (row.duration("api_time") or 0.0)
        return agent

    def _entry(self, row: Row, trace: _Trace, delay_s: float, notes: RowNotes) -> Entry | None:
        input_len, output_len = row.count("in", least=0), self.output_len or row.count("out", least=0)
        if not (input_len and output_len):
            return None
        hashes = read_hashes(row, "hash_ids")
        if len(hashes) > math.ceil(input_len / trace.block_size):
            raise row.error(
                "hash_ids", f"{len(hashes)} blocks of {trace.block_size} are more than its {input_len} tokens"
            )
        if len(hashes) < input_len // trace.block_size - 1:
            notes.add(row, f"too few hashes for blocks of {trace.block_size}, so the rest shares nothing")
        keys = array("Q", (each ^ trace.namespace for each in hashes))
        keys.append(key_of(f"{trace.namespace} {trace.id} {row.place}"))  # a last, partial block has no hash
        output_len = self.output_len or scaled(output_len, self.length_scale)
        return Entry(
            without(row, "hash_ids"),
            scaled(input_len, self.length_scale),
            output_len,
            keys,
            trace.id,
            delay_s * self.time_scale,
        )


def _entries(agent: Agent) -> Iterator[Entry]:
    for step in agent:
        yield from _entries(step) if isinstance(step, list) else [step]
