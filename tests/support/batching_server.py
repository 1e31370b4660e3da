"""Serves the batching scheduler as vLLM would: over a real socket, in real or virtual time."""

import asyncio
import zlib
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from inferlab import Choice, Record
from support.batching import WAKE_S, Scheduler, Sequence, Settings
from support.scripted_server import DONE, TOKEN, ScriptedServer, delta, event, stream, text, usage

COUNTERS = (
    *("prompt_tokens", "generation_tokens", "request_success"),
    *("prefix_cache_queries", "prefix_cache_hits", "num_preemptions"),
)


class BatchingServer(ScriptedServer):
    """Its options are ScriptedServer's. `delay_s(body)` holds a request back before the scheduler gets it."""

    def __init__(self, settings=None, *, delay_s=lambda body: 0, **options):
        card = {"owned_by": "vllm"}
        super().__init__(script=self._generate, card=card, metrics=BatchingServer._counters, **options)
        self.scheduler, self._delay_s = Scheduler(settings or Settings()), delay_s
        self._listeners, self._stepping = {}, None

    @asynccontextmanager
    async def running(self, sequence, on_token):
        """While the block lasts, `on_token` is called with the time of each of the sequence's tokens."""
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
        is_chat, last = "messages" in body, sequence.output_len - 1
        chunks = [delta(why, content=TOKEN) if is_chat else text(TOKEN, why) for why in (None, "length")]
        if delay_s := self._delay_s(body):
            await asyncio.sleep(delay_s)
        async with self.running(sequence, tokens.put_nowait):
            response = await stream(request) if body.get("stream") else None
            for number in range(sequence.output_len):
                await tokens.get()
                if response is not None:
                    await response.write(chunks[number == last])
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

    def _counters(self):
        scheduler, pool, labels = self.scheduler, self.scheduler.pool, f'{{model_name="{self.card["id"]}"}}'
        gauges = {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": 1 - pool.free / pool.total,
        }
        values = [(f"{name}_total", "counter", scheduler.counters[name]) for name in COUNTERS]
        values += [(name, "gauge", value) for name, value in gauges.items()]
        return "".join(
            f"# TYPE vllm:{name} {kind}\nvllm:{name}{labels} {value}\n" for name, kind, value in values
        )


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
            if len(times_s) == sequence.output_len:
                finished.set()

        if delay_s := self.delay_s(request):
            await asyncio.sleep(delay_s)
        async with self.server.running(sequence, on_token):
            await finished.wait()
        choice = Choice(TOKEN * len(times_s), chunk_times_s=times_s, finish_reason="length")
        return Record(sent_s, times_s[-1], [choice], sequence.prompt_len, 0, len(times_s))
