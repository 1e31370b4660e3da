"""Posts requests over HTTP, on connections that are opened ahead."""

import asyncio
import errno
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import aiohttp
import orjson

from inferlab import ConfigError, EngineError, Handle, Record, Request, Send
from inferlab.plugins.clients.answers import BadAnswer, read_answer
from inferlab.plugins.clients.arrivals import TimedBody, read_timed

CAUSE_CHARS = 500
OPENING_TIMEOUT_S = 10
KEEP_ALIVE_S = 600
LONGEST_ANSWER_BYTES = 2**29
SERVER_GONE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)


@asynccontextmanager
async def connect(
    handle: Handle,
    route: str,
    body_of: Callable[[Request], dict[str, Any]],
    headers: Mapping[str, str],
    connections: int,
) -> AsyncIterator[Send]:
    """Open `connections` before the clock starts, so that no request's time includes a handshake."""
    if handle.url is None:
        raise ConfigError("this engine has no URL to send to. Use client=direct.")
    all_headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if handle.api_key:
        all_headers["Authorization"] = f"Bearer {handle.api_key}"
    all_headers |= headers
    secrets = [secret for secret in (handle.api_key, *headers.values()) if secret]
    async with (
        _session(all_headers, keepalive_timeout=KEEP_ALIVE_S) as pooled,
        _session(all_headers, force_close=True) as fresh,
    ):
        with suppress(TimeoutError):
            async with asyncio.timeout(OPENING_TIMEOUT_S):
                await asyncio.gather(*(_open(pooled, handle.url) for _ in range(connections)))
        yield _Poster(handle.url + route, body_of, pooled, fresh, secrets).send


@dataclass(frozen=True)
class _Poster:
    url: str
    body_of: Callable[[Request], dict[str, Any]]
    pooled: aiohttp.ClientSession
    fresh: aiohttp.ClientSession
    secrets: list[str]

    async def send(self, request: Request) -> Record | Callable[[], Record]:
        options = self._post_options(request)
        sent_s = time.perf_counter()
        try:
            async with await self._post(request, options) as response:
                answer = await read_timed(response)
            return partial(self._read, response.status, response.content_type, answer, sent_s)
        except aiohttp.ClientConnectorError as error:
            if error.errno in SERVER_GONE:
                raise EngineError(f"the server at {self.url} takes no connection") from error
            cause = str(error)
        except aiohttp.ClientResponseError as error:
            cause = f"the answer is not HTTP: {error.message}"
        except aiohttp.ClientError as error:
            cause = f"the connection broke: {error}"
        return self._failure(cause, sent_s, time.perf_counter())

    def _read(self, status: int, content_type: str, answer: TimedBody, sent_s: float) -> Record:
        try:
            return read_answer(status, content_type, answer, sent_s)
        except BadAnswer as error:
            return self._failure(str(error), sent_s, answer.times_s[-1])

    def _failure(self, cause: str, sent_s: float, finished_s: float) -> Record:
        for secret in self.secrets:  # a server may quote the key that it refuses
            cause = cause.replace(secret, "***")
        return Record(sent_s, finished_s, error=cause[:CAUSE_CHARS])

    async def _post(self, request: Request, options: dict[str, Any]) -> aiohttp.ClientResponse:
        connection = {"reused": False}
        try:
            return await self.pooled.post(self.url, trace_request_ctx=connection, **options)
        except aiohttp.ClientConnectionError:
            if not connection["reused"]:
                raise
        # A server may close an idle connection just as it is reused. Nothing else is retried.
        return await self.fresh.post(self.url, **self._post_options(request))

    def _post_options(self, request: Request) -> dict[str, Any]:
        body = orjson.dumps(self.body_of(request), option=orjson.OPT_SERIALIZE_NUMPY)
        return {"data": _once(body), "headers": {"Content-Length": str(len(body))}, "allow_redirects": False}


async def _once(body: bytes) -> AsyncIterator[bytes]:
    """Lets a body go once it is written. Thousands of long prompts in flight would hold gigabytes."""
    yield body


def _session(headers: Mapping[str, str], **connector_options: Any) -> aiohttp.ClientSession:
    async def mark_reused(session: object, context: SimpleNamespace, details: object) -> None:
        if context.trace_request_ctx:
            context.trace_request_ctx["reused"] = True

    trace = aiohttp.TraceConfig()
    trace.on_connection_reuseconn.append(mark_reused)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, **connector_options),
        headers=headers,
        timeout=aiohttp.ClientTimeout(),  # the load generator keeps the time
        read_bufsize=LONGEST_ANSWER_BYTES,
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=[trace],
    )


async def _open(session: aiohttp.ClientSession, url: str) -> None:
    with suppress(aiohttp.ClientError):
        async with session.get(f"{url}/v1/models", allow_redirects=False) as response:
            await response.read()
