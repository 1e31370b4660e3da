"""An OpenAI-style server on a real socket, whose timing, counts and faults a test decides."""

import asyncio
import json
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

from aiohttp import web

from inferlab.contracts.clock import Clock
from inferlab.plugins import RemoteEngine
from support.virtual_time import virtual_clock

TOKEN = " a"
PAGE = 16
DONE = b"data: [DONE]\n\n"


def event(payload):
    return f"data: {json.dumps(payload, ensure_ascii=False)}\n\n".encode()


def text(piece, finish_reason=None):
    return event({"choices": [{"index": 0, "text": piece, "finish_reason": finish_reason}]})


def delta(finish_reason=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


def usage(prompt_tokens, completion_tokens, cached_tokens=None):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached_tokens}}


async def stream(request, *pieces):
    """Answer with raw bytes, each piece in a read of its own. A number is a pause in seconds."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for piece in pieces:
        if isinstance(piece, bytes):
            await response.write(piece)
        await asyncio.sleep(0.005 if isinstance(piece, bytes) else piece)
    return response


def _remote_engines_on(clock):
    """A simulated engine's handle has its clock. A URL cannot carry one, so engine=remote is given it."""
    attach = RemoteEngine.start

    @contextmanager
    def start(engine, launch):
        with attach(engine, launch) as handle:
            replicas = tuple(replace(each, clock=clock) for each in handle.replicas)
            yield replace(handle, clock=clock, replicas=replicas)

    return mock.patch.object(RemoteEngine, "start", start)


class ScriptedServer:
    """Runs in a thread while its `with` block lasts.

    `ttft_s` may be a function. `script(request, body)` may answer in the server's place, or return None.
    `tokenizer` is transformers'; without one, a text counts a token for each word. `elsewhere(request)`
    answers any other route. With `virtual_time`, its times and the client's are exact, and take none.
    """

    def __init__(
        self,
        ttft_s=0.0,
        itl_s=0.002,
        *,
        script=None,
        model="scripted",
        card=None,
        tokenizer=None,
        api_key=None,
        caching=False,
        can_reset=True,
        metrics=None,
        token_of=lambda body: TOKEN,
        port=0,
        base="/v1",
        other_models=(),
        elsewhere=None,
        tls=None,
        virtual_time=False,
    ):
        self.ttft_s, self.itl_s, self.script = ttft_s, itl_s, script
        self.card = {"id": model, **(card or {})}
        self.tokenizer, self.api_key, self.metrics, self.port = tokenizer, api_key, metrics, port
        self.caching, self.can_reset, self.cache = caching, can_reset, set()
        self.base, self.other_models, self.elsewhere = base, other_models, elsewhere
        self.tls, self.virtual_time, self.token_of = tls, virtual_time, token_of
        self.bodies, self.headers = [], []
        self.in_flight = self.most_in_flight = 0

    def __enter__(self):
        self._stack = ExitStack()
        if self.virtual_time:
            self._loop, self.clock = virtual_clock()
            self._stack.enter_context(_remote_engines_on(self.clock))
        else:
            self._loop, self.clock = asyncio.new_event_loop(), Clock()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *exception):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._stack.close()

    async def die(self):
        """Stop listening and drop every connection, as a crash does."""
        await self._site.stop()
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _start(self):
        app = web.Application(client_max_size=2**26, middlewares=[self._authorize])
        app.router.add_get(f"{self.base}/models", self._models)
        app.router.add_post(f"{self.base}/completions", self._complete)
        app.router.add_post(f"{self.base}/chat/completions", self._complete)
        app.router.add_post(f"{self.base}/{{route:embeddings|rerank}}", self._complete)
        if self.can_reset:
            app.router.add_post("/reset_prefix_cache", self._reset)
        if self.metrics:
            app.router.add_get("/metrics", self._metrics)
        if self.elsewhere:
            app.router.add_route("*", "/{path:.*}", self.elsewhere)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096, ssl_context=self.tls)
        await self._site.start()
        self.url = f"http{'s' * bool(self.tls)}://127.0.0.1:{self._runner.addresses[0][1]}"

    @web.middleware
    async def _authorize(self, request, handler):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        return await handler(request)

    async def _models(self, request):
        return web.json_response({"data": [*({"id": name} for name in self.other_models), self.card]})

    async def _reset(self, request):
        self.cache.clear()
        return web.Response()

    async def _metrics(self, request):
        return web.Response(text=self.metrics(self))

    async def _complete(self, request):
        began = self.clock.now()
        body = await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            response = await self.script(request, body) if self.script else None
            return await self._answer(request, body, began) if response is None else response
        finally:
            self.in_flight -= 1

    async def _answer(self, request, body, began):
        ids = self._ids(body)[-body.get("truncate_prompt_tokens", 0) :]
        tokens, choices = body.get("max_tokens") or body["max_completion_tokens"], range(body.get("n", 1))
        counts = usage(len(ids), tokens * len(choices), self._cached(ids))
        first = max(began + (self.ttft_s() if callable(self.ttft_s) else self.ttft_s), self.clock.now())

        def choice(index, text, finish_reason):
            key = "delta" if body.get("stream") else "message"
            content = {key: {"content": text}} if "messages" in body else {"text": text}
            return {"index": index, "finish_reason": finish_reason, **content}

        if not body.get("stream"):
            await asyncio.sleep(first + (tokens - 1) * self.itl_s - self.clock.now())
            whole = [choice(index, TOKEN * (tokens - 1) + f" {index}", "length") for index in choices]
            return web.json_response({"choices": whole, "usage": counts})
        response = await stream(request)
        for step in range(tokens):
            await asyncio.sleep(first + step * self.itl_s - self.clock.now())
            finish_reason = "length" if step == tokens - 1 else None
            await response.write(
                b"".join(event({"choices": [choice(i, self.token_of(body), finish_reason)]}) for i in choices)
            )
        await response.write(event({"choices": [], "usage": counts}) + DONE)
        return response

    def _ids(self, body):
        if "messages" in body and self.tokenizer:
            return self.tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)[
                "input_ids"
            ]
        prompt = body.get("prompt") or " ".join(str(message["content"] or "") for message in body["messages"])
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt) if self.tokenizer else prompt.split()
        return prompt

    def _cached(self, ids):
        if not self.caching:
            return None
        prefixes = {tuple(ids[:end]) for end in range(PAGE, len(ids) + 1, PAGE)}
        hits = len(prefixes & self.cache)
        self.cache |= prefixes
        return hits * PAGE
