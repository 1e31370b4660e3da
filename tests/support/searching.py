"""Runs a capacity search against a server in virtual time, with no sweep around it."""

import re
from dataclasses import dataclass
from pathlib import Path

from inferlab.config.options import CapacityOptions, SweepOptions
from inferlab.results.files import Result
from inferlab.results.folder import PointResults
from inferlab.sweep.capacity import search_capacity
from support.measuring import run


@dataclass(frozen=True)
class Found:
    sentence: str
    trials: dict  # the measurements, by their load
    took_s: float  # of virtual time

    @property
    def capacity(self):
        match = re.match(r"Capacity: ([\d.]+) \S+ sustained", self.sentence)
        return float(match[1]) if match else None


def search(server, dataset, client, capacity, **options):
    """`capacity` holds the keys of that group, and `options` those of `measuring.run`."""
    asked, trials, began_s = SweepOptions(capacity=CapacityOptions(**capacity)), {}, server.clock.now()

    def measure(batch):
        ((override,),) = batch
        key, _, value = override.removeprefix("load.").partition("=")
        load = {"rate": float, "concurrency": int}[key](value)
        keys = {"warmups": 1, "timeout_s": 3600, key: load, **options}
        found = trials[load] = run(server, dataset, client, question=asked.question, **keys)
        stored = Result(
            config={},
            environment={},
            metrics=found.metrics,
            specs=found.specs,
            verdict=found.verdict,
            decision=found.decision,
        )
        return [PointResults(Path("point"), {f"load.{key}": load}, {0: stored}, {})]

    return Found(search_capacity(asked.capacity, [], measure), trials, server.clock.now() - began_s)
