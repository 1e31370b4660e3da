"""Tells a server that may charge for each token from one's own."""

import ipaddress
import re
import socket
from urllib.parse import urlsplit

from inferlab.contracts.engines import Handle
from inferlab.probe.settings import SETTINGS


def may_be_hosted(handle: Handle) -> bool:
    """A provider may run vLLM too, so any server on the internet that takes a key counts."""
    if handle.pid is not None:
        return False
    has_key, is_public = bool(handle.headers), _is_public(urlsplit(handle.url or "").hostname)
    if handle.has_open_weights:
        return has_key and is_public
    return has_key or is_public or bool(re.search(SETTINGS.hosted_models, handle.model))


def _is_public(host: str | None) -> bool:
    try:
        return any(ipaddress.ip_address(found[4][0]).is_global for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return True
