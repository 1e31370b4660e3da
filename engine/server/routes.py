"""The server's routes."""

import asyncio
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from typing import TypeVar

from aiohttp import web

from inferlab.engine.llm import LLM
from inferlab.engine.requests.generation import Generation
from inferlab.engine.requests.params import ChatParams, CompletionParams, Tokens, parse
from inferlab.engine.server import budget
from inferlab.engine.server.access import Access
from inferlab.engine.server.bodies import MAX_BODY_MIB, read_json
from inferlab.engine.server.guards import Refusal, answer_errors, json_response
from inferlab.engine.server.replies import ChatReply, Delivery, Json, Reply
from inferlab.engine.server.sending import send_stream, send_whole

LARGE_BODY_BYTES = 16 * 1024

T = TypeVar("T")


def application(llm: LLM, access: Access | None = None) -> web.Application:
    routes, access = Routes(llm), access or Access()
    app = web.Application(middlewares=[answer_errors, access.check], client_max_size=MAX_BODY_MIB * 2**20)
    app.on_response_prepare.append(access.let_page_read)
    app.add_routes(
        [
            web.post("/v1/completions", routes.completions),
            web.post("/v1/chat/completions", routes.chat),
            web.post("/tokenize", routes.tokenize),
            web.post("/detokenize", routes.detokenize),
            web.post("/reset_prefix_cache", routes.reset_prefix_cache),
            web.get("/v1/models", routes.models),
            web.get("/version", routes.version),
            web.get("/health", routes.health),
            web.get("/metrics", routes.metrics),
        ]
    )
    return app


class Routes:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._parts = llm.parts
        self._started = int(time.time())

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionParams, Reply)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatParams, ChatReply)

    async def tokenize(self, request: web.Request) -> web.Response:
        ids = await self._read(request, lambda body, _: self._llm.tokenize(**body))
        return json_response({"count": len(ids), "max_model_len": self._llm.setup.context_len, "tokens": ids})

    async def detokenize(self, request: web.Request) -> web.Response:
        text = await self._read(request, lambda body, _: self._llm.detokenize(parse(Tokens, body).tokens))
        return json_response({"prompt": text})

    async def reset_prefix_cache(self, request: web.Request) -> web.Response:
        self._llm.reset_prefix_cache()
        return web.Response()

    async def models(self, request: web.Request) -> web.Response:
        model = {
            "id": self._llm.model,
            "object": "model",
            "created": self._started,
            "owned_by": "inferlab",
            "max_model_len": self._llm.setup.context_len,
            "extensions": self._llm.extensions,
            "catalogs": self._llm.catalogs,
            "setup": asdict(self._llm.setup),
        }
        return json_response({"object": "list", "data": [model]})

    async def version(self, request: web.Request) -> web.Response:
        return json_response({"version": version("inferlab")})

    async def health(self, request: web.Request) -> web.Response:
        self._parts.loop.check_alive()
        return web.Response()

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(text=self._llm.metrics(), content_type="text/plain")

    async def _answer(
        self, request: web.Request, kind: type[CompletionParams | ChatParams], reply_kind: type[Reply]
    ) -> web.StreamResponse:
        abandoned = threading.Event()

        def prepare(body: Json, delivery: Delivery) -> tuple[Generation, Delivery]:
            params = self._parts.prompter.parse(kind, body)
            self._check_queue(budget.prompt_count(params))
            prompts = budget.collect(self._parts.prompter.prompts(params), abandoned)
            generation = Generation(params, prompts, self._parts)
            budget.fit(generation, params, delivery)
            return generation, delivery

        try:
            generation, delivery = await self._read(request, prepare)
        finally:
            abandoned.set()  # if the client has left, the thread that prepares is still at work
        reply = reply_kind(self._llm.model, generation, delivery)
        if delivery.stream:
            return await send_stream(request, generation, reply)
        return await send_whole(request, reply.whole(await generation.whole()))

    async def _read(self, request: web.Request, use: Callable[[Json, Delivery], T]) -> T:
        """Apply `use` to the request's body: on another thread if it is large, so that streams flow on."""
        raw = await request.read()

        def read() -> T:
            body = read_json(raw)
            delivery = parse(Delivery, body)
            if delivery.model not in (None, self._llm.model):
                message = f"model {delivery.model!r:.200} is not served here, only '{self._llm.model}'"
                raise Refusal(404, message, "model")
            return use(body, delivery)

        return await asyncio.to_thread(read) if len(raw) > LARGE_BODY_BYTES else read()

    def _check_queue(self, prompts: int) -> None:
        self._parts.loop.check_alive()
        if self._parts.loop.waiting + prompts > budget.MAX_WAITING:
            message = f"the queue is full, at {budget.MAX_WAITING:,} waiting requests. Try again later."
            raise Refusal(429, message)
