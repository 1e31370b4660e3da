"""Refuses what a route cannot send, and turns a server's refusal into what to do, in words of our own."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from inferlab import ConfigError, RequestOptions

BUSY = (429, 502, 503, 504, 529)
OPENING_BYTES = 1024
BUSY_EVENT = re.compile(rb'"(overloaded_error|server_is_overloaded|rate_limit_error|rate_limit_exceeded)"')
# A field that is not listed is removed through request.extra_body.
SETTING_WITHOUT = {
    "temperature": "request.temperature=null",
    "top_p": "request.top_p=null",
    "ignore_eos": "request.ignore_eos=false",
    "min_tokens": "request.ignore_eos=false",
    "logprobs": "request.logprobs=null",
    "top_logprobs": "request.logprobs=null",
    "n": "request.n=1 request.beam_width=1",
    "use_beam_search": "request.beam_width=1",
    "beam_width": "request.beams_returned=null",
    "structured_outputs": "request.choices_path to another file, or to null",
    "catalog": "request.catalog to a name that the server has loaded, or to null",
    "length_penalty": "request.length_penalty=null",
    "stream": "request.stream=false",
    "truncate_prompt_tokens": "request.truncate_prompt_tokens=null",
    "truncation_side": "request.truncation_side=null",
    "truncation_strategy": "request.truncation_strategy=tokens",
    "detokenize": "request.detokenize=true",
    "return_token_ids": "request.detokenize=true request.extra_body.return_token_ids=null",
    "detokenize_candidates": "request.detokenize_candidates=false",
}
LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
SGLANG_FIELDS = ("text", "input_ids", "sampling_params")
UNKNOWN = re.compile(
    r"unsupported|not supported|unknown|unrecognized|unexpected|not permitted|not allowed", re.I
)
TOO_LOW = re.compile(r"minimum|at least|greater than .{0,12}budget", re.I)
NO_STRING = re.compile(r"string|array|sequence|unmarshal|deserializ|untagged|token id", re.I)
SIGN_OF_KIND = {
    "too long for the context": (
        r"context.(length|window|size)|max.model.len|(prompt|input) (is )?too long|maximum allowed length"
    ),
    "out of memory": r"out of memory|\bOOM\b",
    "out of quota": r"quota|insufficient.balance|credit",
    "refused by a content filter": r"content.(filter|policy|management)|moderation",
    "no chat template": r"chat.template.*(not set|missing)|(no|provide a) chat.template",
    "overloaded": r"overloaded",
}


def refuse_options(options: RequestOptions, names: Iterable[str], client: str, route: str) -> None:
    """Raise ConfigError if one of these options, which the route has no field for, asks for anything."""
    for name in names:
        if getattr(options, name) != (usual := getattr(RequestOptions, name)):
            raise ConfigError(
                f"client={client} cannot send request.{name}, as {route} has no such field. "
                f"Set request.{name}={json.dumps(usual)}."
            )


def kind_of(message: str) -> str:
    """What to add to a status, if the server's message is of a usual kind."""
    return next((f", {kind}" for kind, sign in SIGN_OF_KIND.items() if re.search(sign, message, re.I)), "")


def advice(status: int, message: str, url: str, sent: Mapping[str, Any]) -> str:
    """What to add to the server's message, for a request with the body `sent`."""
    if status in (404, 405):
        other = ", or try client=chat" * url.endswith(("/completions", "/messages", "/responses"))
        if url.endswith("/chat/completions"):
            other = ", or try client=completions with prompts of plain text"
        return f" (at {url}: check engine.url and model{other})"
    if status in (401, 403):
        return " (check engine.api_key_env and client.headers)"
    if status == 429:
        return " (lower the load, or set load.retries)"
    if status not in (400, 422, 500):
        return ""
    named = [name for name in sent if re.search(rf"(?<![\w\\-]){re.escape(name)}(?![\w-])", message)]
    settings = {name: setting for name in named if (setting := _setting_for(name, message, url))}
    if "cache_control" in message and "cache_control" not in sent:  # a mark deep in the body
        settings = {"cache_control": "client.cache_control=false"}
    if not settings and not isinstance(sent.get("prompt", ""), str) and NO_STRING.search(message):
        settings = {"a prompt of ids": "client.prompt_as=text"}
    return "".join(f" (for {name}, set {setting})" for name, setting in settings.items())


def retry_after_s(status: int, headers: Mapping[str, str]) -> float | None:
    """None if another try would not help, and 0 if the server names no wait."""
    if status not in BUSY:
        return None
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if 0 <= (wait := float(headers[name])) < math.inf:
                return wait * unit_s
    with suppress(KeyError, ValueError, TypeError):
        return max(0.0, (parsedate_to_datetime(headers["retry-after"]) - datetime.now(UTC)).total_seconds())
    return 0.0


def ends_busy(stream: bytes) -> bool:
    """Whether a stream's last event may say that the server is overloaded, although its status was 200."""
    names_events = b"event:" in stream[:OPENING_BYTES]  # other answers are spared a search of all their bytes
    return names_events and bool(BUSY_EVENT.search(stream.rpartition(b"event:")[2]))


def _setting_for(name: str, message: str, url: str) -> str | None:
    if name in ("model", "prompt", "messages", "input", "query", "documents", *SGLANG_FIELDS):
        return None
    if name in (*LIMIT_FIELDS, "max_output_tokens") and not url.endswith("/completions"):
        return f"a {'higher' if TOO_LOW.search(message) else 'lower'} dataset.output_len"
    if name in LIMIT_FIELDS:
        (other,) = set(LIMIT_FIELDS) - {name}
        wants_other = UNKNOWN.search(message) or re.search(rf"use\W+{other}", message, re.I)
        return f"client.max_tokens_field={other}" if wants_other else "a lower dataset.output_len"
    return SETTING_WITHOUT.get(name, f"request.extra_body.{name}=null")
