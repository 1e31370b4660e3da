"""For a request whose tokens a metric will examine: the fields to send, and how to read the tokens."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from inferlab import Handle, Request, TokenLogprobs

# With these values a setting changes nothing. Servers have other defaults, some from the model's files.
PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0}
OWN_SETTINGS: dict[str | None, dict[str, Any]] = {
    "vllm": {"repetition_penalty": 1},
    "sglang": {"repetition_penalty": 1},
    "llamacpp": {
        "repeat_penalty": 1,
        "seed": -1,  # a new one for each request, even if the server was started with one
        "mirostat": 0,
        "dynatemp_range": 0,
        # This leaves out its other samplers, and puts these in the order that other servers have.
        "samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"],
    },
}
NO_TOP_K = {"vllm": -1, "sglang": -1, "llamacpp": 0}
ID_PREFIX = "token_id:"


def explicit_sampling(handle: Handle, request: Request, *, has_penalties: bool = True) -> dict[str, Any]:
    """The fields that leave no sampling setting to the server. Those of the request overrule them."""
    options, server = request.options, handle.facts.get("server")
    if not request.keeps_tokens or options.beam_width > 1:
        return {}
    if handle.extensions:  # inferlab's own has no settings but those of an encoder-decoder's checkpoint
        return {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0} if handle.encoder_decoder else {}
    fields: dict[str, Any] = {"temperature": 1}
    if has_penalties or server in OWN_SETTINGS:
        fields |= PENALTIES | OWN_SETTINGS.get(server, {}) | {"top_p": 1}
    # A greedy answer is the same under any top_k, and llama.cpp is slower without one.
    is_greedy = (options.sent_fields() | request.sent_sampling()).get("temperature") == 0
    return fields | ({"top_k": NO_TOP_K[server], "min_p": 0} if server in NO_TOP_K and not is_greedy else {})


def read_prompt_ids(opening: Mapping[str, Any]) -> Sequence[int]:
    """From a whole answer or a stream's first chunk. A chat has them beside its choices."""
    ids = (opening.get("choices") or [{}])[0].get("prompt_token_ids") or opening.get("prompt_token_ids")
    return array("i", ids or ())


def read_logprobs(parts: Iterable[Mapping[str, Any]]) -> Iterator[TokenLogprobs]:
    """From the `logprobs` of a choice's chunks, in the form of either route."""
    for part in parts:
        for entry in part.get("content") or ():
            top = {_token(each): each["logprob"] for each in entry.get("top_logprobs") or ()}
            yield TokenLogprobs(_token(entry), entry["logprob"], top)
        names = part.get("tokens") or ()
        tops = part.get("top_logprobs") or [None] * len(names)
        for name, logprob, named in zip(names, part.get("token_logprobs") or (), tops, strict=False):
            top = {_id_or_text(each): value for each, value in (named or {}).items()}
            yield TokenLogprobs(_id_or_text(name), logprob, top)


def _token(entry: Mapping[str, Any]) -> int | str:
    return int(entry["id"]) if "id" in entry else _id_or_text(entry["token"])


def _id_or_text(name: str) -> int | str:
    number = name.removeprefix(ID_PREFIX)
    return int(number) if name.startswith(ID_PREFIX) and number.isdecimal() else name
