"""Sends an answer as fast as its client reads it, and makes no more of it meanwhile."""

from collections.abc import Iterator
from contextlib import aclosing, suppress

from aiohttp import web

from inferlab.engine.requests.generation import Generation
from inferlab.engine.requests.pacing import paced
from inferlab.engine.server.guards import describe
from inferlab.engine.server.replies import Reply, event

BLOCK_BYTES = 256 * 1024


async def send_whole(request: web.Request, parts: Iterator[bytes]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    with suppress(ConnectionError):
        unsent = bytearray()
        await _send_blocks(request, response, parts, unsent)
        if not response.prepared:
            return web.Response(body=unsent, content_type="application/json")
        await response.write_eof(bytes(unsent))
    return response


async def send_stream(request: web.Request, generation: Generation, reply: Reply) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with suppress(ConnectionError):  # the client has left, and closing `steps` has aborted its request
        await response.prepare(request)
        unsent = bytearray()
        try:
            async with aclosing(generation.steps()) as steps:
                async for outputs in steps:
                    await _send_blocks(request, response, reply.events(outputs), unsent)
                    await _flush(response, unsent)
            unsent += reply.last_events()
        except ConnectionError:
            raise
        except Exception as error:  # too late for a status
            unsent += event(describe(error, request))
        await response.write_eof(bytes(unsent) + b"data: [DONE]\n\n")
    return response


async def _send_blocks(
    request: web.Request, response: web.StreamResponse, parts: Iterator[bytes], unsent: bytearray
) -> None:
    """What does not fill a block is left in `unsent`."""
    async for part in paced(parts):
        unsent += part
        if len(unsent) >= BLOCK_BYTES:
            await response.prepare(request)
            await _flush(response, unsent)


async def _flush(response: web.StreamResponse, unsent: bytearray) -> None:
    if unsent:
        await response.write(bytes(unsent))
        unsent.clear()
