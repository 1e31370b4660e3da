"""Loads unlike the probe's, at a share of a batching server's capacity: measured, and predicted."""

import csv
import itertools
import json
import random
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from inferlab.config.compose import Composer
from inferlab.config.points import build_point
from inferlab.config.registry import discover
from inferlab.measure.dry_run import check
from inferlab.measure.measurement import measure
from support.batching_capacity import Turn, backlog_capacity, users_capacity

TIMES = ("ttft", "tpot", "e2el")
# How far a prediction may lie from the measurement, as a share of that.
TOLERANCES = {
    "output_throughput": 0.1,
    **{f"mean_{name}_ms": 0.1 for name in TIMES},
    **{f"p99_{name}_ms": 0.25 for name in TIMES},
}
HASHED_TOKENS = 512  # in Mooncake's trace


@dataclass(frozen=True)
class Trace:
    """The first rows of a trace. It keeps its bursts, so a share of capacity is that of its mean rate."""

    preset: str  # azure or mooncake
    path: Path
    rows: int
    length_scale: float = 1.0

    def capacity(self, settings):
        return backlog_capacity(settings, [turn for _, turn in self._fitting(settings)])

    def overrides(self, settings, rate):
        time_scale = sum(1 for _ in self._fitting(settings)) / rate / self.span_s()
        options = {"path": self.path, "num_prompts": self.rows, "length_scale": self.length_scale}
        options |= {"time_scale": f"{time_scale:.5f}", "overflow": "skip"}
        return [f"dataset={self.preset}", *(f"dataset.{key}={value}" for key, value in options.items())]

    def span_s(self):
        first, *_, last = itertools.islice(self._rows(), self.rows)
        return last[0] - first[0]

    def _fitting(self, settings):
        chunk_len = round(HASHED_TOKENS * self.length_scale)
        for time_s, *lengths, hashes in itertools.islice(self._rows(), self.rows):
            prompt_len, output_len = (max(1, round(int(each) * self.length_scale)) for each in lengths)
            if prompt_len + output_len <= settings.context_len:
                prompt = [key for key in hashes for _ in range(chunk_len)][:prompt_len]
                yield time_s, Turn(prompt, [-1] * output_len)

    def _rows(self):
        with self.path.open(newline="") as file:
            if self.preset == "mooncake":
                for row in map(json.loads, file):
                    yield row["timestamp"] / 1000, row["input_length"], row["output_length"], row["hash_ids"]
                return
            for number, row in enumerate(csv.DictReader(file)):
                time_s, tokens = datetime.fromisoformat(row["TIMESTAMP"]).timestamp(), row["ContextTokens"]
                yield time_s, tokens, row["GeneratedTokens"], [number] * (int(tokens) // HASHED_TOKENS + 1)


@dataclass(frozen=True)
class Chats:
    """Conversations under one system prompt, which begin at random. Each turn holds the server's answers."""

    least_sessions: int = 200
    least_s: float = 30  # for which they keep beginning, so that the rate is reached
    turns: int = 4
    prefix_len: int = 300
    input_len: int = 200
    output_len: int = 100
    range_ratio: float = 0.8
    think_time_s: tuple = (0.5, 3)

    def capacity(self, settings):
        return users_capacity(settings, self._sessions())

    def overrides(self, settings, rate):
        names = ("turns", "prefix_len", "input_len", "output_len", "range_ratio")
        return [
            *(f"dataset.{name}={getattr(self, name)}" for name in names),
            f"dataset.num_prompts={max(self.least_sessions, round(rate * self.least_s))}",
            *("client=chat", f"load.rate={rate:.4f}", f"load.think_time_s={list(self.think_time_s)}"),
        ]

    def _sessions(self):
        draw = random.Random(0)

        def around(mean):
            return round(mean * draw.uniform(1 - self.range_ratio, 1 + self.range_ratio))

        for number in itertools.count(1):
            history, turns = [0] * self.prefix_len, []
            for _ in range(self.turns):
                prompt, answer = history + [number] * around(self.input_len), [-1] * around(self.output_len)
                turns.append(Turn(prompt, answer, draw.uniform(*self.think_time_s) if turns else 0.0))
                history = prompt + answer
            yield turns


def measured(url, overrides):
    return _measurement(["engine=remote", f"engine.url={url}", *overrides])


def predicted(profile, overrides):
    return _measurement(["engine=simulated", f"engine.profile={profile}", *overrides])


def _measurement(overrides):
    """What `run` would store for these overrides."""
    composer = Composer(discover(), overrides)
    point = build_point(composer.point([]).config, composer.registry)
    check(point)
    with point.engine.start(point.launch(None)) as handle:
        return measure(point, handle)
