"""Posts requests over HTTP, on connections that are opened ahead."""

import asyncio
import errno
import re
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import aiohttp
import orjson

from inferlab import ConfigError, EngineError, Handle, Record, Request, Send
from inferlab.plugins.clients.catalogs import inline_catalog
from inferlab.plugins.clients.headers import merged, with_key
from inferlab.plugins.clients.http_response import BadAnswer, Response, describe_error
from inferlab.plugins.clients.refusals import advice, ends_busy, kind_of, retry_after_s
from inferlab.plugins.clients.route import HttpClient, without_nulls
from inferlab.plugins.clients.timing import LONGEST_ANSWER_BYTES, read_timed

SESSION_HEADER = "X-Session-ID"  # for routers
CAUSE_CHARS = 500
OPENING_TIMEOUT_S = 10
KEEP_ALIVE_S = 600
SHORTEST_SECRET = 6  # a header's "1" stands in other texts by chance
SERVER_GONE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
# This field only saves encoding an answer again, so it is dropped for a server that refuses unknown fields.
DISPENSABLE = "return_token_ids"
TOO_MANY_TOKENS = re.compile(r"HTTP (400|413|422): .*(tokens|context|length)", re.I)
LEAST_ROOM = 128  # for an answer whose length nobody has set
TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


@asynccontextmanager
async def connect(client: HttpClient, handle: Handle, connections: int) -> AsyncIterator[Send]:
    """Open `connections` before the load starts, so that no request's time includes a handshake."""
    if handle.url is None:
        raise ConfigError("this engine has no URL to send to. Use client=direct.")
    usual = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    headers = merged(usual, with_key(client.headers, handle.api_key, handle.url))
    is_overruled = SESSION_HEADER.lower() in map(str.lower, headers)
    load_id = None if is_overruled else uuid.uuid4().hex[:8]
    async with (
        _session(headers, keepalive_timeout=KEEP_ALIVE_S) as pooled,
        _session(headers, force_close=True) as fresh,
    ):
        with suppress(TimeoutError):
            async with asyncio.timeout(OPENING_TIMEOUT_S):
                await asyncio.gather(*(_open(pooled, handle.address("/models")) for _ in range(connections)))
        yield _Poster(client, handle, handle.clock.now, pooled, fresh, load_id).send


@dataclass(slots=True)
class _Post:
    body: bytes
    sent_s: float
    is_on_open_connection: bool = False

    async def writing(self, now: Callable[[], float]) -> AsyncIterator[bytes]:
        """Lets the body go once it is written. Thousands of long prompts in flight would hold gigabytes."""
        if self.is_on_open_connection:  # any time until now was the client's own, and no handshake
            self.sent_s = now()
        body, self.body = self.body, b""
        yield body


@dataclass
class _Poster:
    client: HttpClient
    handle: Handle
    now: Callable[[], float]
    pooled: aiohttp.ClientSession
    fresh: aiohttp.ClientSession
    load_id: str | None  # keeps the sessions of different loads apart
    refuses_dispensable: bool = False
    rooms: dict[int, int] = field(default_factory=dict)  # the output limit that was taken, by a prompt's size

    async def send(self, request: Request) -> Record | Callable[[], Record]:
        """If it is refused for something that the user never asked for, it is sent again without that."""
        sent = self._as_taken_before(request)
        answer = await self._exchange(sent)
        while isinstance(answer, Record) and (mended := _mended(sent, answer)):
            answer = await self._exchange(sent := mended, first_try_s=answer.sent_s)
            if not isinstance(answer, Record):
                self.refuses_dispensable |= sent.options is not request.options
                if sent.output_len < request.output_len:
                    self.rooms[_size_class(request)] = sent.output_len
        return answer

    def _as_taken_before(self, request: Request) -> Request:
        if request.output_len_is_default and (room := self.rooms.get(_size_class(request))):
            request = replace(request, output_len=min(request.output_len, room))
        return _without_dispensable(request) if self.refuses_dispensable else request

    async def _exchange(self, request: Request, first_try_s: float = 0.0) -> Record | Callable[[], Record]:
        """A record if it failed, and otherwise what reads the answer."""
        url, post = self.client.url(self.handle, request), _Post(self._body(request), self.now())
        shown_url, hint, wait_s = url.partition("?")[0], "", None
        try:
            async with await self._post(url, request, post) as raw:
                response = await read_timed(raw, request, first_try_s or post.sent_s, self.now)
            if raw.status == 200:
                read = partial(self._read, response, replace(request, prompt=""))
                # Other answers are parsed later, but a retry cannot wait for that.
                if ends_busy(response.data) and (failure := read()).error:
                    return replace(failure, retry_after_s=0.0)
                return read
            kind, said = f"HTTP {raw.status}", describe_error(response.data)
            hint = advice(raw.status, self._shown(said), shown_url, self._fields(request))
            wait_s = retry_after_s(raw.status, raw.headers)
        except BadAnswer as error:
            kind, said = error.kind, error.said
        except aiohttp.ClientConnectorError as error:
            if error.errno in SERVER_GONE:
                raise EngineError(f"the server at {shown_url} takes no connection") from error
            kind, said = str(error), ""
        except aiohttp.ClientResponseError as error:
            kind, said = "the answer is not HTTP", error.message
        except aiohttp.ClientError as error:
            kind, said = "the connection broke", str(error)
        return self._failure(first_try_s or post.sent_s, self.now(), kind, said, hint, wait_s)

    def _read(self, response: Response, request: Request) -> Record:
        try:
            record = self.client.read(response, request)
        except BadAnswer as error:
            return self._failure(response.sent_s, response.times_s[-1], error.kind, error.said)
        catalog = inline_catalog(request.options) if record.choices else None
        return catalog.identify(record, request.options) if catalog else record

    def _failure(
        self,
        sent_s: float,
        finished_s: float,
        kind: str,
        said: str,
        hint: str = "",
        wait_s: float | None = None,
    ) -> Record:
        kind, said = self._shown(kind), self._shown(said)
        error, summary = f"{kind}: {said}{hint}" if said else kind + hint, kind + kind_of(said) + hint
        return Record(sent_s, finished_s, error=error, error_kind=summary, retry_after_s=wait_s)

    def _shown(self, cause: str) -> str:
        cause = TERMINAL_CODES.sub("", cause)
        for secret in (self.handle.api_key, *self.client.headers.values()):
            if secret and len(secret) >= SHORTEST_SECRET:  # a server may quote the key that it refuses
                cause = cause.replace(secret, "***")
        return "".join(char if char.isprintable() else " " for char in cause[:CAUSE_CHARS])

    async def _post(self, url: str, request: Request, post: _Post) -> aiohttp.ClientResponse:
        headers = {"Content-Length": str(len(post.body))}
        if self.load_id:
            headers[SESSION_HEADER] = f"{self.load_id}-{request.session}"
        options: dict[str, Any] = {"headers": headers, "allow_redirects": False}
        try:
            return await self.pooled.post(url, data=post.writing(self.now), trace_request_ctx=post, **options)
        except aiohttp.ClientConnectionError:
            if not post.is_on_open_connection:
                raise
        # A server may close an idle connection just as it is reused.
        return await self.fresh.post(url, data=self._body(request), **options)

    def _body(self, request: Request) -> bytes:
        return orjson.dumps(self._fields(request), option=orjson.OPT_SERIALIZE_NUMPY)

    def _fields(self, request: Request) -> dict[str, Any]:
        return without_nulls(self.client.body(self.handle, request))


def _mended(request: Request, failure: Record) -> Request | None:
    """What to try next, if anything. Hosted models have unlisted output limits, mostly powers of two."""
    is_removed = request.options.extra_body.get(DISPENSABLE, True) is None
    if DISPENSABLE in (failure.error_kind or "") and not is_removed:
        return _without_dispensable(request)
    may_shrink = request.output_len_is_default and request.output_len > LEAST_ROOM
    if may_shrink and TOO_MANY_TOKENS.match(failure.error or ""):
        return replace(request, output_len=2 ** ((request.output_len - 1).bit_length() - 1))
    return None


def _size_class(request: Request) -> int:
    """What a long prompt left of the context must not shorten a short one's answer."""
    return len(str(request.prompt)).bit_length()


def _without_dispensable(request: Request) -> Request:
    options = request.options
    return replace(request, options=replace(options, extra_body=options.extra_body | {DISPENSABLE: None}))


def _session(headers: Mapping[str, str], **connector_options: Any) -> aiohttp.ClientSession:
    async def mark_reused(session: object, context: SimpleNamespace, details: object) -> None:
        if context.trace_request_ctx:
            context.trace_request_ctx.is_on_open_connection = True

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
