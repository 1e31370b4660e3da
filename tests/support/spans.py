"""Writes spans as OTLP/JSON, and checks a replay against their times without the code under test."""

import json
import random
from datetime import datetime
from typing import NamedTuple

from support.scripted_server import ScriptedServer

ORIGIN_NS = 1_790_000_000 * 10**9


class Recorded(NamedTuple):
    conversation: str
    start_s: float
    end_s: float


def any_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": key_values(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(any_value, value))}}
    if isinstance(value, int):
        return {"intValue": str(value)}
    return {"doubleValue" if isinstance(value, float) else "stringValue": value}


def key_values(fields):
    return [{"key": key, "value": any_value(value)} for key, value in fields.items() if value is not None]


def span(id_, start_s, end_s, tokens=(None, None), attributes=None, *, operation="chat", **fields):
    """`attributes` are named without their `gen_ai.`, unless they begin with `llm.`."""
    given = {"operation.name": operation, "usage.input_tokens": tokens[0], "usage.output_tokens": tokens[1]}
    named = {
        f"{'gen_ai.' * (n[:4] != 'llm.')}{n}": value for n, value in (given | (attributes or {})).items()
    }
    return {
        "traceId": "trace",
        "spanId": id_,
        "startTimeUnixNano": str(ORIGIN_NS + round(start_s * 1e9)),
        "endTimeUnixNano": str(ORIGIN_NS + round(end_s * 1e9)),
        "attributes": key_values(named),
    } | fields


def otlp_line(*spans, scope="test"):
    return (
        json.dumps({"resourceSpans": [{"scopeSpans": [{"scope": {"name": scope}, "spans": spans}]}]}) + "\n"
    )


def random_graph(seed, count):
    """A file's text, and its calls by their output lengths. Times are coarse, so that many are equal."""
    draw, calls = random.Random(seed), {}
    for tokens in draw.sample(range(1, count + 1), count):
        start_s = draw.randrange(count) / 8
        calls[tokens] = Recorded(draw.choice("ab"), start_s, start_s + draw.choice([1, 1, 2, 3, 12]) / 8)
    lines = (
        otlp_line(span(f"call {n}", start_s, end_s, (8, n), traceId=conversation))
        for n, (conversation, start_s, end_s) in calls.items()
    )
    return "".join(lines), calls


class WatchingServer(ScriptedServer):
    """Notes when each request came and when its answer ended."""

    def __enter__(self):
        self.seen = []
        return super().__enter__()

    async def _answer(self, request, body, began):
        response = await super()._answer(request, body, began)
        self.seen.append((body, began, self.clock.now()))
        return response


def lateness_s(calls, seen):
    """How long after it was due each call reached the server. `seen` has its two times there, by its key."""
    assert seen.keys() == calls.keys()
    first_s, origin_s = min(call.start_s for call in calls.values()), min(seen.values())[0]
    late_s = []
    for key, call in calls.items():
        ended = [
            k for k, c in calls.items() if c.conversation == call.conversation and c.end_s <= call.start_s
        ]
        pause_s = call.start_s - max((calls[k].end_s for k in ended), default=first_s)
        late_s.append(seen[key][0] - max((seen[k][1] for k in ended), default=origin_s) - pause_s)
    return late_s


def overlapping(times_s):
    """The pairs that were under way together, of calls given as their starts and ends."""
    return {
        (a, b)
        for a in times_s
        for b in times_s
        if a < b and max(times_s[a][0], times_s[b][0]) < min(times_s[a][1], times_s[b][1])
    }


def calls_in(path):
    """The answered chat spans of a recording, in the order of their starts. It may be in either form."""
    text = path.read_text()
    documents = map(json.loads, text.splitlines() if path.suffix == ".jsonl" else [text])
    calls = []
    for document in documents:
        for each in document.get("spans", ()):
            times = (datetime.fromisoformat(each[name]).timestamp() for name in ("start_time", "end_time"))
            calls.append(Recorded(each["trace_id"], *times))
        for scope in (scope for each in document.get("resourceSpans", ()) for scope in each["scopeSpans"]):
            for each in scope["spans"]:
                if each["name"] == "chat m":
                    times = (int(each[name]) / 1e9 for name in ("startTimeUnixNano", "endTimeUnixNano"))
                    calls.append(Recorded("trip", *times))
    return sorted(calls, key=lambda call: call.start_s)
