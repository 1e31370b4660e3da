"""Runs the server until it is told to stop."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import uvloop
from aiohttp import web

from inferlab.engine.errors import SetupError
from inferlab.engine.llm import LLM
from inferlab.engine.options import EngineOptions
from inferlab.engine.server.access import Access
from inferlab.engine.server.routes import application

log = logging.getLogger(__name__)

GRACE_S = 3.0  # for requests in flight to finish, once the server is told to stop
FAREWELL_S = 0.2  # for their errors to be sent; a reader that has stalled is not waited for
BACKLOG = 4096
SWITCH_INTERVAL_S = 0.0002  # the longest that the step loop waits for the GIL; Python's default is 5 ms


def serve(
    model: str,
    options: EngineOptions | None = None,
    *,
    core: Literal["builtin", "transformers"] = "builtin",
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    allowed_origins: Sequence[str] = (),
    allowed_hosts: Sequence[str] = (),
) -> None:
    """Serve `model` until SIGTERM or Ctrl-C. Call it from the main thread of a process of its own."""
    with bind(host, port) as listener:
        access = Access(api_key, allowed_origins, allowed_hosts, host, address=listener.getsockname()[0])
        with LLM(model, options, core=core) as llm:
            _tune_process()
            uvloop.run(_serve(llm, listener, access))


def bind(host: str, port: int) -> socket.socket:
    """Take the port before the model loads, so that a taken one is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise SetupError(f"cannot listen on {host}:{port}: {error}. Choose another host or port.") from error
    return listener


async def listen(llm: LLM, listener: socket.socket, access: Access) -> web.AppRunner:
    # Without handler_cancellation, aiohttp lets a request run on after its client has left.
    runner = web.AppRunner(application(llm, access), handler_cancellation=True, access_log=None)
    await runner.setup()
    site = web.SockSite(runner, listener, backlog=BACKLOG)
    await site.start()
    setup = llm.setup
    log.info("serving %s at %s (%s, %s, %s)", llm.model, site.name, setup.device, setup.backend, setup.dtype)
    return runner


def _tune_process() -> None:
    with suppress(ValueError):  # macOS refuses "unlimited"
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # each connection takes one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    gc.freeze()  # a full collection would walk all of torch and transformers, and stall the step loop


async def _serve(llm: LLM, listener: socket.socket, access: Access) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = await listen(llm, listener, access)

    await stop.wait()
    draining = asyncio.create_task(runner.cleanup())
    await asyncio.wait([draining], timeout=GRACE_S)
    await asyncio.to_thread(llm.close)  # what is still unfinished gets an error, not a cut connection
    await asyncio.wait([draining], timeout=FAREWELL_S)
    for connection in runner.server.connections if runner.server else ():
        if connection.transport:
            connection.transport.abort()
    await asyncio.wait([draining], timeout=FAREWELL_S)
