"""Loads on batching servers in virtual time, for the sentence that says why a point was slow."""

from dataclasses import dataclass
from random import Random

from inferlab import Request
from inferlab.plugins import RemoteEngine
from inferlab.plugins.metrics.gauges import Gauges
from support.batching_server import Shortcut, batching_fleet
from support.measuring import run

WORDS = {"overloaded": "replica", "preempted": "preemption", "KV cache was full": "cache", "queue": "queue"}


@dataclass(frozen=True)
class Varied:
    """Prompts of ids that share nothing. Their lengths and the answers' vary by up to `spread` either way."""

    count: int
    input_len: int
    output_len: int
    spread: float = 0.5

    def requests(self, context):
        chance = Random(context.seed)
        for number in range(self.count):
            input_len, output_len = (
                round(mean * chance.uniform(1 - self.spread, 1 + self.spread))
                for mean in (self.input_len, self.output_len)
            )
            yield Request([number] * input_len, max(1, output_len))


@dataclass(frozen=True)
class Shortcuts:
    """Calls whichever of the servers the load chose, without HTTP. Their gauges still go through it."""

    servers: list

    def connect(self, handle, connections):
        server = next(server for server in self.servers if server.url == handle.url)
        return Shortcut(server).connect(handle, connections)


def sampled(settings, dataset, program="vllm", **load):
    """The measurement of a load on a server for each of the settings."""
    with batching_fleet(settings, program=program) as servers:
        engine = RemoteEngine([server.url for server in servers])
        return run(None, dataset, Shortcuts(servers), engine=engine, metrics={"gauges": Gauges()}, **load)


def sentences(measurement):
    return [note.message for note in measurement.verdict.notes if note.code == "slow"]


def causes(measurement):
    """All that its sentences name."""
    return [cause for text in sentences(measurement) for words, cause in WORDS.items() if words in text]
