"""Writes reference.md from the code: the config keys, presets, experiments, metrics and request fields.

python docs/make_reference.py
"""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_type_hints

import yaml
from omegaconf import MISSING
from pydantic import TypeAdapter

from inferlab.config.options import SweepOptions
from inferlab.config.registry import Offer, discover
from inferlab.config.schema import defaults_of, meanings_of_unset
from inferlab.config.sources import POINT_KEYS
from inferlab.contracts.metrics import MetricPlugin
from inferlab.contracts.specs import spec_of
from inferlab.engine.jobs import Stats
from inferlab.engine.requests.generation_config import (
    NOT_FOLLOWED,
    NOT_FOLLOWED_IN_SAMPLING,
    OtherNames,
    Seq2SeqParams,
)
from inferlab.engine.requests.metrics import Metrics, Totals
from inferlab.engine.requests.params import SEQ2SEQ_ONLY, UNSUPPORTED, ChatParams, CompletionParams
from inferlab.engine.server.replies import Delivery
from inferlab.measure.point import Point
from inferlab.plugins.metrics.server import COUNTERS, Server

ROOT = Path(__file__).resolve().parent.parent
REFERENCE = ROOT / "docs" / "reference.md"
KINDS = ("dataset", "client", "engine", "metric")
TYPES = {"string": "text", "boolean": "true, false", "object": "mapping", "array": "list"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
NEEDED_OPTIONS = {"goodput": {"ttft_ms": 1}, "cost": {"usd_per_hour": 1}}  # they refuse to run with none
ALSO_TEXT = ("prompt", "stop")  # the server puts a string in a list before it checks the field

OPENING = """\
# Reference

This page is made from the code by `python docs/make_reference.py`, so do not edit it by hand.
Set a key as `run KEY=VALUE`, or in an [experiment](sweeps.md#experiments).

- Config keys: [a point](#keys-of-a-point), [a sweep](#keys-of-a-sweep), [datasets](#datasets),
  [clients](#clients), [engines](#engines) and [metrics](#metrics)
- Packaged [presets](#presets) and [experiments](#experiments)
- The built-in server's [request fields](#the-servers-request-fields) and [metrics](#the-servers-metrics)"""


@dataclass(frozen=True)
class Key:
    name: str
    default: Any
    takes: str
    meaning: str


def reference() -> str:
    parts = [
        OPENING,
        "## Keys of a point",
        "Each of these, and each option of a plugin, can be swept.",
        key_table(point_keys()),
        "## Keys of a sweep",
        "These hold for all the points of a sweep, so they cannot be swept.",
        key_table(keys_of(SweepOptions)),
        *(part for kind in KINDS for part in plugins(kind)),
        *presets(),
        *experiments(),
        *request_fields(),
        *server_metrics(),
    ]
    return "\n\n".join(parts) + "\n"


def all_keys() -> list[Key]:
    options = [key for offer in built_in_plugins() for key in plugin_keys(offer)]
    return [*point_keys(), *keys_of(SweepOptions), *options]


def built_in_plugins() -> list[Offer]:
    return [offer for offer in discover().offers if offer.package == "inferlab"]


def point_keys() -> Iterator[Key]:
    return keys_of(Point, names=POINT_KEYS)


def plugin_keys(offer: Offer) -> Iterator[Key]:
    return keys_of(offer.cls, f"metric.{offer.name}." if offer.kind == "metric" else f"{offer.kind}.")


def keys_of(cls: type, prefix: str = "", names: Sequence[str] = ()) -> Iterator[Key]:
    """A field that is itself a dataclass is a group of keys."""
    defaults = defaults_of(cls) | meanings_of_unset(cls)
    annotations = get_type_hints(cls, include_extras=True)
    meanings = meanings_of(cls)
    for name in names or defaults:
        if is_dataclass(annotation := annotations[name]):
            yield from keys_of(annotation, f"{prefix}{name}.")
        else:
            takes = values_of(TypeAdapter(annotation).json_schema())
            yield Key(prefix + name, defaults[name], takes, meanings.get(name, ""))


def meanings_of(cls: type) -> dict[str, str]:
    """The docstring below each field, also of those that are inherited."""
    meanings = {}
    for base in filter(is_dataclass, reversed(cls.__mro__)):
        (definition,) = ast.parse(inspect.getsource(base)).body
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    meanings[name] = " ".join(text.split())
    return meanings


def values_of(schema: dict[str, Any]) -> str:
    """A JSON schema in a few words."""
    if "anyOf" in schema:
        return ", ".join(dict.fromkeys(map(values_of, schema["anyOf"])))
    if "enum" in schema or "const" in schema:
        return ", ".join(map(code, schema.get("enum") or [schema["const"]]))
    kind = schema.get("type", "object" if "$ref" in schema else "any value")
    words = TYPES.get(kind, kind)
    if most := schema.get("maxItems"):
        words += f" of {most}" if schema.get("minItems") == most else f" of up to {most:,}"
    if "maxLength" in schema:
        words += f" of up to {schema['maxLength']:,} characters"
    bounds = " and ".join(f"{sign} {schema[name]:,}" for name, sign in BOUNDS.items() if name in schema)
    return f"{words} {bounds}".strip()


def plugins(kind: str) -> Iterator[str]:
    root = yaml.safe_load((ROOT / "conf" / "config.yaml").read_text())
    (default,) = (entry[kind] for entry in root["defaults"] if isinstance(entry, dict) and kind in entry)
    choose = "Add one with `+metric=NAME`" if kind == "metric" else f"Choose one with `{kind}=NAME`"
    yield f"## {kind.capitalize()}s"
    spelt = f"[{','.join(default)}]" if isinstance(default, list) else default
    yield f"{choose}. The default is `{kind}={spelt}`."
    for offer in built_in_plugins():
        if offer.kind == kind:
            yield f"### `{kind}={offer.name}`"
            yield " ".join(inspect.getdoc(offer.cls).partition("\n\n")[0].split())
            if keys := list(plugin_keys(offer)):
                yield key_table(keys)
            if kind == "metric":
                yield metric_table(offer)
            if offer.cls is Server:
                yield from server_counters()


def metric_table(offer: Offer) -> str:
    plugin = spec_of(offer.cls(**NEEDED_OPTIONS.get(offer.name, {})), MetricPlugin)
    rows = ([code(spec.name), spec.title, spec.unit, spec.better] for spec in plugin.specs().values())
    return table(["metric", "title in reports", "unit", "better"], rows)


def server_counters() -> Iterator[str]:
    yield (
        "These are the counters that it reads, after a prefix such as `vllm:`. llama.cpp's "
        "`prompt_tokens_total` is read as `uncached_prompt_tokens_total`, and its "
        "`prompt_tokens_cached_total` as `cached_tokens_total`. `server_accept_length` is 1 + "
        "`spec_decode_num_accepted_tokens_total` / `spec_decode_num_drafts_total`, and for SGLang it is "
        "`generation_tokens_total` / `spec_verify_calls_total`."
    )
    rows = (
        [code(metric), " or ".join(code(f"{name}_total") for name in names)]
        for metric, names in COUNTERS.items()
    )
    yield table(["metric", "counter"], rows)


def presets() -> Iterator[str]:
    yield "## Presets"
    yield "A preset is a plugin with some options set. Choose it as you would a plugin, and override any key."
    for file in sorted((ROOT / "conf").glob("*/*.yaml")):
        yield f"### `{file.parent.name}={file.stem}`"
        yield f"```yaml\n{file.read_text()}```"


def experiments() -> Iterator[str]:
    def opening_comment(file: Path) -> str:
        lines = takewhile(lambda line: line.startswith("#"), file.read_text().splitlines())
        return " ".join(line.lstrip("# ") for line in lines)

    files = sorted((ROOT / "experiments").glob("*.yaml"))
    yield "## Experiments"
    yield "Choose one with `+experiment=NAME`."
    yield table(
        ["experiment", "question"],
        ([f"[`{file.stem}`](../experiments/{file.name})", opening_comment(file)] for file in files),
    )


def request_fields() -> Iterator[str]:
    def rows_of(*models: Any) -> list[tuple[str, ...]]:
        rows = {}
        for model in models:
            for name, schema in model.model_json_schema()["properties"].items():
                takes = ("text, " if name in ALSO_TEXT else "") + values_of(schema)
                rows[name] = (code(name), shown(schema.get("default", MISSING)), takes)
        return list(rows.values())

    completion, chat = rows_of(CompletionParams, Delivery), rows_of(ChatParams, Delivery)
    header = ["field", "default", "takes"]
    yield "## The server's request fields"
    yield "[The server's page](server.md#fields) explains them. Both routes take these:"
    yield table(header, (row for row in completion if row in chat))
    yield "`/v1/completions` also takes these:"
    yield table(header, (row for row in completion if row not in chat))
    yield "`/v1/chat/completions` also takes these:"
    yield table(header, (row for row in chat if row not in completion))
    yield "These fields are refused, unless their value switches them off:"
    yield listed(UNSUPPORTED)
    yield "An [encoder-decoder](encoder-decoders.md) also takes these. Its checkpoint has their defaults:"
    own = [row for row in rows_of(OtherNames, Seq2SeqParams) if row not in completion]
    yield table(["field", "takes"], ((name, takes) for name, _, takes in own))
    yield "It refuses these settings of transformers:"
    yield listed([*NOT_FOLLOWED, *NOT_FOLLOWED_IN_SAMPLING])
    yield "A decoder-only model refuses these:"
    yield listed(SEQ2SEQ_ONLY)


def listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(map(code, names)) + ".", 120)


def server_metrics() -> Iterator[str]:
    idle = SimpleNamespace(stats=Stats(decode_rows=0, total_pages=1), waiting=0)
    rows = []
    for family in Metrics(Totals(), idle).collect():
        names = (
            sample.name + "".join(f'{{{label}="{value}"}}' for label, value in sample.labels.items())
            for sample in family.samples
        )
        rows.append([", ".join(map(code, names)), family.documentation])
    yield "## The server's metrics"
    yield "`GET /metrics` gives these. A name that vLLM also has means the same."
    yield table(["name", "meaning"], rows)


def key_table(keys: Iterable[Key]) -> str:
    rows = ([code(key.name), shown(key.default), key.takes, key.meaning] for key in keys)
    return table(["key", "default", "takes", "meaning"], rows)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def shown(default: Any) -> str:
    return "required" if default == MISSING else code(default)


def code(value: Any) -> str:
    """A value as it is written on the command line."""
    text = value if isinstance(value, str) and value else json.dumps(value, separators=(",", ":"))
    return f"`{text}`"


if __name__ == "__main__":
    REFERENCE.write_text(reference(), encoding="utf-8")
