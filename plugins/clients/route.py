"""What every HTTP client has: its headers, and each request's URL, body and way to read the answer."""

import re
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator

from inferlab import ConfigError, Handle, Record, Request, Send
from inferlab.plugins.clients.responses import Response


def _checked(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
            raise ConfigError(
                f"client.headers: {name!r} must be a plain name with one line of ASCII as its value"
            )
    return headers


Headers = Annotated[dict[str, str], AfterValidator(_checked)]


@dataclass(frozen=True, kw_only=True)
class HttpClient(ABC):
    headers: Headers = field(default_factory=dict, repr=False)
    """HTTP headers for every request, as in `client.headers.X-Team=search`. Their values are never stored."""

    def connect(self, handle: Handle, connections: int) -> AbstractAsyncContextManager[Send]:
        from inferlab.plugins.clients import transport  # aiohttp is slow to import

        return transport.connect(self, handle, connections)

    @abstractmethod
    def url(self, handle: Handle, request: Request) -> str: ...

    @abstractmethod
    def body(self, handle: Handle, request: Request) -> dict[str, Any]:
        """A field that is None is not sent."""

    @abstractmethod
    def read(self, response: Response, request: Request) -> Record:
        """Raise BadAnswer if it is an error or is not whole. The request no longer has its prompt."""


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
