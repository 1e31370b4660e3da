"""Prepares a server for a load: warms it up, and learns how to spread a closed loop's users over a cycle.

Warm-ups have the sizes of the measured requests, but are shuffled, so that a cache learns nothing of those.
"""

import itertools
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from statistics import median
from typing import Any, TypeVar

from inferlab.contracts.engines import Handle
from inferlab.contracts.options import DEFAULT_CONCURRENCY, LoadOptions
from inferlab.contracts.requests import Chat, Prompt, Request, Session
from inferlab.load.arrivals import random_phases
from inferlab.load.plan import Outcome, Ramp
from inferlab.load.workers import run_load
from inferlab.measure.planning import Workload
from inferlab.measure.preparing import Expected
from inferlab.measure.window import FEWEST_FOR_EACH_USER

OPEN_OUTPUT_LEN = 128  # a model may never end its answer to shuffled words
ROUND_HEAD = 8  # how many tokens or words are shuffled in the round that times a cycle
TO_SPARE_A_ROUND = 6  # sessions for each user
KNOWN_SHARE = 1 / 3  # of a session's length: its think time and first turn must be at least that

T = TypeVar("T")


def warm_up(workload: Workload, handle: Handle, seed: int, salt: int) -> tuple[list[Expected], Ramp | None]:
    """Gives all the prompts that it sent, and how the load is to begin."""
    firsts, sent = [request for request in workload.requests if request.turn == 0], list[Expected]()
    users, asked = workload.cap or DEFAULT_CONCURRENCY, workload.load
    load = LoadOptions(users, timeout_s=asked.timeout_s, retries=asked.retries)

    def send(requests: list[Request], to: Handle) -> Outcome:
        plan = Workload([Session([each]) for each in requests], None, load, workload.preparer).plan()
        outcome = run_load(plan, to, nullcontext(), lambda tally: None)
        sent.extend(outcome.summaries.values())
        return outcome

    def send_round() -> Outcome:
        """One for each user. All are shuffled alike, so they share prefixes as the real prompts do."""
        requests = [_shuffled(each, random.Random(salt + 1), ROUND_HEAD) for each in firsts[:users]]
        return send(list(map(_cut_short, requests)) if handle.speculates else requests, handle)

    if asked.warmups and not handle.simulation:  # which is never cold
        shuffler = random.Random(salt)
        chosen = list(itertools.islice(itertools.cycle(firsts), asked.warmups))
        # A router has a slow first request too.
        for server in (*handle.servers, handle) if handle.router else handle.servers:
            send([_shuffled(each, shuffler) for each in chosen], server)
    return sent, _ramp(workload, seed, send_round)


def _ramp(workload: Workload, seed: int, send_round: Callable[[], Outcome]) -> Ramp | None:
    """None if all are to begin at once.

    The load's own first round shows the cycle best. A load that cannot spare one sends a round of warm-ups.
    """
    load, users, sessions = workload.load, workload.load.users or 0, len(workload.sessions)
    if load.window != "steady" or users < 2 or sessions < FEWEST_FOR_EACH_USER * users:
        return None
    phases = random_phases(users, seed)
    can_spare = sessions >= TO_SPARE_A_ROUND * users and not load.duration_s
    cycle_s = _cycle_s(workload, send_round()) if load.warmups and not can_spare else None
    if cycle_s is None:
        return Ramp(phases) if workload.has_turns or sessions >= (FEWEST_FOR_EACH_USER + 1) * users else None
    is_too_short = load.duration_s is not None and load.duration_s < FEWEST_FOR_EACH_USER * cycle_s
    return None if is_too_short else Ramp(phases, cycle_s)


def _cycle_s(workload: Workload, warmups: Outcome) -> float | None:
    """None if the warm-ups, which are only first turns, show too little of a session."""
    if not (latencies_s := [e.finished_s - e.sent_s for e in warmups.exchanges if e.record.error is None]):
        return None
    in_a_row = [request for request in workload.requests if not request.overlaps]  # others run beside these
    think_s = sum(request.delay_s or 0.0 for request in in_a_row) / len(workload.sessions)
    latency_s, turns = median(latencies_s), len(in_a_row) / len(workload.sessions)
    return think_s + latency_s if think_s + latency_s >= KNOWN_SHARE * (think_s + turns * latency_s) else None


def _shuffled(request: Request, shuffler: random.Random, head: int | None = None) -> Request:
    """With a `head`, only so many tokens or words at the start are shuffled, so the answer stays alike."""
    if request.output_len_is_default:
        request = replace(request, output_len=min(request.output_len, OPEN_OUTPUT_LEN))
    parts = [_shuffled(part, shuffler, head) for part in request.parts]
    return replace(request, prompt=_prompt(request.prompt, shuffler, head), parts=parts, turn=0, delay_s=None)


def _cut_short(request: Request) -> Request:
    """Ids that end elsewhere get another answer, so a server cannot draft the measured one from it."""
    prompt = request.prompt
    if isinstance(prompt, str | Chat):
        return request
    return replace(request, prompt=prompt[: max(ROUND_HEAD, len(prompt) - 2 * ROUND_HEAD)])


def _prompt(prompt: Prompt, shuffler: random.Random, head: int | None) -> Prompt:
    if isinstance(prompt, str):
        return _words(prompt, shuffler, head)
    if isinstance(prompt, Chat):
        return replace(prompt, messages=[_message(message, shuffler, head) for message in prompt.messages])
    first, *rest = prompt  # the first may be the start token
    return [first, *_mixed(rest, shuffler, head)]


def _message(message: dict[str, Any], shuffler: random.Random, head: int | None) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": _words(content, shuffler, head)} if isinstance(content, str) else message


def _words(text: str, shuffler: random.Random, head: int | None) -> str:
    return f"{shuffler.randrange(1000)} {' '.join(_mixed(text.split(' '), shuffler, head))}"[: len(text)]


def _mixed(items: list[T], shuffler: random.Random, head: int | None) -> list[T]:
    mixed = items[:head]
    shuffler.shuffle(mixed)
    return mixed + items[len(mixed) :]
