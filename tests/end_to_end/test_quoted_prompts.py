"""A server's error may quote the prompt, and only the file of requests may then hold it."""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from aiohttp import web

from inferlab.cli import run as run_command
from support.measuring import Words, run
from support.scripted_server import DONE, ScriptedServer, event, stream

PRIVATE = "Mirabelle"
SAID = f"\x1b[31m'{PRIVATE} is ill' is past the maximum context length; top_k is unknown"


def test_summaries_name_the_status_the_kind_and_the_key(tracked, database, capsys):
    async def refuse(request, body):
        is_refused = PRIVATE in body["prompt"] or body["max_tokens"] == 3
        return web.json_response({"error": {"message": SAID}}, status=400) if is_refused else None

    Path("prompts.txt").write_text(f"{PRIVATE} is ill\nAll is well\n")
    with ScriptedServer(script=refuse) as server:
        overrides = [
            *("engine=remote", f"engine.url={server.url}", "dataset=prompts", "dataset.path=prompts.txt"),
            *("dataset.output_len=2,3", "request.extra_body.top_k=5", "load.warmups=0", "output_dir=out"),
        ]
        assert run_command([*overrides, *tracked]) == 1
    stored = {file: file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}
    assert {file.name for file, data in stored.items() if PRIVATE.encode() in data} == {"requests.jsonl"}
    kind = "HTTP 400, too long for the context (for top_k, set request.extra_body.top_k=null)"
    assert {file.name for file, data in stored.items() if kind.encode() in data} >= {
        "result.json",
        "failure.json",
        "report.html",
    }
    runs = database.read_bytes()
    assert (kind.encode() in runs, PRIVATE.encode() in runs) == (True, False)
    assert PRIVATE not in str(capsys.readouterr())
    assert b"\x1b" not in stored[Path("out/summary.md")]


@pytest.mark.parametrize(
    "piece",
    [
        event({"error": {"message": SAID}}),
        f"event: error\ndata: {SAID}\n\n".encode(),
        f"data: {SAID}\n\n".encode(),
    ],
)
def test_an_error_inside_a_stream_is_not_quoted(piece):
    with ScriptedServer(script=lambda request, body: stream(request, piece, DONE)) as server:
        measured = run(server, Words())
    assert (PRIVATE in measured.records[0].error, PRIVATE in repr(measured.verdict)) == (True, False)


@dataclass(frozen=True)
class Raising:
    @asynccontextmanager
    async def connect(self, handle, connections):
        async def send(request):
            raise PermissionError(SAID)

        yield send


def test_of_a_plugins_exception_only_the_type_is_named():
    with ScriptedServer() as server:
        failure = run(server, Words(), Raising()).failure
    assert ("PermissionError" in failure, PRIVATE in failure) == (True, False)
