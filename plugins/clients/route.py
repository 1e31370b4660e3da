"""What an HTTP client says of its route. aiohttp is slow to import, so it waits until something is sent."""

import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator

from inferlab import ConfigError, Handle, Record, Request, Send
from inferlab.plugins.clients.answers import TimedBody


@dataclass(frozen=True)
class Route:
    path_of: Callable[[Request], str]
    body_of: Callable[[Request], dict[str, Any]]
    read: Callable[
        [TimedBody, float, Request], Record
    ]  # given when it was sent, and what was, but the prompt
    is_openai: bool = True  # or else the server's own, at its root


def connect(
    handle: Handle, route: Route, headers: dict[str, str], connections: int
) -> AbstractAsyncContextManager[Send]:
    from inferlab.plugins.clients import transport

    return transport.connect(handle, route, headers, connections)


def _checked(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
            raise ConfigError(
                f"client.headers: {name!r} must be a plain name with one line of ASCII as its value"
            )
    return headers


Headers = Annotated[dict[str, str], AfterValidator(_checked)]
