"""Serves the batching scheduler as vLLM would: over a real socket, in real or virtual time."""

import asyncio
import zlib
from collections.abc import Callable
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache

from aiohttp import web

from inferlab import Choice, Record
from support.batching import WAKE_S, Scheduler, Sequence, Settings
from support.batching_pages import PAGES
from support.scripted_server import DONE, TOKEN, ScriptedServer, delta, event, stream, text, usage


class BatchingServer(ScriptedServer):
    """Its options are ScriptedServer's. `delay_s(body)` holds a request back before the scheduler gets it.

    `program` is whose counters it shows: `vllm` or `sglang`.
    """

    def __init__(self, settings=None, *, delay_s=lambda body: 0, program="vllm", **options):
        settings = settings or Settings()
        card = {"max_model_len": settings.context_len} if settings.context_len else {}
        own = {"card": card, "can_reset": settings.can_reset}
        if settings.has_metrics:
            card["owned_by"], own["metrics"] = program, lambda server: PAGES[program](server.scheduler)
        own |= {"elsewhere": self._server_info} if program == "sglang" else {}
        super().__init__(script=self._generate, **own | options)
        self.scheduler, self._delay_s = Scheduler(settings), delay_s
        self._listeners, self._stepping = {}, None

    @contextmanager
    def beside(self, other):
        """Serves on the event loop of a server that is running, and so by its clock."""
        self.clock, loop = other.clock, other._loop
        asyncio.run_coroutine_threadsafe(self._start(), loop).result()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), loop).result()

    @asynccontextmanager
    async def running(self, sequence, on_token):
        """While the block lasts, `on_token` is called with the time of each step that gives it tokens."""
        settings = self.scheduler.settings
        if delay_s := settings.request_s + settings.tokenize_s * sequence.prompt_len:
            await asyncio.sleep(delay_s)
        self.scheduler.add(sequence)
        self._listeners[sequence] = on_token
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        try:
            yield
        finally:
            del self._listeners[sequence]
            if not sequence.is_finished:
                self.scheduler.abort(sequence)

    async def _step_until_idle(self):
        due_s = self.clock.now() + WAKE_S
        await asyncio.sleep(WAKE_S)
        while not self.scheduler.is_idle:
            step = self.scheduler.step()
            due_s += step.cost_s * self._slowdown(due_s)  # so that a late timer does not slow the server
            await asyncio.sleep(due_s - self.clock.now())
            for sequence in step.emitted:
                if on_token := self._listeners.get(sequence):
                    on_token(due_s)

    def _slowdown(self, time_s):
        return 1

    def sequence_of(self, body):
        output_len = body.get("max_tokens") or body["max_completion_tokens"]
        answer = self._numbers({"prompt": TOKEN})[-1:] * output_len * self.scheduler.settings.caches_answers
        return Sequence.of(self._numbers(body), output_len, body.get("cache_salt"), answer)

    def _numbers(self, body):
        return [zlib.crc32(each.encode()) if isinstance(each, str) else each for each in self._ids(body)]

    async def _generate(self, request, body):
        settings, sequence, finished = self.scheduler.settings, self.sequence_of(body), asyncio.Event()
        is_chat, sent, length = "messages" in body, 0, sequence.prompt_len + sequence.output_len
        if length > (most := settings.context_len or settings.kv_tokens):
            said = f"This model's maximum context length is {most} tokens. You requested {length} tokens."
            return web.json_response({"error": {"message": said}}, status=400)

        def on_token(time_s):
            nonlocal sent
            # Straight to the socket: waking a task for each token would make a real-time server late.
            if response is not None and request.transport and not request.transport.is_closing():
                request.transport.write(_chunk(is_chat, sequence.generated - sent, sequence.is_finished))
            sent = sequence.generated
            if sequence.is_finished:
                finished.set()

        if delay_s := self._delay_s(body):
            await asyncio.sleep(delay_s)
        response = await stream(request) if body.get("stream") else None
        async with self.running(sequence, on_token):
            await finished.wait()
        counts = usage(sequence.prompt_len, sequence.output_len, sequence.cached_tokens)
        if not settings.reports_cached_tokens:
            del counts["prompt_tokens_details"]
        if response is None:
            whole = TOKEN * sequence.output_len
            said = {"message": {"content": whole}} if is_chat else {"text": whole}
            return web.json_response(
                {"choices": [{"index": 0, "finish_reason": "length", **said}], "usage": counts}
            )
        await response.write(event({"choices": [], "usage": counts}) + DONE)
        return response

    async def _reset(self, request):
        self.scheduler.pool.reset()  # vLLM answers 200 whether or not it could
        return web.Response()

    async def _server_info(self, request):
        if request.path != "/server_info":
            raise web.HTTPNotFound
        algorithm = "EAGLE" if self.scheduler.settings.draft_tokens else None
        return web.json_response({"version": "0.5", "speculative_algorithm": algorithm})


@cache
def _chunk(is_chat, tokens, is_last):
    """An event, framed for HTTP's chunked encoding."""
    why = "length" if is_last else None
    data = delta(why, content=TOKEN * tokens) if is_chat else text(TOKEN * tokens, why)
    return b"%x\r\n%b\r\n" % (len(data), data)


@contextmanager
def batching_fleet(settings, **options):
    """A server for each of the settings, all on one virtual clock, which `engine=remote` then has too."""
    with ExitStack() as stack:
        first = stack.enter_context(BatchingServer(settings[0], virtual_time=True, **options))
        yield [
            first,
            *(stack.enter_context(BatchingServer(each, **options).beside(first)) for each in settings[1:]),
        ]


@dataclass(frozen=True)
class Shortcut:
    """A client that calls a server in virtual time directly, for loads too long to send through HTTP."""

    server: BatchingServer
    delay_s: Callable = lambda request: 0

    @asynccontextmanager
    async def connect(self, handle, connections):
        yield self._send

    async def _send(self, request):
        sent_s, times_s, finished = self.server.clock.now(), [], asyncio.Event()
        sequence = Sequence(len(request.prompt), request.output_len)

        def on_token(time_s):
            times_s.append(time_s)
            if sequence.is_finished:
                finished.set()

        if delay_s := self.delay_s(request):
            await asyncio.sleep(delay_s)
        async with self.server.running(sequence, on_token):
            await finished.wait()
        choice = Choice(TOKEN * sequence.output_len, chunk_times_s=times_s, finish_reason="length")
        return Record(sent_s, times_s[-1], [choice], sequence.prompt_len, 0, sequence.output_len)
