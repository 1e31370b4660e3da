"""A completions and chat server with known timing that costs next to nothing, to measure clients against.

    python benchmarks/known_timing.py PORT FIRST_TOKEN_MS GAP_MS

It counts a prompt of ids exactly. With a gap of 0 all of an answer's tokens come in one event.
"""

import asyncio
import json
import re
import resource
import sys
import time
from typing import cast

import uvloop

LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
IDS = re.compile(rb'"prompt": ?(\[)')
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(**fields: object) -> bytes:
    payload = {"id": "cmpl-0", "object": "text_completion", "created": 0, "model": "known-timing", **fields}
    return chunk(b"data: %s\n\n" % json.dumps(payload).encode())


def tokens_event(is_chat: bool, count: int, finish_reason: str | None) -> bytes:
    content = {"delta": {"content": " a" * count}} if is_chat else {"text": " a" * count}
    kind = "chat.completion.chunk" if is_chat else "text_completion"
    return event(object=kind, choices=[{"index": 0, **content, "finish_reason": finish_reason}])


TOKEN_OF = {is_chat: tokens_event(is_chat, 1, None) for is_chat in (False, True)}
END = chunk(b"data: [DONE]\n\n") + chunk(b"")


class Connection(asyncio.Protocol):
    def __init__(self, first_token_s: float, gap_s: float) -> None:
        self.first_token_s, self.gap_s = first_token_s, gap_s
        self.buffer = bytearray()
        self.call_later = asyncio.get_running_loop().call_later

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        if (head_end := self.buffer.find(b"\r\n\r\n")) < 0:
            return
        length = LENGTH.search(self.buffer, 0, head_end)
        if len(self.buffer) < head_end + 4 + (int(length[1]) if length else 0):
            return
        request, self.buffer = self.buffer, bytearray()
        if request.startswith((b"POST /v1/completions", b"POST /v1/chat")):
            self.begin(bytes(request[head_end:]), is_chat=request.startswith(b"POST /v1/chat"))
        else:
            status = (
                b"200 OK" if request.startswith((b"GET /v1/models", b"GET /health")) else b"404 Not Found"
            )
            self.transport.write(b"HTTP/1.1 %s\r\nContent-Length: 2\r\n\r\n{}" % status)

    def begin(self, body: bytes, is_chat: bool) -> None:
        self.due = time.perf_counter() + self.first_token_s
        usage = {}
        if ids := IDS.search(body):  # counted without being parsed
            end = body.index(b"]", ids.end())
            usage["prompt_tokens"] = body.count(b",", ids.end(), end) + 1
            body = body[: ids.end()] + body[end:]
        fields = json.loads(body)
        usage["completion_tokens"] = tokens = fields.get("max_tokens") or fields["max_completion_tokens"]
        self.left = tokens if self.gap_s else 1
        self.token = TOKEN_OF[is_chat]
        self.ending = (
            tokens_event(is_chat, 1 if self.gap_s else tokens, "length")
            + event(choices=[], usage=usage)
            + END
        )
        self.transport.write(STREAM_HEAD)
        self.call_later(self.due - time.perf_counter(), self.send_token)

    def send_token(self) -> None:
        if self.transport.is_closing():
            return
        self.left -= 1
        self.transport.write(self.token if self.left else self.ending)
        if self.left:
            self.due += self.gap_s
            self.call_later(self.due - time.perf_counter(), self.send_token)


async def serve(port: int, first_token_s: float, gap_s: float) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(
        lambda: Connection(first_token_s, gap_s), "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(serve(int(sys.argv[1]), float(sys.argv[2]) / 1000, float(sys.argv[3]) / 1000))
