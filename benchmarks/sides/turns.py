"""What the sides of peers.py share. Each runs in its own Python, and is given a model and a precision.

A side reads a line of JSON for each piece of work, and answers with one.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Work:
    prompts: list[Any]  # texts to translate, or ids that are answered with exactly `max_tokens`
    max_tokens: int
    width: int
    together: bool  # or each prompt is sent when the one before has been answered
    settings: dict[str, Any] = field(default_factory=dict)  # of the side itself

    @property
    def is_translation(self) -> bool:
        return isinstance(self.prompts[0], str)

    def batches(self) -> list[list[Any]]:
        return [self.prompts] if self.together else [[prompt] for prompt in self.prompts]


def take_turns(version: str, prepare: Callable[[Work], Callable[[], list[Any]]]) -> None:
    """`prepare` is not timed. What it gives is, and that gives the best answer to each prompt."""
    for line in sys.stdin:
        work = Work(**json.loads(line))
        run = prepare(work)
        started = time.perf_counter()
        answers = run()
        seconds = time.perf_counter() - started
        if not work.is_translation and list(map(len, answers)) != [work.max_tokens] * len(work.prompts):
            sys.exit(f"{version} answered with {list(map(len, answers))} tokens")
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        turn = {"version": version, "seconds": seconds, "answers": answers, "peak_mb": peak_mb}
        print(json.dumps(turn), flush=True)
