"""Reads a response's body, and notes when each part of it arrived."""

import asyncio
import re
from collections.abc import Callable

import aiohttp

from inferlab import Request
from inferlab.plugins.clients.http_response import BadAnswer, Response

CHUNK_HEAD = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n")
EVENT_END = b"\n\n\r\n"  # of an event and its chunk, so the body goes on
MOST_HELD = 64  # reads; taking in many at once is quicker than each by itself
LONGEST_ANSWER_BYTES = 2**29


async def read_timed(
    response: aiohttp.ClientResponse, request: Request, sent_s: float, now: Callable[[], float]
) -> Response:
    content = response.content
    tap = _Tap(content, request, now)
    transport = response.connection.transport if response.connection else None
    if transport is not None and not content.is_eof():
        tap.insert(transport)
        await content.wait_eof()
    tap.body += await content.read()
    sizes, times_s = [*tap.sizes, len(tap.body)], [*tap.times_s, now()]
    return Response(sent_s, response.content_type, bytes(tap.body), sizes, times_s)


class _Tap(asyncio.Protocol):
    """Stands between the socket and aiohttp. Waking a task for every token would double the cost of each.

    Whole chunks of a chunked body do not even go through aiohttp, which saves another fifth. It still gets
    the first, the last, and any that is split over reads.
    """

    def __init__(self, content: aiohttp.StreamReader, request: Request, now: Callable[[], float]) -> None:
        self.times_s, self.body = [now()], bytearray(content.read_nowait())
        self.sizes = [len(self.body)]
        self._content, self._now, self._output_len = content, now, request.output_len
        self._most_reads, self._most_bytes = _limits(request)
        self._held: list[bytes] = []
        self._is_between_chunks = False

    def insert(self, transport: asyncio.Transport) -> None:
        protocol = transport.get_protocol()
        assert isinstance(protocol, asyncio.Protocol)
        self._transport, self._protocol = transport, protocol
        transport.set_protocol(self)
        self._content.on_eof(self._remove)  # before the connection serves another request

    def _remove(self) -> None:
        if not self._transport.is_closing():
            self._transport.set_protocol(self._protocol)

    def data_received(self, data: bytes) -> None:
        self.times_s.append(self._now())
        self._held.append(data)
        if not (self._is_between_chunks and data.endswith(EVENT_END)) or len(self._held) == MOST_HELD:
            self._take_in_held()

    def _take_in_held(self) -> None:
        held, self._held = self._held, []
        for data in held:
            self.body += self._payload(data)
            self.sizes.append(len(self.body))
        size, reads = len(self.body), len(self.sizes)
        if (size > self._most_bytes or reads > self._most_reads) and not self._content.is_eof():
            came = f"{size:,} bytes in {reads:,} reads came for {self._output_len} tokens"
            self._content.set_exception(BadAnswer("the answer did not end", came))
            self._transport.abort()

    def _payload(self, data: bytes) -> bytes:
        payload, rest = _whole_chunks(data)
        if not self._is_between_chunks:
            parsed = self._through_aiohttp(data)
            self._is_between_chunks = not rest and parsed == payload  # it read them as whole chunks too
            return parsed
        self._is_between_chunks = not rest
        return payload + self._through_aiohttp(rest) if rest else payload

    def _through_aiohttp(self, data: bytes) -> bytes:
        self._protocol.data_received(data)
        return b"" if self._content.exception() else self._content.read_nowait()

    def connection_lost(self, error: Exception | None) -> None:
        self._take_in_held()
        self._protocol.connection_lost(error)
        if not self._content.is_eof() and self._content.exception() is None:  # as after a malformed chunk
            self._content.set_exception(aiohttp.ClientPayloadError("the answer's body is not whole"))

    def resume_writing(self) -> None:
        self._protocol.resume_writing()


def _limits(request: Request) -> tuple[int, int]:
    """The most reads and bytes. A server may send heartbeats, the prompt, or an event for each letter."""
    options = request.options
    if options.extra_body.keys() & {"n", "echo", "prompt_logprobs", "logprobs", "top_logprobs"}:
        return LONGEST_ANSWER_BYTES, LONGEST_ANSWER_BYTES
    tokens = request.output_len * options.choices + 64 * len(request.parts)  # a vector counts as 64 tokens
    size = 2**23 + tokens * (4096 + 256 * (options.logprobs or 0))
    return 4096 + 16 * tokens, min(size, LONGEST_ANSWER_BYTES)


def _whole_chunks(data: bytes) -> tuple[bytes, bytes]:
    """What the chunks at the start of `data` hold, and the rest: from one that is cut short or the last."""
    payload, start = b"", 0
    while head := CHUNK_HEAD.match(data, start):
        end = head.end() + int(head[1], 16)
        if data[end : end + 2] != b"\r\n":
            break
        payload, start = payload + data[head.end() : end], end + 2
    return payload, data[start:]
