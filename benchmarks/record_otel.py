"""Records a small agent with OpenTelemetry's own OpenAI instrumentation, once in each of its content modes.

python benchmarks/record_otel.py FOLDER

It wrote the files in tests/plugins/datasets/recorded. It needs an environment of its own, without inferlab:
pip install openai httpx opentelemetry-instrumentation-openai-v2==2.4b0 opentelemetry-util-genai==0.4b0 \
    opentelemetry-exporter-otlp-json-file opentelemetry-exporter-otlp-proto-common
"""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openai
from google.protobuf.json_format import MessageToJson
from opentelemetry import trace
from opentelemetry.exporter.otlp.json.file._log_exporter import FileLogExporter
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

LATEST = "gen_ai_latest_experimental"
MODES = {  # the conventions, and what is captured
    "old_without_content": ("", "false"),
    "old_with_logs": ("", "true"),
    "new_without_content": (LATEST, "no_content"),
    "new_with_spans": (LATEST, "span_only"),
    "new_with_logs": (LATEST, "event_only"),
    "new_with_both": (LATEST, "span_and_event"),
}
AS_PROTOBUF_PRINTS_IT = "new_with_spans"  # one indented document, with ids in base64
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
TOKEN_S = 0.05


class Model(BaseHTTPRequestHandler):
    """Answers with `max_tokens` words, and counts 20 tokens for each message."""

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "input" in body:
            data = [{"index": 0, "embedding": [0.5]}]
            return self._send(200, {"model": "m", "data": data, "usage": {"prompt_tokens": 3}})
        if body["model"] == "busy":
            return self._send(429, {"error": {"message": "busy"}})
        tokens, calls = body["max_tokens"], len(body["messages"]) == 2 and "tools" in body
        time.sleep(tokens * TOKEN_S)
        said = {"role": "assistant", **({"tool_calls": [CALL]} if calls else {"content": "ebb " * tokens})}
        choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
        choice["delta" if body.get("stream") else "message"] = said
        usage = {"prompt_tokens": 20 * len(body["messages"]), "completion_tokens": tokens}
        answer = {"id": f"answer-{tokens}", "model": "m", "choices": [choice], "usage": usage}
        return self._send(200, answer, streams=body.get("stream"))

    def _send(self, status: int, answer: dict, streams: bool = False) -> None:
        text = json.dumps(answer)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {text}\n\ndata: [DONE]\n\n" if streams else text).encode())

    def log_message(self, *arguments: object) -> None:
        pass


async def agent(client: openai.AsyncOpenAI, tracer: trace.Tracer) -> None:
    """Five calls, told apart by their lengths. The third and fourth overlap."""
    history = [
        {"role": "system", "content": "You plan trips by boat."},
        {"role": "user", "content": "When can I leave Brest?"},
    ]

    async def ask(messages: list, tokens: int, pause_s: float, **options: object) -> None:
        await asyncio.sleep(pause_s)
        options = {"model": "m", "messages": messages, "max_tokens": tokens} | options
        answer = await client.chat.completions.create(**options)
        if options.get("stream"):
            async for _ in answer:
                pass

    def user(text: str) -> dict:
        return {"role": "user", "content": text}

    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": "trip"}
    with tracer.start_as_current_span("invoke_agent", attributes=attributes):
        await ask(history, 3, 0, tools=TOOLS)
        with tracer.start_as_current_span("tide", attributes={"gen_ai.operation.name": "execute_tool"}):
            await client.embeddings.create(model="m", input="tides at Brest", encoding_format="float")
        history += [
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call_1", "content": "High water is at noon."},
        ]
        await ask(history, 4, 0.2, tools=TOOLS)
        history.append({"role": "assistant", "content": "At noon."})
        await asyncio.gather(
            ask([*history, user("And the wind?")], 12, 0.1),
            ask([*history, user("And the swell?")], 5, 0.2, stream=True),
        )
    with tracer.start_as_current_span("invoke_agent", attributes=attributes):  # a trace of its own
        with suppress(openai.RateLimitError):
            await ask(history, 1, 0.1, model="busy")
        history += [user("And the wind?"), {"role": "assistant", "content": "Fair."}, user("Book it.")]
        await ask(history, 6, 0.1)


def record(mode: str, folder: Path) -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    is_document, kept = mode == AS_PROTOBUF_PRINTS_IT, InMemorySpanExporter()
    with (folder / f"{mode}.json{'' if is_document else 'l'}").open("w") as file:
        spans, logs = TracerProvider(), LoggerProvider()
        spans.add_span_processor(SimpleSpanProcessor(kept if is_document else FileSpanExporter(stream=file)))
        if not is_document:
            logs.add_log_record_processor(BatchLogRecordProcessor(FileLogExporter(stream=file), 60_000))
        OpenAIInstrumentor().instrument(tracer_provider=spans, logger_provider=logs)
        url = f"http://127.0.0.1:{server.server_port}"
        asyncio.run(
            agent(openai.AsyncOpenAI(base_url=url, api_key="-", max_retries=0), spans.get_tracer("a"))
        )
        logs.shutdown()
        if is_document:
            file.write(MessageToJson(encode_spans(kept.get_finished_spans()), indent=1))


if __name__ == "__main__":
    if sys.argv[2:]:
        record(sys.argv[2], Path(sys.argv[1]))
    else:  # the instrumentation reads its settings once in a process
        for mode, (conventions, content) in MODES.items():
            settings = {
                "OTEL_SEMCONV_STABILITY_OPT_IN": conventions,
                "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": content,
            }
            subprocess.run(
                [sys.executable, __file__, sys.argv[1], mode], env=os.environ | settings, check=True
            )
