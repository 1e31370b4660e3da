"""The settings of transformers' `generate`, which an encoder-decoder's checkpoint and requests may have."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from inferlab.engine.errors import RequestError, SetupError
from inferlab.engine.requests.fields import Fields
from inferlab.engine.requests.params import CompletionParams, Width, parse

DEFAULT_NEW_TOKENS, DEFAULT_TOP_K = 20, 50  # transformers' own
MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS = 4096, 64

# Those that would change the answer and that we lack, with the values that do not.
NOT_FOLLOWED: Mapping[str, tuple[object, ...]] = {
    "begin_suppress_tokens": ([],),
    "constraints": (),
    "decoder_input_ids": (),
    "diversity_penalty": (0,),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": (),
    "guidance_scale": (1,),
    "max_time": (),
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": (),
    "stop_strings": ([],),
    "suppress_tokens": ([],),
    "token_healing": (False,),
    "watermarking_config": (),
}
NOT_FOLLOWED_IN_SAMPLING: Mapping[str, tuple[object, ...]] = {
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
    "typical_p": (1,),
}
FOLLOWED = (
    *("num_beams", "num_return_sequences", "length_penalty", "early_stopping"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "renormalize_logits"),
    *("decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id", "eos_token_id"),
)

TokenId = Annotated[int, Field(ge=0)]
BadWord = Annotated[list[TokenId], Field(min_length=1, max_length=MAX_BAD_WORD_TOKENS, fail_fast=True)]


def _the_only(ids: object) -> object:
    return ids[0] if isinstance(ids, list) and len(ids) == 1 else ids


class OtherNames(Fields):
    """transformers' names for fields that any request has. Two of its lengths count the start token."""

    num_beams: Width | None = None
    num_return_sequences: Width | None = None
    max_length: int | None = Field(None, ge=2)
    max_new_tokens: int | None = Field(None, ge=1)
    min_length: int | None = Field(None, ge=0)
    min_new_tokens: int | None = Field(None, ge=0)

    def meanings(self) -> Iterator[tuple[str, str, int]]:
        """Each that is set, with the field that it stands for and that field's value."""
        if self.num_beams:
            yield "num_beams", "beam_width", self.num_beams
        if self.num_return_sequences:
            yield "num_return_sequences", "n", self.num_return_sequences
        if self.max_new_tokens:
            yield "max_new_tokens", "max_tokens", self.max_new_tokens
        elif self.max_length:
            yield "max_length", "max_tokens", self.max_length - 1
        if self.min_new_tokens is not None:
            yield "min_new_tokens", "min_tokens", self.min_new_tokens
        elif self.min_length is not None:
            yield "min_length", "min_tokens", max(self.min_length - 1, 0)


class Seq2SeqParams(CompletionParams):
    """A request for an encoder-decoder, once the checkpoint's defaults are in it."""

    beams_follow = ("repetition_penalty", "min_tokens")
    continues_prompt = False

    do_sample: bool = False
    early_stopping: bool | Literal["never"] = False
    no_repeat_ngram_size: int = Field(0, ge=0)
    bad_words_ids: list[BadWord] = Field([], max_length=MAX_BAD_WORDS, fail_fast=True)
    renormalize_logits: bool = False
    decoder_start_token_id: TokenId
    forced_bos_token_id: TokenId | None = None
    forced_eos_token_id: Annotated[TokenId | None, BeforeValidator(_the_only)] = None
    src_lang: str | None = Field(None, max_length=64)
    tgt_lang: str | None = Field(None, max_length=64)
    # The checkpoint's. Unlike a request's own, it may exceed `max_tokens`, and holds no stop string back.
    default_min_tokens: SkipJsonSchema[int] = 0


def in_own_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in settings.items() if name not in OtherNames.model_fields}
    for other, name, value in parse(OtherNames, settings).meanings():
        if own.setdefault(name, value) != value:
            raise RequestError(
                f"{other} means {name}={value}, and {name} is {own[name]!r:.40}. Send one.", other
            )
    return own


def read_generation_config(folder: Path) -> tuple[Path, dict[str, Any]]:
    """A checkpoint's settings, and their file. Older checkpoints have them in the model's config."""
    own, of_model = folder / "generation_config.json", folder / "config.json"
    path = own if own.is_file() else of_model
    stored = {name: value for name, value in json.loads(path.read_bytes()).items() if value is not None}
    if name := first_unfollowed(stored, samples=bool(stored.get("do_sample"))):
        raise SetupError(
            f"{path} sets {name}, which would change the answers and is not supported. Serve a copy of the "
            "model's folder without that key."
        )
    known = {name: stored[name] for name in FOLLOWED if name in stored}
    return path, {"decoder_start_token_id": stored.get("bos_token_id")} | known


def first_unfollowed(settings: Mapping[str, Any], *, samples: bool) -> str | None:
    unfollowed = {**NOT_FOLLOWED, **(NOT_FOLLOWED_IN_SAMPLING if samples else {})}
    changing = (name for name in unfollowed if name in settings and settings[name] not in unfollowed[name])
    return next(changing, None)
