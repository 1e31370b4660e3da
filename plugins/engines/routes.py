"""Asks a server about itself, by routes that generate nothing."""

import http.client
import json
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from inferlab import DEFAULT_MODEL, ConfigError, EngineError, Handle, Launch

TIMEOUT_S = 10
FACTS = ("device", "device_name", "backend", "dtype", "weights")


def attach(url: str, launch: Launch, api_key: str | None, *, any_name: bool = False) -> Handle:
    """The handle of the server at `url`. With `any_name`, it may list the model under another name."""
    model = launch.model
    headers = {**({"Authorization": f"Bearer {api_key}"} if api_key else {}), **launch.headers}
    status, body = call(url, "GET", "/v1/models", headers)
    if status in (401, 403):
        raise ConfigError(
            f"{url} refused {'the API key' if api_key else 'a request with no API key'} (HTTP {status}). "
            "Set engine.api_key_env to the name of the environment variable that holds the key."
        )
    if status >= 500:
        raise EngineError(f"{url} is not ready: /v1/models gave HTTP {status}.")
    cards = _model_cards(body) if status == 200 else {}
    if not cards and model == DEFAULT_MODEL and not any_name:
        raise EngineError(
            f"{url} lists no model at /v1/models (HTTP {status}). Check the URL, or set model=."
        )
    if cards and model not in cards:
        if not any_name and model != DEFAULT_MODEL:
            raise ConfigError(
                f"{url} does not serve '{model}'. It lists {', '.join(list(cards)[:10])}. "
                "Set model= to one of those, and tokenizer= to its hub name if that differs."
            )
        model = next(iter(cards))
    card = cards.get(model, {})
    setup = card.get("setup") or {}
    return Handle(
        model=model,
        context_len=card.get("max_model_len"),
        extensions=frozenset(card.get("extensions") or ()),
        reset_cache=partial(_reset_cache, url, headers),
        url=url,
        api_key=api_key,
        headers=headers,
        facts={name: str(setup[name]) for name in FACTS if name in setup},
        notes=tuple(setup.get("notes", ())),
    )


def is_ready(url: str) -> bool:
    """Whether the server has loaded its model. Some list it sooner, and say so only at /health."""
    try:
        return all(call(url, "GET", route, {})[0] < 500 for route in ("/health", "/v1/models"))
    except EngineError:
        return False


def call(url: str, method: str, route: str, headers: Mapping[str, str]) -> tuple[int, bytes]:
    """One request's status and body. No redirect is followed, so the key goes nowhere else."""
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(parts.netloc, timeout=TIMEOUT_S)
    try:
        connection.request(method, parts.path + route, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()
    except (OSError, http.client.HTTPException) as error:
        raise EngineError(f"no server answers at {url}: {error}. Start it, or check the URL.") from error
    finally:
        connection.close()


def _model_cards(body: bytes) -> dict[str, dict[str, Any]]:
    try:
        return {card["id"]: card for card in json.loads(body)["data"]}
    except (ValueError, KeyError, TypeError):
        return {}


def _reset_cache(url: str, headers: Mapping[str, str]) -> bool:
    status, body = call(url, "POST", "/reset_prefix_cache", headers)
    return status in (200, 204) and b'"success":false' not in body.replace(b" ", b"")
