"""Whether tool calls and JSON answers fit the schemas that their requests gave."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Any, ClassVar, NoReturn

from inferlab import Chat, Choice, Finding, MetricSpec, Record, Request, Run, ToolCall

CALLS, ANSWERS = "tool_call_validity", "json_validity"
ANY_OBJECT = {"type": "object"}
CUT = "they were cut off at the output length. Raise dataset.output_len"
MOST_CAUSES = 3

Schema = dict[str, Any] | bool
Mark = bool | str  # whether it is valid, or why that cannot be said


@dataclass(frozen=True)
class Validity:
    """The share of tool calls and of JSON answers that fit their schemas. It joins loads that ask for any."""

    headline: ClassVar[tuple[str, ...]] = (CALLS, ANSWERS)
    metric_specs: ClassVar[tuple[MetricSpec, ...]] = (
        MetricSpec(
            CALLS, MetricSpec.SHARE, "higher", "share of valid tool calls", needs="requests with tools"
        ),
        MetricSpec(
            ANSWERS,
            MetricSpec.SHARE,
            "higher",
            "share of valid JSON answers",
            needs="request.extra_body.response_format",
        ),
    )

    def suits_load(self, requests: Sequence[Request]) -> bool:
        """An answer that is made to go on past its end cannot be valid."""
        return any(_tools(each) or _format(each) for each in requests if not each.options.ignore_eos)

    def expected_names(self, requests: Sequence[Request]) -> list[str]:
        found = {CALLS: any(map(_tools, requests)), ANSWERS: any(map(_format, requests))}
        return [name for name, is_asked in found.items() if is_asked or not requests]

    def measure(self, run: Run) -> dict[str, float]:
        marked = list(map(_marks, run.completed))
        pooled = {name: [mark for marks in marked for mark in marks[name]] for name in self.headline}
        return _shares(pooled)

    def score_request(self, record: Record) -> dict[str, float]:
        return _shares(_marks(record)) if record.error is None else {}

    def check_run(self, run: Run, values: Mapping[str, float]) -> Iterator[Finding]:
        marks = [mark for record in run.completed for each in _marks(record).values() for mark in each]
        for cause, count in Counter(mark for mark in marks if isinstance(mark, str)).most_common(MOST_CAUSES):
            message = (
                f"the validities leave out {count} of {len(marks)} tool calls and JSON answers, as {cause}"
            )
            yield Finding("unverified", message)
        if not marks and any(_tools(record.request) for record in run.completed):
            yield Finding("unverified", f"there is no {CALLS}, as the server reported no call of a tool")


def _shares(marked: Mapping[str, list[Mark]]) -> dict[str, float]:
    judged = {name: [mark for mark in marks if isinstance(mark, bool)] for name, marks in marked.items()}
    return {name: fmean(marks) for name, marks in judged.items() if marks}


def _marks(record: Record) -> dict[str, list[Mark]]:
    request, marks = record.request, dict[str, list[Mark]]({CALLS: [], ANSWERS: []})
    tools, schema = _tools(request), _format(request)
    for choice in record.choices:
        if _has_calls(choice):
            name, fits = CALLS, [_is_valid_call(call, tools) for call in choice.tool_calls] or [False]
        elif schema:
            name, fits = ANSWERS, [_fits(choice.answer, schema)]
        else:
            continue
        # With `output_len_is_default` it had all the room in the context, and so would never have ended.
        was_cut = choice.finish_reason == "length" and not request.output_len_is_default
        marks[name] += [*fits[:-1], CUT if was_cut and fits[-1] is False else fits[-1]]
    return marks


def _has_calls(choice: Choice) -> bool:
    return bool(choice.tool_calls) or choice.finish_reason in ("tool_calls", "function_call")


def _is_valid_call(call: ToolCall, tools: Mapping[str, Schema | None]) -> Mark:
    """A tool with no schema takes any text. Servers send the arguments of a tool that needs none as ""."""
    if call.name not in tools:
        return False
    return (schema := tools[call.name]) is None or _fits(call.arguments or "{}", schema)


def _fits(text: str, schema: Schema) -> Mark:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no JSON")

    try:
        value = json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return _checker(json.dumps(schema))(value)


def _tools(request: Request) -> dict[str, Schema | None]:
    """The schema of each by its name, from the form of any of the three routes."""
    own = request.prompt.tools if isinstance(request.prompt, Chat) else ()
    fields = request.options.extra_body
    schemas: dict[str, Schema | None] = {}
    for tool in fields.get("tools", own) or fields.get("functions") or ():
        described = tool.get("function") or tool.get("custom") or tool
        schema = described.get("parameters") or described.get("input_schema")
        is_function = tool.get("type", "function") == "function"
        schemas[described.get("name")] = schema or (ANY_OBJECT if is_function else None)
    return schemas


def _format(request: Request) -> Schema | None:
    """The schema that the answer must fit, from the field of any of the three routes."""
    fields = request.options.extra_body
    nested = (fields.get(name) for name in ("text", "output_config"))
    asked = [
        fields.get("response_format"),
        *(each.get("format") for each in nested if isinstance(each, dict)),
    ]
    for each in asked:
        if isinstance(each, dict) and each.get("type") in ("json_schema", "json_object"):
            schema: Schema | None = (each.get("json_schema") or each).get("schema")
            return schema or ANY_OBJECT
    return None


@lru_cache(maxsize=1024)
def _checker(schema_text: str) -> Callable[[Any], Mark]:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    schema = json.loads(schema_text)
    kind = validator_for(schema, Draft202012Validator) if isinstance(schema, dict) else Draft202012Validator
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        cause = f"jsonschema cannot read their schema at {error.json_path}"
        return lambda value: cause
    validator = kind(schema, registry=Registry())  # the usual registry would fetch any URL in a `$ref`

    def check(value: Any) -> Mark:
        try:
            return validator.is_valid(value)
        except (Unresolvable, RecursionError):
            return "their schema has a $ref that leads outside it, or round in a circle"

    return check
