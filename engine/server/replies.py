"""OpenAI's JSON for completions and chats, whole and streamed. It comes in parts, and is never held whole."""

import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import orjson
from pydantic import Field

from inferlab.engine.requests.choice import LazyOutput
from inferlab.engine.requests.fields import Fields
from inferlab.engine.requests.generation import Generation
from inferlab.engine.requests.outputs import Output, Token

Json = dict[str, Any]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Delivery(Fields):
    """The fields that say how to answer, not what."""

    model: str | None = None
    request_id: str | None = Field(None, max_length=256)  # each chunk repeats it
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    detokenize: bool = True


def event(data: Json) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


class Reply:
    """The answer to one completion request."""

    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, generation: Generation, delivery: Delivery) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{delivery.request_id or uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._generation = generation
        self._delivery = delivery
        self._begun: set[int] = set()

    def whole(self, outputs: Iterator[LazyOutput]) -> Iterator[bytes]:
        head = {**self._head, "object": self.whole_kind, "usage": self._usage(), **self._prompt_ids()}
        return _object(head, "choices", _array(map(self._choice, outputs)))

    def events(self, outputs: Iterator[LazyOutput]) -> Iterator[bytes]:
        """An event for each output, even one whose text is held back, so that clients can time each token."""
        for lazy in outputs:
            if lazy.output.index not in self._begun:
                yield from map(event, self._opening(lazy.output))
            yield b"data: "
            yield from _object(self._chunk(), "choices", _array([self._choice(lazy)]))
            yield b"\n\n"
            self._begun.add(lazy.output.index)

    def last_events(self) -> bytes:
        if self._delivery.stream_options.include_usage:
            return event({**self._chunk(), "choices": [], "usage": self._usage()})
        return b""

    def _opening(self, delta: Output) -> list[Json]:
        return []

    def _prompt_ids(self) -> Json:
        """Those beside the choices. A completion has them in each choice."""
        return {}

    def _chunk(self) -> Json:
        chunk = {**self._head, "object": self.chunk_kind}
        if self._delivery.stream_options.include_usage:
            chunk["usage"] = self._usage() if self._delivery.stream_options.continuous_usage_stats else None
        return chunk

    def _choice(self, lazy: LazyOutput) -> Iterable[bytes]:
        output = lazy.output
        choice = {
            "index": output.index,
            **self._content(output),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if output.score is not None:
            choice["score"] = output.score
        if output.item is not None:
            choice["item"] = output.item
        if self._delivery.return_token_ids or not self._delivery.detokenize:
            choice["token_ids"] = output.token_ids
        return _object(
            choice, "logprobs", [b"null"] if lazy.logprobs is None else self._logprobs(lazy.logprobs)
        )

    def _content(self, output: Output) -> Json:
        if self._delivery.return_token_ids and output.index not in self._begun:
            return {"text": output.text, "prompt_token_ids": output.prompt_token_ids}
        return {"text": output.text}

    def _logprobs(self, tokens: Iterator[Token]) -> Iterator[bytes]:
        columns: dict[str, list[object]] = {"tokens": [], "token_logprobs": [], "text_offset": []}

        def top_logprobs(token: Token) -> list[bytes]:
            for column, value in zip(
                columns.values(), (_name(token), token.logprob, token.text_offset), strict=True
            ):
                column.append(value)
            top = {_name(one): one.logprob for one in (*token.top, token)}
            return [orjson.dumps(None if token.logprob is None else top)]

        yield b'{"top_logprobs":'
        yield from _array(map(top_logprobs, tokens))
        yield b"," + orjson.dumps(columns)[1:]

    def _usage(self) -> Json:
        generation = self._generation
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }


class ChatReply(Reply):
    """The answer to one chat request."""

    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _opening(self, delta: Output) -> list[Json]:
        role = {"index": delta.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._chunk() | {"choices": [role]} | ({} if self._begun else self._prompt_ids())]

    def _prompt_ids(self) -> Json:
        return (
            {"prompt_token_ids": self._generation.prompts[0].ids} if self._delivery.return_token_ids else {}
        )

    def _content(self, output: Output) -> Json:
        if self._delivery.stream:
            return {"delta": {"content": output.text}}
        return {"message": {"role": "assistant", "content": output.text}}

    def _logprobs(self, tokens: Iterator[Token]) -> Iterator[bytes]:
        entries = (_entry(token) | {"top_logprobs": list(map(_entry, token.top))} for token in tokens)
        return _object({}, "content", _array([orjson.dumps(entry)] for entry in entries))


def _object(fields: Json, last_key: str, last_value: Iterable[bytes]) -> Iterator[bytes]:
    yield orjson.dumps(fields | {last_key: None}).removesuffix(b"null}")
    yield from last_value
    yield b"}"


def _array(values: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield b"["
    for place, value in enumerate(values):
        if place:
            yield b","
        yield from value
    yield b"]"


def _entry(token: Token) -> Json:
    piece = None if token.piece is None else list(token.piece)
    return {"token": _name(token), "logprob": token.logprob, "bytes": piece}


def _name(token: Token) -> str:
    """Names serve as keys, so tokens without a text of their own must not share one."""
    if not token.piece:
        return f"token_id:{token.id}"
    try:
        return token.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.piece)
