"""A server that knows the true figures of a load, in seeded mixes of speed, habits and faults."""

import asyncio
import random
from dataclasses import dataclass
from statistics import fmean

from aiohttp import web

from inferlab.plugins import ChatClient, CompletionsClient
from support.measuring import Words, alarms, run
from support.scripted_server import DONE, TOKEN, ScriptedServer, delta, event, stream, text

TOLERANCE = 0.05
# Each may be there or not, and none is a reason for a finding.
HABITS = ("opening", "ending", "blank tokens", "heartbeats", "parts", "running usage", "early stops")
REASONING = (None, None, "hidden", "shown")
CACHES = (None, "reset", "salt")
FAULTS = (
    *("buffered", "one chunk", "several to a chunk", "bursts"),
    *("no usage", "zero usage", "inflated usage", "short answers", "errors", "empty streams"),
    *("stale cache", "false reset", "slows down", "overload", "few slots", "few prompts"),
)
LATENCIES = ("mean_ttft_ms", "mean_ttfo_ms", "mean_tpot_ms", "mean_itl_ms", "mean_e2el_ms")
# The faults that make a point invalid, each with the only code that may. Its figures then stand for nothing.
INVALID_BY = {
    "short answers": "short_output",
    "errors": "errors",
    "empty streams": "errors",
    "stale cache": "cache_contamination",
    "false reset": "cache_contamination",
}
# The figures that a finding speaks of.
COVERS = {
    "coarse_stream": ("mean_ttft_ms", "mean_ttfo_ms", "mean_tpot_ms", "mean_itl_ms"),
    "queue_grew": LATENCIES,
    "slot_wait": LATENCIES,
    "unsteady": LATENCIES,
    "load_not_reached": ("request_throughput", "output_throughput"),
}


@dataclass(frozen=True)
class Scenario:
    seed: int
    fault: str | None
    habits: frozenset
    reasoning: str | None
    cache: str | None
    chat: bool
    ttft_s: float
    itl_s: float
    noise: float  # the sigma of a log-normal factor on each request's times
    slots: int  # requests that the server works on at once; others queue
    requests: int
    output_len: int
    load: dict

    @classmethod
    def of(cls, seed):
        """Even seeds are healthy, and odd ones take the faults in turn."""
        draw = random.Random(seed)
        fault = FAULTS[seed // 2 % len(FAULTS)] if seed % 2 else None
        ttft_s, itl_s, output_len = draw.uniform(0.1, 0.3), draw.uniform(0.01, 0.025), draw.randint(12, 32)
        slots, requests = draw.choice([2, 4, 8, 64]), draw.choice([12, 24, 48])
        capacity = min(slots, 8) / (ttft_s + output_len * itl_s)
        load = draw.choice(
            [{"concurrency": draw.choice([2, 4, 8])}, {"rate": capacity * draw.uniform(0.3, 0.7)}]
        )
        if fault == "overload":
            slots, requests = min(slots, 8), 64
            load = {"rate": capacity * draw.uniform(1.6, 3)}
        elif fault == "few slots":
            load = {"rate": 4 / (ttft_s + output_len * itl_s), "concurrency": 2}
        elif fault == "few prompts":
            load = {"concurrency": 4 * requests}
        elif fault == "slows down":
            slots, requests, load = 64, max(requests, 24), {"concurrency": draw.choice([2, 4])}
        if "rate" not in load and requests < 6 * load["concurrency"]:
            load["window"] = "all"
        if "rate" in load and fault != "overload":  # enough to outlast a few answers
            requests = max(requests, 24)
        chat = draw.random() < 0.6
        habits = frozenset(habit for habit in HABITS if draw.random() < 0.4)
        return cls(
            seed,
            fault,
            habits - {"early stops"} if fault == "short answers" else habits,
            draw.choice(REASONING) if chat else None,
            "stale" if fault in ("stale cache", "false reset") else draw.choice(CACHES),
            chat,
            ttft_s,
            itl_s,
            draw.choice([0, 0.1, 0.2]),
            slots,
            requests,
            output_len,
            load,
        )


@dataclass(frozen=True)
class Served:
    """What really happened to a request, in seconds from its arrival."""

    number: int
    arrived_s: float
    token_times_s: list  # of those that the client may see
    thoughts: int  # how many of them come before the answer proper
    tokens: int
    saved_s: float  # by a cache that should have been empty
    slowed: bool


class SimulatedServer(ScriptedServer):
    def __init__(self, scenario, *, virtual_time):
        super().__init__(
            script=self._generate,
            card={"owned_by": "vllm" if scenario.cache == "salt" else "someone"},
            can_reset=scenario.cache in (None, "reset"),
            elsewhere=self._say_yes if scenario.fault == "false reset" else None,
            virtual_time=virtual_time,
        )
        self.scenario, self.served = scenario, []
        self._slots = asyncio.Semaphore(scenario.slots)

    def truth(self, steady=None):
        """For each figure, the values that it would have to be near. None: no one value is true.

        `steady` holds the numbers of the requests that were taken for the steady state, if any were.
        """
        scenario, served = self.scenario, [s for s in self.served if steady is None or s.number in steady]
        if not served:
            return {}
        parts = [part for slowed in (False, True) if (part := [s for s in served if s.slowed == slowed])]
        truth = {name: [_latencies(part)[name] for part in parts] for name in LATENCIES}
        duration_s = max(s.arrived_s + s.token_times_s[-1] for s in served) - min(s.arrived_s for s in served)
        if steady:  # every user is always waiting for an answer
            duration_s = sum(each.token_times_s[-1] for each in served) / scenario.load["concurrency"]
        truth["request_throughput"] = [len(served) / duration_s]
        truth["output_throughput"] = [sum(each.tokens for each in served) / duration_s]
        truth["completed"] = [len(self.served)]
        truth["total_output_tokens"] = [sum(each.tokens for each in self.served)]
        if scenario.fault in ("overload", "few slots"):  # they depend on how long the load lasts
            truth |= dict.fromkeys(("mean_ttft_ms", "mean_e2el_ms"))
        if scenario.fault in ("few prompts", "short answers"):  # they are those of another load
            truth |= dict.fromkeys(("request_throughput", "output_throughput"))
        return truth

    async def _say_yes(self, request):
        return web.json_response({"error": "Unexpected endpoint or method"})

    async def _generate(self, request, body):
        arrived_s, scenario = self.clock.now(), self.scenario
        prompt = body.get("prompt") or body["messages"][0]["content"]
        number = int(prompt.split()[0])
        draw = random.Random(f"{scenario.seed} {number}")
        if number % 5 == 1 and scenario.fault == "errors":
            return web.json_response({"error": {"message": "out of memory"}}, status=500)
        if number % 5 == 1 and scenario.fault == "empty streams":
            return await stream(request, delta(role="assistant") if scenario.chat else text(""), DONE)

        key = prompt, body.get("cache_salt")
        saved_s = 0.7 * scenario.ttft_s if scenario.cache and key in self.cache else 0.0
        self.cache.add(key)
        slowed = scenario.fault == "slows down" and number >= scenario.requests // 2
        factor = draw.lognormvariate(0, scenario.noise) * (4 if slowed else 1)
        tokens = scenario.output_len
        if scenario.fault == "short answers":
            tokens //= 2
        elif "early stops" in scenario.habits:
            tokens = draw.randint(tokens * 2 // 3, tokens)
        answer = Answer(scenario, draw, tokens, len(prompt.split()))

        response = await stream(request)
        await response.write(answer.opening)
        async with self._slots:
            first_s = self.clock.now() + factor * (scenario.ttft_s - saved_s)
            times_s = []
            for step in range(answer.hidden, tokens):
                await asyncio.sleep(first_s + step * factor * scenario.itl_s - self.clock.now())
                times_s.append(self.clock.now() - arrived_s)
                if data := answer.after_token(step):
                    await response.write(data)
        self.served.append(Served(number, arrived_s, times_s, answer.thoughts, tokens, saved_s, slowed))
        return response


class Answer:
    """The bytes of one stream, in a scenario's dialect."""

    def __init__(self, scenario, draw, tokens, prompt_tokens):
        self._scenario, self._draw, self._tokens, self._prompt_tokens = scenario, draw, tokens, prompt_tokens
        self.hidden = tokens // 2 if scenario.reasoning == "hidden" else 0
        self.thoughts = tokens // 2 if scenario.reasoning == "shown" else 0
        self._text, self._unsent = "", b""

    @property
    def opening(self):
        habits = self._scenario.habits
        role = delta(role="assistant", content="") if self._scenario.chat and "opening" in habits else b""
        return role + b": ping\n\n" * ("heartbeats" in habits) or b"\n"

    def after_token(self, step):
        """What to send now."""
        fault, habits = self._scenario.fault, self._scenario.habits
        is_last, is_thought = step == self._tokens - 1, step < self.thoughts
        may_be_blank = "blank tokens" in habits and step > self.thoughts + self.hidden
        self._text += "" if may_be_blank and self._draw.random() < 0.3 else TOKEN
        to_a_chunk = {"one chunk": self._tokens, "several to a chunk": 3}.get(fault, 1)
        reason = "length" if self._tokens == self._scenario.output_len else "stop"
        if is_last or (step + 1) % to_a_chunk == 0:
            ends_here = is_last and "ending" not in habits
            self._unsent += self._chunk(self._text, is_thought, reason if ends_here else None, step + 1)
            self._text = ""
        if is_last:
            ending = self._chunk("", False, reason, self._tokens) if "ending" in habits else b""
            return self._unsent + ending + event({"choices": [], "usage": self._usage(self._tokens)}) + DONE
        if (step + 1) % {"buffered": self._tokens, "bursts": 4}.get(fault, 1):
            return b""
        data, self._unsent = self._unsent, b""
        return data

    def _chunk(self, piece, is_thought, finish_reason, so_far):
        scenario = self._scenario
        content = [{"type": "text", "text": piece}] if "parts" in scenario.habits else piece
        said = {"delta": {"reasoning_content": piece} if is_thought else {"content": content}}
        choice = {"index": 0, "finish_reason": finish_reason, **(said if scenario.chat else {"text": piece})}
        return event(
            {
                "choices": [choice],
                "usage": self._usage(so_far) if "running usage" in scenario.habits else None,
            }
        )

    def _usage(self, tokens):
        fault = self._scenario.fault
        if fault in ("no usage", "zero usage"):
            return None if fault == "no usage" else {"prompt_tokens": 0, "completion_tokens": 0}
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": tokens * (8 if fault == "inflated usage" else 1),
            "completion_tokens_details": {"reasoning_tokens": self.hidden + self.thoughts},
        }


def examine(seed, *, virtual_time=True):
    """Measure a scenario. Returns its alarms, and what is wrong with no finding on it."""
    scenario, sent_before = Scenario.of(seed), set()
    options = {"request": {"ignore_eos": "early stops" not in scenario.habits}, "sent_before": sent_before}
    dataset = Words(scenario.requests, scenario.output_len)
    client = ChatClient() if scenario.chat else CompletionsClient()
    with SimulatedServer(scenario, virtual_time=virtual_time) as server:
        if scenario.cache:  # an earlier point of the sweep
            run(server, Words(scenario.requests // 2, scenario.output_len), client, **options, concurrency=64)
            server.served.clear()
        measured = run(server, dataset, client, **options, **scenario.load)
        truth = server.truth(measured.in_window if measured.load.window == "steady" else None)

    codes = {finding.code for finding in measured.verdict.notes}
    covered = {name for code in codes for name in COVERS.get(code, ())}
    invalid_by, expected = (
        {reason.code for reason in measured.verdict.reasons},
        INVALID_BY.get(scenario.fault),
    )
    if invalid_by != ({expected} if expected else set()):
        return alarms(measured), {"verdict": (invalid_by, expected)}
    wrong = {
        name: (figure, values)
        for name, values in truth.items()
        if (figure := measured.metrics.get(name)) is not None
        and not (values and all(abs(figure - value) <= TOLERANCE * value for value in values))
        and name not in covered
        and not expected
    }
    return alarms(measured), wrong


def _latencies(served):
    def mean_ms(seconds_of):
        return 1000 * fmean(seconds_of(each.token_times_s, each) for each in served)

    gaps = sum(len(each.token_times_s) - 1 for each in served) / len(served)
    return {
        "mean_ttft_ms": mean_ms(lambda times_s, each: times_s[0] + each.saved_s),
        "mean_ttfo_ms": mean_ms(lambda times_s, each: times_s[each.thoughts] + each.saved_s),
        "mean_e2el_ms": mean_ms(lambda times_s, each: times_s[-1] + each.saved_s),
        "mean_tpot_ms": mean_ms(lambda times_s, each: (times_s[-1] - times_s[0]) / (len(times_s) - 1)),
        "mean_itl_ms": mean_ms(lambda times_s, each: times_s[-1] - times_s[0]) / gaps,
    }
