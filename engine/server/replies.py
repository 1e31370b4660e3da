"""OpenAI's JSON for completions and chats, whole and streamed."""

import time
import uuid
from typing import Any

import orjson

from inferlab.engine.generation import Generation
from inferlab.engine.outputs import Output, Token
from inferlab.engine.params import Fields

Json = dict[str, Any]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Delivery(Fields):
    """The fields that say how to answer, not what."""

    model: str | None = None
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
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._generation = generation
        self._delivery = delivery
        self._begun: set[int] = set()

    def whole(self, outputs: list[Output]) -> Json:
        choices = [self._choice(output) for output in outputs]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def events(self, pieces: list[Output]) -> bytes:
        """An event for each piece, even one whose text is held back, so that clients can time every token."""
        chunks = []
        for piece in pieces:
            if piece.index not in self._begun:
                chunks += self._opening(piece)
            chunks.append(self._chunk([self._choice(piece)]))
            self._begun.add(piece.index)
        return b"".join(map(event, chunks))

    def last_events(self) -> bytes:
        if self._delivery.stream_options.include_usage:
            return event({**self._chunk([]), "usage": self._usage()})
        return b""

    def _opening(self, piece: Output) -> list[Json]:
        return []

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = {**self._head, "object": self.chunk_kind, "choices": choices}
        if self._delivery.stream_options.include_usage:
            chunk["usage"] = self._usage() if self._delivery.stream_options.continuous_usage_stats else None
        return chunk

    def _choice(self, output: Output) -> Json:
        choice = {
            "index": output.index,
            **self._content(output),
            "logprobs": None if output.logprobs is None else self._logprobs(output.logprobs),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if self._delivery.return_token_ids or not self._delivery.detokenize:
            choice["token_ids"] = output.token_ids
        return choice

    def _content(self, output: Output) -> Json:
        if self._delivery.return_token_ids and output.index not in self._begun:
            return {"text": output.text, "prompt_token_ids": output.prompt_token_ids}
        return {"text": output.text}

    def _logprobs(self, tokens: list[Token]) -> Json:
        return {
            "tokens": [_name(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                None if token.logprob is None else {_name(one): one.logprob for one in (*token.top, token)}
                for token in tokens
            ],
            "text_offset": [token.text_offset for token in tokens],
        }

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

    def whole(self, outputs: list[Output]) -> Json:
        return super().whole(outputs) | self._prompt_ids(outputs[0])

    def _opening(self, piece: Output) -> list[Json]:
        role = {"index": piece.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._chunk([role]) | ({} if self._begun else self._prompt_ids(piece))]

    def _prompt_ids(self, output: Output) -> Json:
        return {"prompt_token_ids": output.prompt_token_ids} if self._delivery.return_token_ids else {}

    def _content(self, output: Output) -> Json:
        if self._delivery.stream:
            return {"delta": {"content": output.text}}
        return {"message": {"role": "assistant", "content": output.text}}

    def _logprobs(self, tokens: list[Token]) -> Json:
        return {
            "content": [_entry(token) | {"top_logprobs": list(map(_entry, token.top))} for token in tokens]
        }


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
