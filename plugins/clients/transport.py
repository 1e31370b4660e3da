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
from inferlab.plugins.clients.answers import BadAnswer, describe_error, read_answer
from inferlab.plugins.clients.arrivals import Bound, EndlessAnswer, TimedBody, read_timed
from inferlab.plugins.clients.refusals import advice, retry_after_s

CAUSE_CHARS = 500
OPENING_TIMEOUT_S = 10
KEEP_ALIVE_S = 600
LONGEST_ANSWER_BYTES = 2**29
SHORTEST_SECRET = 6  # a header's "1" stands in other texts by chance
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
    secrets = [
        secret for secret in (handle.api_key, *headers.values()) if secret and len(secret) >= SHORTEST_SECRET
    ]
    async with (
        _session(all_headers, keepalive_timeout=KEEP_ALIVE_S) as pooled,
        _session(all_headers, force_close=True) as fresh,
    ):
        with suppress(TimeoutError):
            async with asyncio.timeout(OPENING_TIMEOUT_S):
                await asyncio.gather(*(_open(pooled, handle.address("/models")) for _ in range(connections)))
        yield _Poster(handle.address(route), body_of, pooled, fresh, secrets).send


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
                answer = await read_timed(response, _bound(request))
            if response.status != 200:
                return self._refusal(request, response, answer, sent_s)
            return partial(self._read, response.content_type, answer, sent_s, request.output_len)
        except EndlessAnswer as error:
            cause = f"the answer did not end: {error} came for {request.output_len} tokens"
        except aiohttp.ClientConnectorError as error:
            if error.errno in SERVER_GONE:
                raise EngineError(f"the server at {self._shown_url} takes no connection") from error
            cause = str(error)
        except aiohttp.ClientResponseError as error:
            cause = f"the answer is not HTTP: {error.message}"
        except aiohttp.ClientError as error:
            cause = f"the connection broke: {error}"
        return Record(sent_s, time.perf_counter(), error=self._shown(cause))

    def _read(self, content_type: str, answer: TimedBody, sent_s: float, output_len: int) -> Record:
        try:
            return read_answer(content_type, answer, sent_s, output_len)
        except BadAnswer as error:
            return Record(sent_s, answer.times_s[-1], error=self._shown(str(error)))

    def _refusal(
        self, request: Request, response: aiohttp.ClientResponse, answer: TimedBody, sent_s: float
    ) -> Record:
        status, message = response.status, self._shown(describe_error(answer.data))
        cause = f"HTTP {status}: {message}{advice(status, message, self._shown_url, self.body_of(request))}"
        wait_s = retry_after_s(status, response.headers)
        return Record(sent_s, answer.times_s[-1], error=cause, retry_after_s=wait_s)

    def _shown(self, cause: str) -> str:
        for secret in self.secrets:  # a server may quote the key that it refuses
            cause = cause.replace(secret, "***")
        return cause[:CAUSE_CHARS]

    @property
    def _shown_url(self) -> str:
        return self.url.partition("?")[0]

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


def _bound(request: Request) -> Bound:
    """Generous, as a server may send heartbeats, the prompt, or an event for each letter."""
    options = request.options
    tokens = request.output_len * options.choices
    if options.extra_body.keys() & {"n", "echo", "prompt_logprobs", "logprobs", "top_logprobs"}:
        return Bound(LONGEST_ANSWER_BYTES, LONGEST_ANSWER_BYTES)
    size = 2**23 + tokens * (4096 + 256 * (options.logprobs or 0))
    return Bound(reads=4096 + 16 * tokens, size=min(size, LONGEST_ANSWER_BYTES))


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
        async with session.get(url, allow_redirects=False) as response:
            await response.read()
