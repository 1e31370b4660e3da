"""Posts requests over HTTP, on connections that are opened ahead."""

import asyncio
import errno
import re
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import aiohttp
import orjson

from inferlab import ConfigError, EngineError, Handle, Record, Request, Send
from inferlab.plugins.clients.answers import BadAnswer, TimedBody, describe_error
from inferlab.plugins.clients.arrivals import Bound, EndlessAnswer, read_timed
from inferlab.plugins.clients.catalogs import inline_catalog
from inferlab.plugins.clients.refusals import advice, kind_of, retry_after_s
from inferlab.plugins.clients.route import Route

SESSION_HEADER = "X-Session-ID"  # for routers
CAUSE_CHARS = 500
OPENING_TIMEOUT_S = 10
KEEP_ALIVE_S = 600
LONGEST_ANSWER_BYTES = 2**29
SHORTEST_SECRET = 6  # a header's "1" stands in other texts by chance
SERVER_GONE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
# It only saves encoding an answer again, and servers such as TensorRT-LLM refuse any field that they lack.
DISPENSABLE = "return_token_ids"
TOO_MANY_TOKENS = re.compile(r"HTTP (400|413|422): .*(tokens|context|length)", re.I)
LEAST_ROOM = 128  # for an answer whose length nobody has set
TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


@asynccontextmanager
async def connect(
    handle: Handle,
    route: Route,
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
    is_overruled = SESSION_HEADER.lower() in map(str.lower, headers)
    load_id = None if is_overruled else uuid.uuid4().hex[:8]
    async with (
        _session(all_headers, keepalive_timeout=KEEP_ALIVE_S) as pooled,
        _session(all_headers, force_close=True) as fresh,
    ):
        with suppress(TimeoutError):
            async with asyncio.timeout(OPENING_TIMEOUT_S):
                await asyncio.gather(*(_open(pooled, handle.address("/models")) for _ in range(connections)))
        root = handle.url
        url_of = cache(handle.address) if route.is_openai else lambda path: root + path
        yield _Poster(url_of, route, pooled, fresh, secrets, load_id).send


@dataclass(slots=True)
class _Post:
    body: bytes
    sent_s: float
    is_on_open_connection: bool = False

    async def writing(self) -> AsyncIterator[bytes]:
        """Lets the body go once it is written. Thousands of long prompts in flight would hold gigabytes."""
        if self.is_on_open_connection:  # so any time since was the client's own, and no handshake
            self.sent_s = time.perf_counter()
        body, self.body = self.body, b""
        yield body


@dataclass
class _Poster:
    url_of: Callable[[str], str]  # a path's
    route: Route
    pooled: aiohttp.ClientSession
    fresh: aiohttp.ClientSession
    secrets: list[str]
    load_id: str | None  # keeps the sessions of different loads apart
    refuses_dispensable: bool = False
    rooms: dict[int, int] = field(default_factory=dict)  # the limit that was taken, by a prompt's size

    async def send(self, request: Request) -> Record | Callable[[], Record]:
        """One that is refused for what nobody asked for is sent again, and is timed from its first try."""
        sent = self._as_taken_before(request)
        first = answer = await self._exchange(sent)
        while isinstance(answer, Record) and (mended := _mended(sent, answer)):
            answer = await self._exchange(sent := mended)
        if answer is first or not isinstance(first, Record):
            return answer
        if isinstance(answer, Record):
            return replace(answer, sent_s=first.sent_s)
        self.refuses_dispensable |= sent.options is not request.options
        if sent.output_len < request.output_len:
            self.rooms[_size_class(request)] = sent.output_len
        return lambda: replace(answer(), sent_s=first.sent_s)

    def _as_taken_before(self, request: Request) -> Request:
        if request.output_len_is_default and (room := self.rooms.get(_size_class(request))):
            request = replace(request, output_len=min(request.output_len, room))
        return _without_dispensable(request) if self.refuses_dispensable else request

    async def _exchange(self, request: Request) -> Record | Callable[[], Record]:
        """A record if it failed, and otherwise what reads the answer."""
        post = _Post(self._body(request), time.perf_counter())
        try:
            async with await self._post(request, post) as response:
                answer = await read_timed(response, _bound(request))
            if response.status != 200:
                return self._refusal(request, response, answer, post.sent_s)
            return partial(self._read, answer, post.sent_s, replace(request, prompt=""))
        except EndlessAnswer as error:
            kind, said = "the answer did not end", f"{error} came for {request.output_len} tokens"
        except aiohttp.ClientConnectorError as error:
            if error.errno in SERVER_GONE:
                raise EngineError(f"the server at {self._shown_url(request)} takes no connection") from error
            kind, said = str(error), ""
        except aiohttp.ClientResponseError as error:
            kind, said = "the answer is not HTTP", error.message
        except aiohttp.ClientError as error:
            kind, said = "the connection broke", str(error)
        return self._failure(post.sent_s, time.perf_counter(), kind, said)

    def _read(self, answer: TimedBody, sent_s: float, request: Request) -> Record:
        try:
            record = self.route.read(answer, sent_s, request)
        except BadAnswer as error:
            return self._failure(sent_s, answer.times_s[-1], error.kind, error.said)
        catalog = inline_catalog(request.options) if record.choices else None
        return catalog.identify(record, request.options) if catalog else record

    def _refusal(
        self, request: Request, response: aiohttp.ClientResponse, answer: TimedBody, sent_s: float
    ) -> Record:
        status, said = response.status, describe_error(answer.data)
        hint = advice(status, self._shown(said), self._shown_url(request), self.route.body_of(request))
        failure = self._failure(sent_s, answer.times_s[-1], f"HTTP {status}", said, hint)
        return replace(failure, retry_after_s=retry_after_s(status, response.headers))

    def _failure(self, sent_s: float, finished_s: float, kind: str, said: str, hint: str = "") -> Record:
        kind, said = self._shown(kind), self._shown(said)
        error = f"{kind}: {said}{hint}" if said else kind + hint
        return Record(sent_s, finished_s, error=error, error_kind=kind + kind_of(said) + hint)

    def _shown(self, cause: str) -> str:
        cause = TERMINAL_CODES.sub("", cause)
        for secret in self.secrets:  # a server may quote the key that it refuses
            cause = cause.replace(secret, "***")
        return "".join(char if char.isprintable() else " " for char in cause[:CAUSE_CHARS])

    def _url(self, request: Request) -> str:
        return self.url_of(self.route.path_of(request))

    def _shown_url(self, request: Request) -> str:
        return self._url(request).partition("?")[0]

    async def _post(self, request: Request, post: _Post) -> aiohttp.ClientResponse:
        url, headers = self._url(request), {"Content-Length": str(len(post.body))}
        if self.load_id:
            headers[SESSION_HEADER] = f"{self.load_id}-{request.session}"
        options: dict[str, Any] = {"headers": headers, "allow_redirects": False}
        try:
            return await self.pooled.post(url, data=post.writing(), trace_request_ctx=post, **options)
        except aiohttp.ClientConnectionError:
            if not post.is_on_open_connection:
                raise
        # A server may close an idle connection just as it is reused.
        return await self.fresh.post(url, data=self._body(request), **options)

    def _body(self, request: Request) -> bytes:
        return orjson.dumps(self.route.body_of(request), option=orjson.OPT_SERIALIZE_NUMPY)


def _mended(request: Request, failure: Record) -> Request | None:
    """Hosted models have limits on an answer that they do not list. Most are powers of two."""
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


def _bound(request: Request) -> Bound:
    """Generous, as a server may send heartbeats, the prompt, or an event for each letter."""
    options = request.options
    tokens = request.output_len * options.choices + 64 * len(request.parts)  # a vector is about as long
    if options.extra_body.keys() & {"n", "echo", "prompt_logprobs", "logprobs", "top_logprobs"}:
        return Bound(LONGEST_ANSWER_BYTES, LONGEST_ANSWER_BYTES)
    size = 2**23 + tokens * (4096 + 256 * (options.logprobs or 0))
    return Bound(reads=4096 + 16 * tokens, size=min(size, LONGEST_ANSWER_BYTES))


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
