"""Reads a response's body, and notes when each part of it arrived."""

import asyncio
import time
from dataclasses import dataclass

import aiohttp

from inferlab.plugins.clients.answers import TimedBody


class EndlessAnswer(Exception):
    """Far more has come than the request could have asked for."""


@dataclass(frozen=True)
class Bound:
    """The most that an answer may take."""

    reads: int
    size: int


async def read_timed(response: aiohttp.ClientResponse, bound: Bound) -> TimedBody:
    """The session's read buffer must hold the whole body, as nothing takes from it until the end."""
    content = response.content
    sizes, times_s = [content.total_bytes], [time.perf_counter()]
    transport = response.connection.transport if response.connection else None
    if transport is not None and not content.is_eof() and content.exception() is None:
        tap = _Tap(transport, content, sizes, times_s, bound)
        content.on_eof(tap.remove)  # before the connection serves another request
        await content.wait_eof()
    data = await content.read()
    return TimedBody(response.content_type, data, [*sizes, len(data)], [*times_s, time.perf_counter()])


class _Tap(asyncio.Protocol):
    """Stands between the socket and aiohttp. Waking a task for every token would double the cost of each."""

    def __init__(
        self,
        transport: asyncio.Transport,
        content: aiohttp.StreamReader,
        sizes: list[int],
        times_s: list[float],
        bound: Bound,
    ) -> None:
        protocol = transport.get_protocol()
        assert isinstance(protocol, asyncio.Protocol)
        self._transport, self._protocol = transport, protocol
        self._content, self._sizes, self._times_s = content, sizes, times_s
        self._most_reads, self._most_size = bound.reads, bound.size
        transport.set_protocol(self)

    def remove(self) -> None:
        if not self._transport.is_closing():
            self._transport.set_protocol(self._protocol)

    def data_received(self, data: bytes) -> None:
        self._times_s.append(time.perf_counter())
        self._protocol.data_received(data)
        self._sizes.append(size := self._content.total_bytes)
        if (size > self._most_size or len(self._sizes) > self._most_reads) and not self._content.is_eof():
            self._content.set_exception(EndlessAnswer(f"{size:,} bytes in {len(self._sizes):,} reads"))
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._protocol.connection_lost(error)
        if not self._content.is_eof() and self._content.exception() is None:  # as after a malformed chunk
            self._content.set_exception(aiohttp.ClientPayloadError("the answer's body is not whole"))

    def resume_writing(self) -> None:
        self._protocol.resume_writing()
