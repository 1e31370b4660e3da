"""Reads a response's body, and notes when each part of it arrived."""

import asyncio
import re
import time
from dataclasses import dataclass

import aiohttp

from inferlab.plugins.clients.answers import TimedBody

CHUNK_HEAD = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n")
EVENT_END = b"\n\n\r\n"  # of an event and its chunk, so the body goes on
MOST_HELD = 64  # reads; taking in many at once is quicker than each by itself


class EndlessAnswer(Exception):
    """Far more has come than the request could have asked for."""


@dataclass(frozen=True)
class Bound:
    """The most that an answer may take."""

    reads: int
    size: int


async def read_timed(response: aiohttp.ClientResponse, bound: Bound) -> TimedBody:
    content, came_s = response.content, time.perf_counter()
    body = bytearray(content.read_nowait())
    sizes, times_s = [len(body)], [came_s]
    transport = response.connection.transport if response.connection else None
    if transport is not None and not content.is_eof():
        tap = _Tap(transport, content, body, sizes, times_s, bound)
        content.on_eof(tap.remove)  # before the connection serves another request
        await content.wait_eof()
    body += await content.read()
    return TimedBody(response.content_type, bytes(body), [*sizes, len(body)], [*times_s, time.perf_counter()])


class _Tap(asyncio.Protocol):
    """Stands between the socket and aiohttp. Waking a task for every token would double the cost of each.

    Whole chunks of a chunked body do not even go through aiohttp, which saves another fifth. It still gets
    the first, the last, and any that is split over reads.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        content: aiohttp.StreamReader,
        body: bytearray,
        sizes: list[int],
        times_s: list[float],
        bound: Bound,
    ) -> None:
        protocol = transport.get_protocol()
        assert isinstance(protocol, asyncio.Protocol)
        self._transport, self._protocol, self._content = transport, protocol, content
        self._body, self._sizes, self._times_s = body, sizes, times_s
        self._bound = bound
        self._held: list[bytes] = []
        self._is_between_chunks = False
        transport.set_protocol(self)

    def remove(self) -> None:
        if not self._transport.is_closing():
            self._transport.set_protocol(self._protocol)

    def data_received(self, data: bytes) -> None:
        self._times_s.append(time.perf_counter())
        self._held.append(data)
        if not (self._is_between_chunks and data.endswith(EVENT_END)) or len(self._held) == MOST_HELD:
            self._take_in_held()

    def _take_in_held(self) -> None:
        held, self._held = self._held, []
        for data in held:
            self._body += self._payload(data)
            self._sizes.append(len(self._body))
        size, reads = len(self._body), len(self._sizes)
        if (size > self._bound.size or reads > self._bound.reads) and not self._content.is_eof():
            self._content.set_exception(EndlessAnswer(f"{size:,} bytes in {reads:,} reads"))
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


def _whole_chunks(data: bytes) -> tuple[bytes, bytes]:
    """What the chunks at the start of `data` hold, and the rest: from one that is cut short or the last."""
    payload, start = b"", 0
    while head := CHUNK_HEAD.match(data, start):
        end = head.end() + int(head[1], 16)
        if data[end : end + 2] != b"\r\n":
            break
        payload, start = payload + data[head.end() : end], end + 2
    return payload, data[start:]
