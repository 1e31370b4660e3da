"""Finds out where a server's routes are, which model it serves, and what else it says of itself."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field

from inferlab import ConfigError, EngineError, Handle, Launch
from inferlab.plugins.clients.headers import with_key
from inferlab.plugins.engines import routes
from inferlab.plugins.engines.prometheus import read_page

FACTS = ("device", "device_name", "backend", "dtype", "weights", "threads", "quantization", "cache_dtype")
CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "n_ctx", "max_input_tokens")
BUSY_S = 1.0  # the extra wait for the counters of a server that is known to have some
NO_IMAGES = "inferlab's own engine takes no images. Use engine=remote, or another that does."
SAMPLES_AS_THE_MODEL_SAYS = (
    "for a chat, SGLang takes what the request leaves unset, such as top_k and top_p, "
    "from the model's generation config. Start it with --sampling-defaults openai"
)

Card = dict[str, Any]  # a model's entry in the server's list


@dataclass(frozen=True)
class Dialect:
    """How one kind of server differs from the others."""

    info_routes: tuple[str, ...] = ("/version", "/api/version")  # inferlab's and vLLM's, and Ollama's
    other_resets: tuple[str, ...] = ()  # the routes that empty its caches of images
    cache: Literal["salt"] | None = None
    unusable_tokens: int = 0  # of the context that it lists
    slots_route: str | None = None  # where it says whether each of its slots speculates


DIALECTS = {  # by a card's `owned_by`
    "vllm": Dialect(other_resets=("/reset_mm_cache", "/reset_encoder_cache"), cache="salt"),
    # Before 1.0, SGLang silently cuts an answer two tokens short of the context's end.
    "sglang": Dialect(("/server_info", "/get_server_info"), cache="salt", unusable_tokens=2),
    "llamacpp": Dialect(("/props",), slots_route="/slots"),
}


@dataclass(frozen=True)
class ForeignServer:
    """The options for what someone else's server may not say of itself."""

    max_model_len: Annotated[int, Field(ge=2)] | None = field(default=None, kw_only=True)
    """The model's context length in tokens. Null takes the one that the server lists."""
    cache: Literal["auto", "salt", "none"] = field(default="auto", kw_only=True)
    """For a server whose prefix cache cannot be emptied: `salt` if it takes a `cache_salt`, `none` if it has
    no cache. `auto` sends a salt to vLLM and SGLang."""

    def _with_options(self, handle: Handle) -> Handle:
        cache = handle.cache if self.cache == "auto" else self.cache
        return replace(handle, context_len=self.max_model_len or handle.context_len, cache=cache)


def attach(url: str, launch: Launch, api_key: str | None, *, started_here: bool = False) -> Handle:
    """The handle of the server at `url`. One that was started for the model may list it by another name."""
    headers = with_key(launch.headers, api_key, url)
    handle = Handle(launch.model, api_key=api_key, headers=headers)
    places = [replace(handle, url=root, api_url=api_url) for root, api_url in _places(url)]
    began_s = time.monotonic()
    handle, status, cards = _find_models(places)
    listing_s = time.monotonic() - began_s
    where = handle.address("/models").partition("?")[0]
    if status in (401, 403) and not (status == 403 and launch.model and headers):
        raise ConfigError(
            f"{where} refused {'the API key' if api_key else 'a request with no API key'} (HTTP {status}). "
            "Set engine.api_key_env to the name of the environment variable that holds the key."
        )
    if routes.is_unwell(status):
        raise EngineError(f"the server is not ready: {where} gave HTTP {status}.")
    if not (cards or launch.model):
        raise EngineError(f"{where} lists no model (HTTP {status}). Check the URL, or set model=.")
    model, card = _choose_model(cards, launch, handle, started_here)
    is_known_to_answer = started_here or card.get("extensions")  # only inferlab's own lists extensions
    timeout_s = routes.TIMEOUT_S if is_known_to_answer else routes.optional_timeout_s(handle, listing_s)
    return _described(replace(handle, model=model), card, timeout_s, routes.short_timeout_s(listing_s))


def _described(server: Handle, card: Card, timeout_s: float, short_s: float) -> Handle:
    """With all that the model's card and the server's optional routes say."""
    owner, setup = str(card.get("owned_by")), card.get("setup") or {}
    dialect = DIALECTS.get(owner, Dialect())
    info: dict[str, Any] = {}
    version, speculates = None, False
    # This stands if the server is too busy to show its counters.
    may_have_gauges = owner in DIALECTS or bool(card.get("extensions"))
    with suppress(routes.RouteHangs):
        for route in dialect.info_routes:
            info |= routes.ask(server, "GET", route, timeout_s) or {}
            if version := info.get("version") or info.get("build_info"):
                break
        page = read_page(server, short_s + (BUSY_S if may_have_gauges else 0))
        may_have_gauges = bool(page and page.may_show_requests)
        speculates = bool(page and page.shows_speculation) or _slots_speculate(
            server, dialect, short_s + BUSY_S
        )
    # Ollama's names stay when a model is pulled anew. Its `created` is when that was.
    pulled = f"{card['id']} as of {card.get('created')}" if owner == "library" else None
    root = (info.get("model_path") if version else None) or card.get("root") or pulled
    stated = {"server": owner if owner in DIALECTS else None, "version": version, "root": root}
    facts = {name: str(value) for name, value in stated.items() if value}
    notes = (SAMPLES_AS_THE_MODEL_SAYS,) if info.get("sampling_defaults") == "model" else ()
    return replace(
        server,
        context_len=(listed := _context_len(card)) and listed - dialect.unusable_tokens,
        extensions=frozenset(card.get("extensions") or ()),
        reset_cache=partial(routes.reset_cache, server, dialect.other_resets, timeout_s),
        cache=dialect.cache,
        # SGLang's counters show nothing of it before the first request.
        speculates=speculates or str(info.get("speculative_algorithm")).lower() != "none",
        may_have_gauges=may_have_gauges,
        image_refusal=NO_IMAGES if card.get("extensions") else None,
        facts=facts | {name: str(setup[name]) for name in FACTS if name in setup},
        notes=(*notes, *setup.get("notes", ())),
        encoder_decoder=bool(setup.get("encoder_decoder")),
        beam_width=setup.get("beam_width") or 1,
    )


def _slots_speculate(server: Handle, dialect: Dialect, timeout_s: float) -> bool:
    body = routes.fetch(server, "GET", dialect.slots_route, timeout_s) if dialect.slots_route else None
    with suppress(ValueError, TypeError, KeyError):
        return any(slot["speculative"] is True for slot in json.loads(body or "[]"))
    return False


def _places(url: str) -> list[tuple[str, str]]:
    """Where the server's own routes and OpenAI's may be, the likelier first."""
    parts = urlsplit(url.strip())._replace(fragment="")
    given = parts.path.rstrip("/")
    path = re.sub(r"/((chat/)?completions|messages|responses)$", "", given)
    root = parts._replace(path=path.removesuffix("/v1"), query="").geturl()
    if path.endswith("/v1") or path != given:
        paths = [path]
    elif re.search(r"/v\d", path) or "/deployments/" in path:
        paths = [path, f"{path}/v1"]
    else:
        paths = [f"{path}/v1", path]
    return [(root, parts._replace(path=each).geturl()) for each in paths]


def _find_models(places: list[Handle]) -> tuple[Handle, int, dict[str, Card]]:
    """The first place that lists any, or else the likeliest."""
    answers = []
    for place in places:
        status, body = routes.call("GET", place.address("/models"), place.headers)
        answers.append((place, status, _cards(body) if status == 200 else {}))
        if answers[-1][2]:
            return answers[-1]
    return answers[0]


def _cards(body: bytes) -> dict[str, Card]:
    try:
        listing = json.loads(body)
        return {str(card["id"]): card for card in (listing if isinstance(listing, list) else listing["data"])}
    except (ValueError, KeyError, TypeError):
        return {}


def _choose_model(
    cards: Mapping[str, Card], launch: Launch, server: Handle, started: bool
) -> tuple[str, Card]:
    model = launch.model
    if not cards:
        return model, {}
    if model:
        # Ollama and Gemini take a name without what they add to it.
        for name in (model, f"{model}:latest", f"models/{model}"):
            if name in cards:
                return model, cards[name]
    # vLLM lists a model once for each of its aliases, with its own name as the `root`.
    own = [name for name, card in cards.items() if started and card.get("root") == model]
    if own or (len(cards) == 1 and (started or not model)):
        name = next(iter(own or cards))
        return name, cards[name]
    # A gateway may hide its aliases, and Azure lists models where requests name deployments.
    if model and routes.knows_model(server, model):
        return model, {}
    where = server.address("/models").partition("?")[0]
    listed = ", ".join(list(cards)[:20]) + (f" and {len(cards) - 20} more" if len(cards) > 20 else "")
    problem = f"does not serve '{model}'" if model else "serves several models"
    raise ConfigError(
        f"the server at {where} {problem}. It lists {listed}. Set model= to one of those, and tokenizer= to "
        "its hub name if that differs."
    )


def _context_len(card: Card) -> int | None:
    meta = card.get("meta")  # llama.cpp's
    fields = (meta if isinstance(meta, dict) else {}) | card
    for name in CONTEXT_FIELDS:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if (length := int(float(fields[name]))) > 0:
                return length
    return None
