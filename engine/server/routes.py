"""The server's routes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import asdict
from typing import TypeVar

import orjson
from aiohttp import web

from inferlab.engine.errors import RequestError
from inferlab.engine.generation import Generation
from inferlab.engine.llm import LLM
from inferlab.engine.outputs import joined
from inferlab.engine.params import ChatParams, CompletionParams, Tokens, parse
from inferlab.engine.server.guards import (
    MAX_BODY_MIB,
    Refusal,
    answer_errors,
    describe,
    json_response,
    require_key,
)
from inferlab.engine.server.replies import ChatReply, Delivery, Json, Reply, event

MAX_WAITING = 10_000  # prompts
MAX_CHOICES = 65_536  # of one request
MAX_REPEATED = 2**23  # characters, ids and log-probabilities of the prompts in one answer
LARGE_BODY_BYTES = 64 * 1024

T = TypeVar("T")


def application(llm: LLM, api_key: str | None = None) -> web.Application:
    routes = Routes(llm)
    middlewares = [answer_errors, require_key(api_key)] if api_key else [answer_errors]
    app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_MIB * 2**20)
    app.add_routes(
        [
            web.post("/v1/completions", routes.completions),
            web.post("/v1/chat/completions", routes.chat),
            web.post("/tokenize", routes.tokenize),
            web.post("/detokenize", routes.detokenize),
            web.post("/reset_prefix_cache", routes.reset_prefix_cache),
            web.get("/v1/models", routes.models),
            web.get("/health", routes.health),
            web.get("/metrics", routes.metrics),
        ]
    )
    return app


class Routes:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._parts = llm._parts  # hidden from the library's users, not from its server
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
            "setup": asdict(self._llm.setup),
        }
        return json_response({"object": "list", "data": [model]})

    async def health(self, request: web.Request) -> web.Response:
        self._parts.loop.check_alive()
        return web.Response()

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(text=self._llm.metrics(), content_type="text/plain")

    async def _answer(
        self, request: web.Request, kind: type[CompletionParams | ChatParams], reply_kind: type[Reply]
    ) -> web.StreamResponse:
        def prepare(body: Json, delivery: Delivery) -> tuple[Generation, Delivery]:
            params = parse(kind, body)
            self._admit(len(params.prompt) if isinstance(params, CompletionParams) else 1, params.n)
            generation = Generation(params, self._parts)
            _check_repeats(params, generation, delivery)
            return generation, delivery

        generation, delivery = await self._read(request, prepare)
        reply = reply_kind(self._llm.model, generation, delivery)
        if delivery.stream:
            return await _stream(request, generation, reply)
        pieces = [piece async for step in generation.steps() for piece in step]
        return json_response(reply.whole(joined(pieces)))

    async def _read(self, request: web.Request, use: Callable[[Json, Delivery], T]) -> T:
        """Apply `use` to the request's body: on another thread if it is large, so that streams flow on."""
        raw = await request.read()

        def read() -> T:
            try:
                body = orjson.loads(raw)
            except orjson.JSONDecodeError as error:
                raise RequestError(f"the body is not valid JSON in valid Unicode: {error}") from None
            if not isinstance(body, dict):
                raise RequestError("the body must be a JSON object")
            delivery = parse(Delivery, body)
            if delivery.model not in (None, self._llm.model):
                message = f"model {delivery.model!r:.200} is not served here, only '{self._llm.model}'"
                raise Refusal(404, message, "model")
            return use(body, delivery)

        return await asyncio.to_thread(read) if len(raw) > LARGE_BODY_BYTES else read()

    def _admit(self, prompts: int, n: int) -> None:
        if prompts > MAX_WAITING or prompts * n > MAX_CHOICES:
            raise RequestError(
                f"prompt: a request may have {MAX_WAITING:,} prompts and {MAX_CHOICES:,} choices. Split it.",
                "prompt",
            )
        self._parts.loop.check_alive()
        if self._parts.loop.waiting + prompts > MAX_WAITING:
            raise Refusal(429, f"the queue is full, at {MAX_WAITING:,} waiting requests. Try again later.")


def _check_repeats(params: CompletionParams | ChatParams, generation: Generation, delivery: Delivery) -> None:
    """Each choice may repeat its prompt, at no cost to the model: a small request could fill the memory."""
    repeated = generation.prompt_tokens * (delivery.return_token_ids and isinstance(params, CompletionParams))
    if params.echo:
        repeated += sum(len(prompt.source or prompt.ids) for prompt in generation.prompts)
        repeated += generation.prompt_tokens * (0 if params.alternatives is None else params.alternatives + 1)
    if repeated * params.n > MAX_REPEATED:
        raise RequestError(
            f"with echo or return_token_ids, the choices would repeat over {MAX_REPEATED:,} characters, ids "
            "and log-probabilities of the prompt. Lower n or logprobs, or send less.",
            "echo" if params.echo else "return_token_ids",
        )


async def _stream(request: web.Request, generation: Generation, reply: Reply) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with suppress(ConnectionError):  # the client has left, and closing `steps` has aborted its request
        await response.prepare(request)
        try:
            async with aclosing(generation.steps()) as steps:
                async for pieces in steps:
                    await response.write(reply.events(pieces))
            ending = reply.last_events()
        except ConnectionError:
            raise
        except Exception as error:  # too late for a status
            ending = event(describe(error, request))
        await response.write_eof(ending + b"data: [DONE]\n\n")
    return response
