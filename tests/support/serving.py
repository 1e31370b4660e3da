"""Runs an engine's routes on a real loopback socket, in this process, and talks to them."""

import asyncio
import http.client
import json
import select
import threading
import time
from contextlib import closing, contextmanager

from prometheus_client.parser import text_string_to_metric_families

from inferlab.engine.server.access import Access
from inferlab.engine.server.serve import bind, listen

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@contextmanager
def serving(llm, **access):
    loop = asyncio.new_event_loop()
    with bind("127.0.0.1", 0) as listener:
        runner = loop.run_until_complete(listen(llm, listener, Access(**access)))
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        try:
            yield Caller(listener.getsockname()[1], llm)
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


class Caller:
    def __init__(self, port, llm=None):
        self.port, self.llm = port, llm
        self.url = f"http://127.0.0.1:{port}"

    def send(self, route, body=None, headers=None, method=None):
        """A connection whose request is on its way."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=900)
        raw = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method or ("GET" if body is None else "POST"), route, raw, headers or {})
        return connection

    def has_answered(self, connection):
        return bool(select.select([connection.sock], [], [], 0)[0])

    def call(self, route, body=None, headers=None):
        """The status, and the answer: JSON parsed, anything else as text."""
        with closing(self.send(route, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.loads(text) if is_json else text

    def ok(self, route, body=None):
        status, answer = self.call(route, body)
        assert status == 200, answer
        return answer

    def stream(self, route, body):
        *events, done, rest = self.ok(route, {**body, "stream": True}).split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: ") for event in events)
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def metrics(self):
        families = text_string_to_metric_families(self.ok("/metrics"))
        return {
            ".".join([sample.name.removeprefix("inferlab:"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]


def until(condition):
    deadline = time.monotonic() + 900
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
