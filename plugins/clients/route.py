"""What every HTTP client has: its headers, and each request's URL, body and way to read the answer."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

from inferlab import Handle, Record, Request, Send
from inferlab.plugins.clients.headers import Headers
from inferlab.plugins.clients.http_response import Response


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
