"""The inference engine, as a library and as a server."""

from importlib import import_module
from typing import TYPE_CHECKING

from inferlab.engine.errors import EngineStopped, RequestError, SetupError
from inferlab.engine.host.machine import cache_folder, within_cpu_quota
from inferlab.engine.limits import Limits, Placement, measure_limits, place_in_float32
from inferlab.engine.options import EngineOptions
from inferlab.engine.requests.catalog_files import read_catalog
from inferlab.engine.requests.outputs import Output, Token

if TYPE_CHECKING:
    from inferlab.engine.llm import LLM
    from inferlab.engine.reader import Reader
    from inferlab.engine.server.serve import serve

__all__ = [
    "LLM",
    "EngineOptions",
    "EngineStopped",
    "Limits",
    "Output",
    "Placement",
    "Reader",
    "RequestError",
    "SetupError",
    "Token",
    "cache_folder",
    "measure_limits",
    "place_in_float32",
    "read_catalog",
    "serve",
    "within_cpu_quota",
]

_LATE = {
    "LLM": "inferlab.engine.llm",
    "Reader": "inferlab.engine.reader",
    "serve": "inferlab.engine.server.serve",
}


def __getattr__(name: str) -> object:
    """Import on first use what needs torch and transformers, which take seconds to load."""
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LATE[name]), name)
