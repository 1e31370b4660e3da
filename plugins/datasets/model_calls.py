"""Finds the calls to a model among spans, by OpenTelemetry's GenAI conventions, old and new."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from inferlab import ConfigError
from inferlab.plugins.datasets.rows import Row, RowNotes
from inferlab.plugins.datasets.spans import INPUT_MESSAGES, Span, SpanKey, as_name

CALLS = ("chat", "text_completion", "generate_content", "completion")
AGENTS = ("invoke_agent", "invoke_workflow", "execute_tool")  # a tool that calls a model is a subagent
NO_CALLS = (*AGENTS, "create_agent", "embeddings", "embedding", "retrieval", "rerank")
OLD_KIND = "llm.request.type"  # OpenLLMetry's name for the operation
CONVERSATION_ID = "gen_ai.conversation.id"
INPUT_TOKENS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens")
OUTPUT_TOKENS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")
CACHE_READS = ("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens")
CACHE_WRITES = ("gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_creation_input_tokens")
PROMPTS = (INPUT_MESSAGES, "gen_ai.prompt", "gen_ai.prompt.0.content")
NO_TIME = "it is missing, and a model call needs the times at which it began and ended"
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
LEAST_DATE_NS = 10**17  # in 1973. A date in any coarser unit is a smaller number


@dataclass(frozen=True, slots=True)
class Call:
    """A request to a model, and its answer."""

    span: Span
    start_ns: int
    end_ns: int
    conversation: str
    agent_span: SpanKey | None  # the run of an agent or a tool that made it
    agent_name: str
    model: str
    is_completion: bool  # whether its prompt is a text, with no chat template
    input_len: int | None
    output_len: int | None

    def order(self) -> tuple[int, int, SpanKey]:
        return self.start_ns, self.end_ns, self.span.key


@dataclass(frozen=True, slots=True)
class _Setting:
    """What a span takes from those around it."""

    conversation: str = ""
    agent_span: SpanKey | None = None
    agent_name: str = ""
    call_above: SpanKey | None = None  # the nearest model call among its ancestors


def find_calls(spans: Mapping[SpanKey, Span], path: str, notes: RowNotes) -> list[Call]:
    """In the order in which they began."""
    settings = _settings(spans)
    leaves = list(_leaves(spans, settings))
    if not leaves:
        firsts = (f", such as {span.row.path}, {span.row.place}" for span in spans.values())
        raise ConfigError(
            f"{path} holds no model call among its {len(spans)} spans{next(firsts, '')}. A model call has a "
            f"gen_ai.operation.name of {', '.join(CALLS[:3])}, or else {OUTPUT_TOKENS[0]}"
        )
    answered = []
    for span in leaves:
        if span.has_failed and not count_in(span, *OUTPUT_TOKENS):
            notes.add(span.row, "left out, as they had failed when they were recorded")
        else:
            answered.append(span)
    if not answered:
        raise leaves[0].row.error("status", "this model call failed, and so did every other")
    named: dict[str, set[str]] = defaultdict(set)
    for (trace_id, _), setting in settings.items():
        if setting.conversation:
            named[trace_id].add(setting.conversation)
    # Where a trace names one conversation, that is the one of all its calls.
    usual = {trace_id: min(ids) for trace_id, ids in named.items() if len(ids) == 1}
    calls = (_call(span, settings[span.key], usual.get(span.key[0], span.key[0])) for span in _once(answered))
    return sorted(calls, key=Call.order)


def count_in(span: Span, *names: str) -> int | None:
    """The number in the first of these attributes that a span has."""
    for name in filter(span.attributes.__contains__, names):
        return Row.of(span.row.path, span.row.place, {name: span.attributes[name]}).count(name, least=0)
    return None


def _operation(span: Span) -> str:
    """The conventions also begin a span's name with it."""
    given = span.attributes.get("gen_ai.operation.name") or span.attributes.get(OLD_KIND)
    return str(given or (span.name.partition(" ")[0] if span.attributes else "")).lower()


def _is_call(span: Span) -> bool:
    operation, attributes = _operation(span), span.attributes
    if operation in CALLS or operation in NO_CALLS:
        return operation in CALLS
    # Frameworks put the sums of their calls' tokens on spans of other kinds, which name no model.
    may_be = _model(span) or "gen_ai.operation.name" not in attributes
    return (
        bool(may_be)
        and "embed" not in operation
        and not attributes.keys().isdisjoint((*OUTPUT_TOKENS, *PROMPTS))
    )


def _model(span: Span) -> str:
    return as_name(
        span.attributes.get("gen_ai.request.model") or span.attributes.get("gen_ai.response.model") or ""
    )


def _settings(spans: Mapping[SpanKey, Span]) -> dict[SpanKey, _Setting]:
    """Parents come before their children. There is no recursion, as a trace may be thousands deep."""
    settings: dict[SpanKey, _Setting] = {}
    for key in spans:
        line: dict[SpanKey, Span] = {}  # it and its ancestors, up to one that is known
        while key in spans and key not in settings:
            if key in line:
                raise spans[key].row.error("parentSpanId", "its parents form a cycle that leads back to it")
            line[key] = spans[key]
            key = spans[key].parent
        for span in reversed(line.values()):
            around, attributes = settings.get(span.parent, _Setting()), span.attributes
            settings[span.key] = _Setting(
                as_name(attributes.get(CONVERSATION_ID, around.conversation)),
                span.key if _operation(span) in AGENTS else around.agent_span,
                str(attributes.get("gen_ai.agent.name", around.agent_name)),
                span.parent if span.parent in spans and _is_call(spans[span.parent]) else around.call_above,
            )
    return settings


def _leaves(spans: Mapping[SpanKey, Span], settings: Mapping[SpanKey, _Setting]) -> Iterator[Span]:
    """The model calls with none inside. A framework's span around a single one may know more of it."""
    wrappers: dict[SpanKey, SpanKey | None] = {}  # of every call
    answered_inside: dict[SpanKey | None, int] = defaultdict(int)
    for key in (key for key in settings if _is_call(spans[key])):
        wrapper = settings[key].call_above
        while wrapper and _follows(spans[key], spans[wrapper]):
            wrapper = wrappers[wrapper]
        wrappers[key] = wrapper
        answered_inside[wrapper] += not spans[key].has_failed
    for key in (key for key in wrappers if key not in answered_inside):
        span, agent_span = spans[key], settings[key].agent_span
        wrapper = None if span.has_failed else wrappers[key]
        while wrapper and answered_inside[wrapper] == 1 and settings[wrapper].agent_span == agent_span:
            span, wrapper = _filled_in(span, spans[wrapper]), wrappers[wrapper]
        yield span


def _follows(span: Span, ancestor: Span) -> bool:
    """Some recordings name the turn before as a call's parent. Clocks differ, so its middle decides."""
    return sum(_times_ns(span.row)) > 2 * _times_ns(ancestor.row)[1]


def _once(calls: list[Span]) -> Iterable[Span]:
    """Two instrumentations may record one call side by side. The inner span is nearer to the server."""
    kept: dict[SpanKey, Span] = {}
    by_answer: dict[tuple[str, str], SpanKey] = {}
    times_ns = {span.key: _times_ns(span.row) for span in calls}
    for span in sorted(calls, key=lambda span: (-times_ns[span.key][0], times_ns[span.key][1])):
        answer_id = span.attributes.get("gen_ai.response.id")
        key = by_answer.setdefault((span.key[0], str(answer_id)), span.key) if answer_id else span.key
        inner = kept.get(key, span)
        if inner.scope != span.scope and times_ns[inner.key][1] <= times_ns[span.key][1]:
            kept[key] = _filled_in(inner, span)
        else:
            kept[span.key] = span
    return kept.values()


def _filled_in(span: Span, other: Span) -> Span:
    lost = span.lost_attributes or other.lost_attributes
    return replace(span, attributes=other.attributes | span.attributes, lost_attributes=lost)


def _call(span: Span, setting: _Setting, usual_conversation: str) -> Call:
    input_len, output_len = count_in(span, *INPUT_TOKENS), count_in(span, *OUTPUT_TOKENS)
    # The conventions count cached tokens as input. Anthropic does not, and some instrumentations follow it.
    cached = (count_in(span, *CACHE_READS) or 0) + (count_in(span, *CACHE_WRITES) or 0)
    if input_len is not None and input_len < cached:
        input_len += cached
    return Call(
        span,
        *_times_ns(span.row),
        conversation=setting.conversation or usual_conversation,
        agent_span=setting.agent_span,
        agent_name=setting.agent_name,
        model=_model(span),
        is_completion=_operation(span) == "text_completion" or span.attributes.get(OLD_KIND) == "completion",
        input_len=input_len or None,
        output_len=output_len if input_len or output_len else None,  # a stream with no usage may have zeros
    )


def _times_ns(row: Row) -> tuple[int, int]:
    start_ns, end_ns = _time_ns(row, "start"), _time_ns(row, "end")
    if not end_ns or (not start_ns and end_ns > LEAST_DATE_NS):  # protobuf has 0 for what is not set
        raise row.error(f"{'start' if end_ns else 'end'}TimeUnixNano", NO_TIME)
    if end_ns < start_ns:
        raise ConfigError(f"{row.path}, {row.place}: its end time lies before its start time")
    return start_ns, end_ns


def _time_ns(row: Row, which: str) -> int:
    in_otlp, flat = f"{which}TimeUnixNano", f"{which}_time"
    name = flat if row.has("start_time") or row.has("end_time") else in_otlp
    if (given := row.get(name)) is None:
        raise row.error(name, NO_TIME)
    with suppress(ValueError, TypeError, OverflowError):
        if (time_ns := int(given)) >= (0 if name == in_otlp else LEAST_DATE_NS):
            return time_ns
    try:
        date = datetime.fromisoformat(str(given).strip())
    except ValueError:
        raise row.must_be(name, "nanoseconds since 1970, or a date such as 2026-01-31T12:00:00.5Z") from None
    return (date.replace(tzinfo=date.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1) * 1000
