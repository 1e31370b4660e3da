"""Turns the faults of every route into OpenAI's error object."""

import logging

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from inferlab.engine.errors import EngineStopped, RequestError
from inferlab.engine.server.bodies import MAX_BODY_MIB
from inferlab.engine.server.replies import Json

log = logging.getLogger(__name__)

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class Refusal(RequestError):
    """A request that gets another status than 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.status = status


def json_response(data: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(data), status=status, content_type="application/json")


def describe(error: Exception, request: web.Request) -> Json:
    """OpenAI's error object. Its code is the HTTP status, as in vLLM."""
    message, param = str(error), getattr(error, "param", None)
    if isinstance(error, Refusal):
        status = error.status
    elif isinstance(error, RequestError):
        status = 400
    elif isinstance(error, web.HTTPRequestEntityTooLarge):
        status, message = 413, f"the body is larger than the limit of {MAX_BODY_MIB} MiB"
    elif isinstance(error, web.HTTPException):
        status, message = error.status, f"{request.method} {request.rel_url.raw_path}: {error.reason}"
    elif isinstance(error, web.RequestPayloadError):
        status, message = 400, f"the body cannot be read: {error}"
    elif isinstance(error, EngineStopped):
        status = 503
    else:
        log.error("%s failed", request.rel_url.raw_path, exc_info=error)
        status, message = 500, f"the server failed: {error!r}"
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        body = describe(error, request)
        return json_response(body, body["error"]["code"])
