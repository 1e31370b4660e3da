"""Refuses a reference whose tokens are not those of the model under test."""

import json
from contextlib import suppress
from http import HTTPStatus

from inferlab import ConfigError, EngineError, Handle, Target
from inferlab.plugins.engines import routes
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary, vocabulary_of

# Every way to split a text leaves these words whole, so only another vocabulary gives other ids.
WORDS = "the people of the world"


def check_vocabulary(reference: Vocabulary, target: Target) -> None:
    """By the model's tokenizer, if that can be had, and by what the server makes of a few words."""
    name, own = target.tokenizer or target.model, reference.tokenizer
    theirs = _ordinary_pieces(name) if name and name != own.name else {}
    if any(reference.piece(token) != piece for token, piece in theirs.items()):
        raise _another(own.name, name)
    if target.handle:
        check_server(reference, target.handle, "the server")


def check_server(vocabulary: Vocabulary, handle: Handle, which: str) -> None:
    ids, own = _tokenized_by(handle), vocabulary.tokenizer
    if ids and ids != own.encode(WORDS, add_special_tokens=False):
        raise _another(own.name, which)


def _ordinary_pieces(name: str) -> dict[int, str]:
    with suppress(ConfigError):  # a GGUF file or a hosted model
        tokenizer = vocabulary_of(name, is_optional=True).tokenizer
        return {token: tokenizer.pieces[token] for token in tokenizer.ordinary_ids}
    return {}


def _tokenized_by(handle: Handle) -> list[int] | None:
    """Only servers that are known to have the route are asked. Each reads its own of these fields."""
    if handle.url is None or not (handle.extensions or handle.facts.get("server")):
        return None
    fields = {"model": handle.model, "prompt": WORDS, "content": WORDS, "add_special_tokens": False}
    with suppress(EngineError, ValueError, LookupError, TypeError):
        status, body = routes.post(handle, f"{handle.url}/tokenize", fields)
        if status == HTTPStatus.OK:
            return list(json.loads(body)["tokens"])
    return None


def _another(reference: str, other: str) -> ConfigError:
    return ConfigError(
        f"metric=fidelity: {reference} has another vocabulary than {other}, so it is another model. "
        "Set metric.fidelity.reference to the weights that the server was made from."
    )
