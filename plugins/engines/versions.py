"""Asks a server for its version, and for the weights behind the name that it serves."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from inferlab import EngineError, Handle
from inferlab.plugins.engines.routes import call

ROUTES_OF_OWNER = {"sglang": ("/server_info", "/get_server_info"), "llamacpp": ("/props",)}
OTHER_ROUTES = ("/version", "/api/version")  # inferlab's and vLLM's, and Ollama's


def versions(server: Handle, card: Mapping[str, Any]) -> dict[str, str]:
    """The facts `version` and `root`, where it states them. `card` is the model's entry in its list."""
    owner = str(card.get("owned_by"))
    answers = (_version_info(server, route) for route in ROUTES_OF_OWNER.get(owner, OTHER_ROUTES))
    info = next(filter(None, answers), {})
    # Ollama's names stay when a model is pulled anew. Its `created` is when that was.
    pulled = f"{card['id']} as of {card.get('created')}" if owner == "library" else None
    facts = {
        "version": info.get("version") or info.get("build_info"),
        "root": info.get("model_path") or card.get("root") or pulled,
    }
    return {name: str(value) for name, value in facts.items() if value}


def _version_info(server: Handle, route: str) -> dict[str, Any]:
    with suppress(EngineError, ValueError):
        status, body = call("GET", f"{server.url}{route}", server.headers)
        if status == 200 and isinstance(info := json.loads(body), dict):
            return info if info.keys() & {"version", "build_info"} else {}
    return {}
