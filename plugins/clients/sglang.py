"""The client of SGLang's own route, the only one of its routes that has beams."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import orjson

from inferlab import Chat, Choice, ConfigError, Handle, Record, Request, Tokenizer
from inferlab.plugins.clients.http_response import UNFINISHED, BadAnswer, Response, parse_object
from inferlab.plugins.clients.prompts import as_plain
from inferlab.plugins.clients.refusals import refuse_options
from inferlab.plugins.clients.route import HttpClient, without_nulls
from inferlab.plugins.clients.tokens import explicit_sampling

UNSUPPORTED = (
    *("length_penalty", "logprobs", "truncate_prompt_tokens", "choices_path", "catalog"),
    *("detokenize", "detokenize_candidates"),
)

Output = dict[str, Any]  # text, output_ids and meta_info
Growth = list[tuple[float, int]]  # when each chunk came, and how long the text then was


@dataclass(frozen=True)
class SglangClient(HttpClient):
    """Posts to SGLang's /generate."""

    prompt_as: Literal["ids", "text", "decoded"] = "ids"
    """How a prompt made of ids is sent, as for `client=completions`. A conversation is always sent as the
    ids that the model's chat template makes of it."""

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        options = request.options
        if options.length_penalty == 1:  # SGLang's own
            options = replace(options, length_penalty=None)
        refuse_options(options, UNSUPPORTED, "sglang", "/generate")
        request = as_plain(request, tokenizer, self.prompt_as)
        if not isinstance(chat := request.prompt, Chat):
            return request
        if request.continues:
            raise ConfigError(
                "client=sglang cannot put the server's own answers into a conversation. Use client=chat, or "
                "set dataset.history=recorded."
            )
        template = options.extra_body.get("chat_template_kwargs") or {}
        ids = tokenizer.encode_chat(chat.messages, **{"tools": list(chat.tools) or None, **template})
        return replace(request, prompt=ids)

    def url(self, handle: Handle, request: Request) -> str:
        return f"{handle.url}/generate"

    def body(self, handle: Handle, request: Request) -> dict[str, Any]:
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
        return {
            **({"text": prompt} if isinstance(prompt, str) else {"input_ids": np.asarray(prompt)}),
            "stream": options.streamed,
            **options.extra_body,
            "return_token_ids": None,  # a session asks for them, but this route always sends them
            "sampling_params": explicit_sampling(handle, request) | without_nulls(sampling),
        }

    def read(self, response: Response, request: Request) -> Record:
        try:
            is_stream = response.data.startswith(b"data:")
            outputs = _read_stream(response) if is_stream else _read_whole(response.data)
            choices = [_choice(output, growth) for output, growth in outputs]
            counts = [output["meta_info"] for output, _ in outputs]
            prompt, cached = counts[0].get("prompt_tokens"), counts[0].get("cached_tokens")
            # The first beam has the count of all beams, and the others have none.
            generated = sum(each.get("completion_tokens", 0) for each in counts)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise BadAnswer("the answer is not in the form of SGLang's /generate") from None
        return Record(response.sent_s, response.finished_s, choices, prompt, cached, generated)


def _read_whole(data: bytes) -> list[tuple[Output, Growth]]:
    """Several samples come as a list, and beams inside the best one."""
    if data.lstrip().startswith(b"["):
        return [(output, []) for output in orjson.loads(data)]
    best = parse_object(data)
    return [(output, []) for output in best["meta_info"].get("beam_results") or [best]]


def _read_stream(response: Response) -> list[tuple[Output, Growth]]:
    """Each sample as a whole, and how it grew."""
    outputs: dict[int, Output] = defaultdict(lambda: {"text": "", "output_ids": []})
    growths = defaultdict(list)
    for position, _, data in response.events():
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
            growths[index].append((response.arrival_s(position), len(event.get("text") or "")))
        outputs[index] = event
    return [(outputs[index], growths[index]) for index in sorted(outputs)]


def _choice(output: Output, growth: Growth) -> Choice:
    meta = output["meta_info"]
    if not (ending := meta.get("finish_reason")):
        raise BadAnswer(UNFINISHED)
    if ending["type"] == "abort":
        raise BadAnswer("the server ended the answer with 'abort'", str(ending.get("message") or ""))
    text, ids = output.get("text") or "", output.get("output_ids") or ()
    times_s, ends = [time_s for time_s, _ in growth], [length for _, length in growth]
    return Choice(text, ids, times_s, ending["type"], score=meta.get("sequence_score"), chunk_ends=ends)
