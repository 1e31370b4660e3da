"""Conversations of ids under one system prompt, sent to a fleet of batching servers in virtual time."""

import random
from dataclasses import dataclass

from inferlab import Request, Session
from inferlab.plugins import RemoteEngine, Replicas, Server
from support.batching import BLOCK_TOKENS, Settings
from support.batching_server import batching_fleet
from support.measuring import run

FOUR_ALIKE = (Settings(),) * 4


@dataclass(frozen=True)
class Conversations:
    """Of varied lengths and pauses. Each turn repeats the whole prompt before it, so the ideal is known."""

    seed: int = 0
    count: int = 30
    system_tokens: int = 256

    def requests(self, context=None):
        draw = random.Random(self.seed)

        def ids(count):
            return [draw.randrange(50_000) for _ in range(count)]

        system, sessions = ids(self.system_tokens), []
        for _ in range(self.count):
            prompt, turns = system, []
            for _ in range(2 + min(int(draw.expovariate(1 / 4)), 20)):
                prompt = prompt + ids(draw.randint(50, 400))
                turns.append(Request(prompt, draw.randint(2, 6), delay_s=draw.uniform(0.02, 0.4)))
            sessions.append(Session(turns))
        return sessions

    def ideal_hit_share(self):
        """Of one cache without bounds, which keeps whole blocks."""
        prompts = [[len(turn.prompt) for turn in session.turns] for session in self.requests()]
        held = [self.system_tokens] * (self.count - 1) + [n for lengths in prompts for n in lengths[:-1]]
        return sum(n // BLOCK_TOKENS * BLOCK_TOKENS for n in held) / sum(map(sum, prompts))


def run_on_fleet(dataset, routing, settings=FOUR_ALIKE, **load):
    """The measurement, and the servers."""
    with batching_fleet(settings) as servers:
        engine = RemoteEngine([server.url for server in servers])
        metrics = {"replicas": Replicas(), "server": Server()}
        return run(
            None, dataset, engine=engine, metrics=metrics, routing=routing, window="all", **load
        ), servers
