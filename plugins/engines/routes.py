"""Calls a server's routes outside a load."""

import http.client
import json
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from inferlab import ConfigError, EngineError, Handle

TIMEOUT_S = 10
REFUSAL_S = 0.5  # how much longer than the list of models a server may take to say that it lacks a route
RESET_ROUTES = ("/reset_prefix_cache", "/flush_cache")  # inferlab's and vLLM's, and SGLang's
NO_SUCH_ROUTE = "/inferlab_no_such_route"
NO_SUCH_MODEL = "inferlab-no-such-model"
SMALLEST_REQUESTS: dict[str, dict[str, Any]] = {
    "/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/completions": {"prompt": "Hi", "max_tokens": 1},
    "/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/responses": {"input": "Hi", "max_output_tokens": 16, "store": False},
    "/embeddings": {"input": "Hi"},
    "/rerank": {"query": "Hi", "documents": ["Hi"]},
}


class RouteHangs(EngineError):
    """The server gave no answer in time."""


def is_ready(url: str) -> bool:
    """Whether the server has loaded its model. Some list it sooner, and say so only at /health."""
    try:
        return not any(is_unwell(call("GET", url + route, {})[0]) for route in ("/health", "/v1/models"))
    except EngineError:
        return False


def is_unwell(status: int) -> bool:
    """Whether a status tells of the server, rather than of a route that it lacks."""
    return status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED


def optional_timeout_s(server: Handle, listing_s: float) -> float:
    """How long to wait for a route that the server may lack. Its list of models took `listing_s`.

    A server that refuses an invented route at once is slow only where it is at work, as in emptying its
    cache, and gets the full time. One that leaves such a route unanswered must not hold up the run.
    """
    try:
        ask(server, "GET", NO_SUCH_ROUTE, short_timeout_s(listing_s))
    except RouteHangs:
        return short_timeout_s(listing_s)
    return TIMEOUT_S


def short_timeout_s(listing_s: float) -> float:
    """For a route that needs no more work than the list of models, which took `listing_s`."""
    return REFUSAL_S + 2 * listing_s


def ask(server: Handle, method: str, route: str, timeout_s: float) -> dict[str, Any] | None:
    """The JSON object from an optional route, which is empty if it gave none. None if the route failed."""
    if (body := fetch(server, method, route, timeout_s)) is None:
        return None
    with suppress(ValueError):
        if isinstance(answer := json.loads(body), dict):
            return answer
    return {}


def fetch(server: Handle, method: str, route: str, timeout_s: float) -> bytes | None:
    """The body from an optional route, or None if the route failed."""
    try:
        status, body = call(method, f"{server.url}{route}", server.headers, timeout_s=timeout_s)
    except RouteHangs:
        raise  # its other routes may hang too, so the caller stops asking
    except EngineError:  # if the server is gone, the load will say so
        return None
    return body if status in (200, 204) else None


def reset_cache(server: Handle, other_resets: Sequence[str], timeout_s: float) -> bool:
    """Empty the prefix cache, and say whether that worked. Some servers say yes to any route."""

    def succeeds(route: str) -> bool:
        answer = ask(server, "POST", route, timeout_s)
        return answer is not None and not answer.get("error") and answer.get("success") is not False

    is_empty = False
    with suppress(RouteHangs):
        for route in other_resets:
            succeeds(route)  # the answer tells nothing: vLLM does not check that it worked
        is_empty = any(map(succeeds, RESET_ROUTES))
        if is_empty and succeeds(NO_SUCH_ROUTE):
            return False
    return is_empty


def knows_model(server: Handle, model: str) -> bool:
    """Whether a server takes the name and refuses an invented one. Many answer to any name at all."""

    def status(route: str, name: str) -> int:
        return post(server, server.address(route), {"model": name, **SMALLEST_REQUESTS[route]})[0]

    for route in SMALLEST_REQUESTS:
        if (invented := status(route, NO_SUCH_MODEL)) == HTTPStatus.OK:
            return False
        # A 400 after a 404 is about something else, such as `max_tokens` for a model that reasons.
        if (own := status(route, model)) == HTTPStatus.OK or (invented, own) == (404, 400):
            return True
    return False


def post(
    server: Handle, url: str, fields: Mapping[str, Any], timeout_s: float = TIMEOUT_S
) -> tuple[int, bytes]:
    """Send JSON with the server's headers, and give the status and the body."""
    headers = {"Content-Type": "application/json", **server.headers}
    return call("POST", url, headers, json.dumps(fields).encode(), timeout_s)


def call(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None = None, timeout_s: float = TIMEOUT_S
) -> tuple[int, bytes]:
    """One request's status and body. No redirect is followed, so the key goes nowhere else."""
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection, server = kind(parts.netloc, timeout=timeout_s), f"{parts.scheme}://{parts.netloc}"
    try:
        connection.request(method, url.removeprefix(server), body, headers)
        response = connection.getresponse()
        return response.status, response.read()
    except ssl.SSLCertVerificationError as error:
        raise ConfigError(
            f"the certificate of {server} is not trusted: {error.verify_message}. If it is your own, set the "
            "environment variable SSL_CERT_FILE to a file that holds it, or its authority's."
        ) from error
    except ssl.SSLError as error:
        raise EngineError(
            f"{server} does not speak TLS ({error.reason}). Try http:// in engine.url."
        ) from error
    except (OSError, http.client.HTTPException) as error:
        failure = RouteHangs if isinstance(error, TimeoutError) else EngineError
        raise failure(f"no server answers at {server}: {error}. Start it, or check the URL.") from error
    finally:
        connection.close()
