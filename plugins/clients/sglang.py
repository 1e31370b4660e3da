"""The client of SGLang's own route, the only one of its routes that has beams."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import orjson

from inferlab import Chat, Choice, ConfigError, Handle, Record, Request, Send, Tokenizer
from inferlab.plugins.clients.answers import BadAnswer, TimedBody, parse_object
from inferlab.plugins.clients.events import parse_events
from inferlab.plugins.clients.openai import CompletionsClient
from inferlab.plugins.clients.route import Headers, Route, connect

# The request keys that the route has no field for, each with the values that ask for nothing.
UNSUPPORTED = {
    "length_penalty": (None, 1),
    "logprobs": (None,),
    "truncate_prompt_tokens": (None,),
    "choices_path": (None,),
    "catalog": (None,),
    "detokenize": (True,),
    "detokenize_candidates": (False,),
}

Output = dict[str, Any]  # text, output_ids and meta_info
Growth = list[tuple[float, int]]  # when each chunk came, and how long the text then was


@dataclass(frozen=True)
class SglangClient:
    """Posts to SGLang's /generate."""

    prompt_as: Literal["ids", "text", "decoded"] = "ids"
    headers: Headers = field(default_factory=dict, repr=False)

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        for name, allowed in UNSUPPORTED.items():
            if getattr(request.options, name) not in allowed:
                raise ConfigError(
                    f"client=sglang cannot send request.{name}, as /generate has no such field. "
                    f"Set request.{name}={orjson.dumps(allowed[0]).decode()}."
                )
        if isinstance(request.prompt, Chat):
            return _through_the_template(request, request.prompt, tokenizer)
        return CompletionsClient(self.prompt_as).prepare(request, tokenizer)

    def connect(self, handle: Handle, connections: int) -> AbstractAsyncContextManager[Send]:
        route = Route(lambda request: "/generate", _body, _read, is_openai=False)
        return connect(handle, route, self.headers, connections)


def _through_the_template(request: Request, chat: Chat, tokenizer: Tokenizer) -> Request:
    """The route takes no messages."""
    if request.has_images or request.options.truncation_strategy == "turns":
        raise ConfigError("images and request.truncation_strategy=turns need client=chat")
    if request.continues:
        raise ConfigError(
            "client=sglang cannot put the server's own answers into a conversation. Use client=chat, or set "
            "dataset.history=recorded."
        )
    options = request.options.extra_body.get("chat_template_kwargs") or {}
    ids = tokenizer.encode_chat(chat.messages, **{"tools": list(chat.tools) or None, **options})
    return replace(request, prompt=ids)


def _body(request: Request) -> dict[str, Any]:
    options, prompt = request.options, request.prompt
    sampling = {
        "max_new_tokens": request.output_len,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "ignore_eos": options.ignore_eos,
        "n": options.choices,
        "beam_width": options.beam_width if options.beam_width > 1 else None,
        **request.sent_sampling(),
        **(options.extra_body.get("sampling_params") or {}),
    }
    fields = {
        **({"text": prompt} if isinstance(prompt, str) else {"input_ids": np.asarray(prompt)}),
        "stream": options.streamed,
        **options.extra_body,
        "return_token_ids": None,  # a session asks for them, and they always come
        "sampling_params": {name: value for name, value in sampling.items() if value is not None},
    }
    return {name: value for name, value in fields.items() if value is not None}


def _read(body: TimedBody, sent_s: float, request: Request) -> Record:
    try:
        if body.data.startswith(b"data:"):
            outputs, growths = zip(*_read_stream(body), strict=True)
        else:
            outputs = _read_whole(body.data)
            growths = ([],) * len(outputs)
        counts = outputs[0]["meta_info"]
        choices = list(map(_choice, outputs, growths))
        return Record(
            sent_s,
            body.arrival_s(len(body.data) - 1),
            choices,
            prompt_tokens=counts.get("prompt_tokens"),
            cached_tokens=counts.get("cached_tokens"),
            # Of beams, the first has the count of all.
            output_tokens=sum(output["meta_info"].get("completion_tokens", 0) for output in outputs),
        )
    except (LookupError, TypeError, ValueError, AttributeError):
        raise BadAnswer("the answer is not in the form of SGLang's /generate") from None


def _read_whole(data: bytes) -> tuple[Output, ...]:
    """Several samples come as a list, and beams inside the best one."""
    if data.lstrip().startswith(b"["):
        return tuple(orjson.loads(data))
    output = parse_object(data)
    return tuple(output["meta_info"].get("beam_results") or [output])


def _read_stream(body: TimedBody) -> Iterator[tuple[Output, Growth]]:
    """Each sample as a whole, and how it grew."""
    outputs: dict[int, Output] = defaultdict(lambda: {"text": "", "output_ids": []})
    growths = defaultdict(list)
    for position, _, data in parse_events(body.data):
        if data == b"[DONE]":
            break
        event = parse_object(data)
        index = event.get("index", 0)
        before = outputs[index]
        # An event holds all so far or, with --incremental-streaming-output, only what is new.
        if len(event["output_ids"]) < event["meta_info"]["completion_tokens"]:
            event["text"] = before["text"] + (event.get("text") or "")
            event["output_ids"] = before["output_ids"] + event["output_ids"]
        if len(event["output_ids"]) > len(before["output_ids"]):
            growths[index].append((body.arrival_s(position), len(event.get("text") or "")))
        outputs[index] = event
    return ((outputs[index], growths[index]) for index in sorted(outputs))


def _choice(output: Output, growth: Growth) -> Choice:
    meta = output["meta_info"]
    if not (ending := meta.get("finish_reason")):
        raise BadAnswer("the stream ended before the answer did")
    if ending["type"] == "abort":
        raise BadAnswer("the server ended the answer with 'abort'", str(ending.get("message") or ""))
    text, ids = output.get("text") or "", output.get("output_ids") or ()
    times_s, ends = [time_s for time_s, _ in growth], [length for _, length in growth]
    choice = Choice(text, ids, times_s, ending["type"], score=meta.get("sequence_score"), chunk_ends=ends)
    return choice.with_reasoning()
