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
        own = {"card": {"owned_by": program}, "metrics": lambda server: PAGES[program](server.scheduler)}
        own |= {"elsewhere": self._server_info} if program == "sglang" else {}
        super().__init__(script=self._generate, **own | options)
        self.scheduler, self._delay_s = Scheduler(settings or Settings()), delay_s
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
            due_s += step.cost_s  # so that a late timer does not slow the server
            await asyncio.sleep(due_s - self.clock.now())
            for sequence in step.emitted:
                if on_token := self._listeners.get(sequence):
                    on_token(due_s)

    async def _generate(self, request, body):
        ids = [zlib.crc32(each.encode()) if isinstance(each, str) else each for each in self._ids(body)]
        sequence, tokens = Sequence.of(ids, body["max_tokens"], body.get("cache_salt")), asyncio.Queue()
        is_chat, sent = "messages" in body, 0
        if delay_s := self._delay_s(body):
            await asyncio.sleep(delay_s)
        async with self.running(sequence, lambda time_s: tokens.put_nowait(sequence.generated)):
            response = await stream(request) if body.get("stream") else None
            while sent < sequence.output_len:
                count = await tokens.get() - sent
                sent += count
                if response is not None:
                    await response.write(_chunk(is_chat, count, sent == sequence.output_len))
        counts = usage(sequence.prompt_len, sequence.output_len, sequence.cached_tokens)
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
    why = "length" if is_last else None
    return delta(why, content=TOKEN * tokens) if is_chat else text(TOKEN * tokens, why)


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
