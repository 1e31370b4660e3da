"""Reads OpenTelemetry's spans, from OTLP/JSON or from the flat form that inference-perf takes."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from inferlab import ConfigError
from inferlab.plugins.datasets.files import files_at, read_rows
from inferlab.plugins.datasets.rows import Row, by_plain_name, unpacked

Fields = dict[str, Any]
SpanKey = tuple[str, str]  # the ids of its trace and of itself

INPUT_MESSAGES, OUTPUT_MESSAGES = "gen_ai.input.messages", "gen_ai.output.messages"
HINT = "A file of spans is JSON with `resourceSpans`, as a collector's file exporter writes it, or `spans`."
GROUPS = ("resourcespans", "scopespans", "instrumentationlibraryspans", "resourcelogs", "scopelogs")
NAMES = (*GROUPS, "spans", "resourcemetrics", "attributes")  # a row has one of these
KEPT_ATTRIBUTES = ("gen_ai.", "llm.")
MESSAGE_EVENT = re.compile(r"gen_ai\.(\w+)\.message")
EVENTS_WITH_ATTRIBUTES = ("gen_ai.client.inference.", "gen_ai.content.")
HEX_ID = re.compile(r"(?:0x)?([0-9a-f]{16}|[0-9a-f]{32})", re.IGNORECASE)
BASE64_ID = re.compile(r"[A-Za-z0-9+/]{11}=|[A-Za-z0-9+/]{22}==")
ERROR_CODES = ("2", "ERROR", "STATUS_CODE_ERROR")


@dataclass(frozen=True, slots=True)
class Span:
    row: Row  # where it stands, with its times as the file has them
    key: SpanKey
    parent: SpanKey
    name: str
    scope: str  # the instrumentation that wrote it
    attributes: Fields  # those about models, with what its events and log records add
    has_failed: bool
    lost_attributes: bool  # as when it had more than the SDK's limit


class _Event(NamedTuple):
    """A span's event or a log record. Instrumentations write the same into either."""

    time: str
    name: str
    fields: Fields
    source: str  # its file and line


def read_spans(path: str) -> dict[SpanKey, Span]:
    """Those of a file or a folder, in any order. One that an exporter sent twice counts once."""
    spans: dict[SpanKey, Span] = {}
    events: dict[SpanKey, list[_Event]] = defaultdict(list)
    for row in (row for file in files_at(path) for row in read_rows(str(file), NAMES, HINT)):
        if row.fields and not any(map(row.has, NAMES)):
            raise ConfigError(f"{row.path}, {row.place}: it holds no spans. {HINT}")
        try:
            for is_span, fields, scope in _records(row.fields, ""):
                key, own_events = _key(fields, row), [fields]
                if is_span:
                    span = _span(fields, key, scope, row, len(spans))
                    if spans.get(span.key, span).row.fields != span.row.fields:  # only its id is the same
                        span = replace(span, key=(key[0], f"{key[1]} {span.row.fields}"))
                    spans.setdefault(key := span.key, span)
                    own_events = list(map(by_plain_name, fields.get("events") or ()))
                for event in filter(None, (_event(each, row) for each in own_events)):
                    events[key].append(event)
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ConfigError(f"{row.path}, {row.place}: a span is malformed ({cause}). {HINT}") from error
    for key in events.keys() & spans.keys():
        spans[key] = replace(spans[key], attributes=_told_by(events.pop(key)) | spans[key].attributes)
    return spans


def as_name(given: Any) -> str:
    """Half of a surrogate pair, which a limit on an attribute's length may leave, could not be stored."""
    return str(given).encode(errors="backslashreplace").decode()


def _records(group: Fields, scope: str) -> Iterator[tuple[bool, Fields, str]]:
    """The spans and log records at any depth. Each comes with whether it is a span, and with its scope."""
    scope = (group.get("scope") or {}).get("name", scope)
    for name in GROUPS:
        for inner in group.get(name) or ():
            yield from _records(by_plain_name(inner), scope)
    for name in ("spans", "logrecords"):
        for record in group.get(name) or ():
            yield name == "spans", by_plain_name(record), scope
    if "attributes" in group and "spans" not in group:  # a span by itself, as the console exporter prints it
        yield True, by_plain_name(group.get("context") or {}) | group, scope


def _key(fields: Fields, row: Row) -> SpanKey:
    return _id(fields.get("traceid") or row.get("trace_id") or row.path), _id(fields.get("spanid"))


def _id(given: Any) -> str:
    """OTLP/JSON has ids in hex. Protobuf's own printer writes them in base64."""
    text = as_name(given or "")
    if match := HEX_ID.fullmatch(text):
        return match[1].lower()
    return base64.b64decode(text).hex() if BASE64_ID.fullmatch(text) else text


def _span(fields: Fields, key: SpanKey, scope: str, row: Row, count: int) -> Span:
    trace_id, span_id = key[0], key[1] or f"number {count + 1}"
    place = f"{row.place}, span {as_name(fields.get('spanid') or span_id)}"
    times = {name: value for name, value in fields.items() if name.startswith(("starttime", "endtime"))}
    status, attributes = fields.get("status") or {}, _attributes(fields.get("attributes"))
    code = status.get("code", status.get("status_code")) if isinstance(status, dict) else status
    return Span(
        Row(row.path, place, {"trace_id": trace_id, "span_id": span_id}, times),
        (trace_id, span_id),
        (trace_id, _id(fields.get("parentspanid") or fields.get("parentid"))),
        str(fields.get("name") or ""),
        scope,
        _about_models(attributes),
        has_failed=str(code).upper() in ERROR_CODES or bool(attributes.get("error.type")),
        lost_attributes=int(fields.get("droppedattributescount") or 0) > 0,
    )


def _event(record: Fields, row: Row) -> _Event | None:
    attributes = _attributes(record.get("attributes"))
    name = str(record.get("eventname") or record.get("name") or attributes.get("event.name"))
    if not name.startswith("gen_ai."):
        return None
    body = _value(record.get("body") or {}) or attributes.get("gen_ai.event.content")
    if body and not isinstance(body := unpacked(body), dict):
        body = {"content": body}
    time = record.get("timeunixnano") or record.get("observedtimeunixnano") or ""
    return _Event(str(time), name, attributes | (body or {}), f"{row.path} {row.place}")


def _told_by(events: list[_Event]) -> Fields:
    """What a span's events say, as the attributes that newer instrumentations write."""
    attributes: Fields = {}
    messages: dict[str, list[Fields]] = defaultdict(list)
    sources: dict[str, str] = {}
    for time, name, fields, source in sorted(events, key=lambda event: (len(event.time), event.time)):
        # A prompt may hold one message twice, but only a batch that was sent again repeats another line's.
        if sources.setdefault(f"{time} {name} {fields}", source) != source:
            continue
        if role := MESSAGE_EVENT.fullmatch(name):
            messages[INPUT_MESSAGES].append({"role": role[1], "tool_call_id": fields.get("id")} | fields)
        elif name == "gen_ai.choice" and isinstance(answer := fields.get("message"), dict):
            messages[OUTPUT_MESSAGES].append(answer | {"role": "assistant"})
        elif name.startswith(EVENTS_WITH_ATTRIBUTES):
            attributes |= _about_models(fields)
    return {**messages, **attributes}


def _about_models(attributes: Fields) -> Fields:
    """Without the empty ones, as a table with fixed columns gives every span all attributes."""
    kept = ((name, value) for name, value in attributes.items() if name.startswith(KEPT_ATTRIBUTES))
    return {name: value for name, value in kept if value not in (None, "", [])}


def _attributes(given: Any) -> Fields:
    if isinstance(given, list):
        return {str(each["key"]): _value(each.get("value") or {}) for each in given}
    return dict(json.loads(given) if isinstance(given, str) else given or {})


def _value(wrapped: Any) -> Any:
    """What OTLP's `AnyValue` holds. JSON has its integers as strings, and its bytes in base64."""
    if not isinstance(wrapped, dict):
        return wrapped
    for kind, value in wrapped.items():
        if kind.startswith("array"):
            return list(map(_value, value.get("values") or ()))
        if kind.startswith("kvlist"):
            return _attributes(value.get("values") or [])
        return int(value) if kind.startswith("int") and str(value).lstrip("-").isdecimal() else value
    return None
