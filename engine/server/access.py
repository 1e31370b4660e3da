"""Who may call the server: which hosts, which web pages, and with what key."""

import hmac
import re
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address

from aiohttp import web
from aiohttp.typedefs import Handler

from inferlab.engine.errors import SetupError
from inferlab.engine.server.guards import Refusal

ANY = "*"
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d+)?", re.ASCII)
_ORIGIN = re.compile(rf"(?P<origin>[a-z][a-z0-9+.-]*://{_HOST.pattern})/?", re.ASCII)
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class Access:
    """`host` and `address` are where the server listens: as it was given, and as the socket has it."""

    def __init__(
        self,
        api_key: str | None = None,
        allowed_origins: Sequence[str] = (),
        allowed_hosts: Sequence[str] = (),
        host: str = "127.0.0.1",
        address: str = "127.0.0.1",
    ) -> None:
        if isinstance(allowed_origins, str) or isinstance(allowed_hosts, str):
            raise SetupError("allowed_origins and allowed_hosts are lists, even of one")
        self._api_key = api_key
        self._origins = set(map(_allowed_origin, allowed_origins))
        self._hosts = {host.lower(), *map(_allowed_host, allowed_hosts)}
        if not allowed_hosts and not ip_address(address).is_loopback:
            self._hosts.add(ANY)  # we cannot know by what names other machines reach this one

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._check_host(request.headers.get("Host"))
        if (origin := request.headers.get("Origin")) is not None:
            self._check_origin(origin)
            if request.method == "OPTIONS":  # a browser asks first, and sends no key with that question
                asked = request.headers.get("Access-Control-Request-Headers", "")
                return web.Response(status=204, headers={"Access-Control-Allow-Headers": asked})
        if self._api_key and request.path != "/health":
            _check_key(request.headers.get("Authorization", ""), self._api_key)
        return await handler(request)

    async def let_page_read(self, request: web.Request, response: web.StreamResponse) -> None:
        """A browser hides an answer from its page unless the answer names that page's origin."""
        if (origin := request.headers.get("Origin")) and self._origins & {origin, ANY}:
            response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})

    def _check_host(self, header: str | None) -> None:
        """A site can point its own name at 127.0.0.1. Browsers then take this server for that site."""
        if header is None or ANY in self._hosts:
            return
        name = _name_in(header)
        if name is None or not (name in self._hosts or _is_this_machine(name)):
            advice = "Call it as localhost, or add the name to engine.allowed_hosts."
            raise Refusal(403, f"this server does not answer to the Host {header!r:.200}. {advice}")

    def _check_origin(self, origin: str) -> None:
        """Any page that a user opens can post to localhost. Browsers name the page; programs do not."""
        if not self._origins & {origin, ANY}:
            advice = "To allow them, add it to engine.allowed_origins."
            raise Refusal(403, f"web pages of the Origin {origin!r:.200} may not call this server. {advice}")


def _check_key(header: str, api_key: str) -> None:
    scheme, _, given = header.partition(" ")
    is_correct = hmac.compare_digest(given.encode(errors="replace"), api_key.encode())
    if not (is_correct and scheme.lower() == "bearer"):
        raise Refusal(401, "the API key is missing or wrong. Send the header 'Authorization: Bearer KEY'.")


def _name_in(host: str) -> str | None:
    """Without its port, since a tunnel or a container may show the server at another."""
    found = _HOST.fullmatch(host.lower())
    return (found["address"] or found["name"]) if found else None


def _is_this_machine(name: str) -> bool:
    with suppress(ValueError):
        address = ip_address(name)
        return address.is_loopback or address.is_unspecified
    return name == "localhost" or name.endswith(".localhost")


def _allowed_host(given: str) -> str:
    if name := ANY if given == ANY else _name_in(given):
        return name
    raise SetupError(f"allowed_hosts holds {given!r}. Give a name such as llm.example.com, or * for any.")


def _allowed_origin(given: str) -> str:
    """As a browser writes it: in lower case, with no final slash and no default port."""
    if given == ANY:
        return ANY
    if found := _ORIGIN.fullmatch(given.lower()):
        return _DEFAULT_PORT.sub(r"\1\2", found["origin"])
    raise SetupError(
        f"allowed_origins holds {given!r}. Give a scheme, a host and perhaps a port, such as "
        "http://localhost:3000, or * for any."
    )
