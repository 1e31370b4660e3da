"""The settings of transformers' `generate`, which an encoder-decoder's checkpoint and requests may have."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from inferlab.engine.errors import RequestError, SetupError
from inferlab.engine.requests.fields import Fields
from inferlab.engine.requests.params import CompletionParams, Width

DEFAULT_NEW_TOKENS, DEFAULT_TOP_K = 20, 50  # transformers' own
MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS = 4096, 64

# Those that would change the answer and that we lack, with the values that do not.
NOT_FOLLOWED: Mapping[str, tuple[object, ...]] = {
    "begin_suppress_tokens": ([],),
    "constraints": (),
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
# These have the same name and meaning in any request.
SHARED_KEYS = ("length_penalty", "repetition_penalty", "temperature", "top_k", "top_p", "min_p")

TokenId = Annotated[int, Field(ge=0)]
BadWord = Annotated[list[TokenId], Field(min_length=1, max_length=MAX_BAD_WORD_TOKENS, fail_fast=True)]


def _the_only(ids: object) -> object:
    return ids[0] if isinstance(ids, list) and len(ids) == 1 else ids


class GenerationConfig(Fields):
    """Those that a request for another model does not have. Each length counts as in transformers."""

    num_beams: Width = 1
    do_sample: bool = False
    early_stopping: bool | Literal["never"] = False
    max_length: int | None = Field(None, ge=2)
    max_new_tokens: int | None = Field(None, ge=1)
    min_length: int = Field(0, ge=0)
    min_new_tokens: int | None = Field(None, ge=0)
    no_repeat_ngram_size: int = Field(0, ge=0)
    bad_words_ids: list[BadWord] = Field([], max_length=MAX_BAD_WORDS, fail_fast=True)
    renormalize_logits: bool = False
    decoder_start_token_id: TokenId
    forced_bos_token_id: TokenId | None = None
    forced_eos_token_id: Annotated[TokenId | None, BeforeValidator(_the_only)] = None

    @property
    def most_new_tokens(self) -> int:
        return self.max_new_tokens or (self.max_length - 1 if self.max_length else DEFAULT_NEW_TOKENS)

    @property
    def least_new_tokens(self) -> int:
        return max(self.min_length - 1, 0) if self.min_new_tokens is None else self.min_new_tokens


class Seq2SeqParams(CompletionParams, GenerationConfig):
    """A request for an encoder-decoder, once the checkpoint's defaults are in it."""

    beams_follow = ("repetition_penalty", "min_tokens")

    src_lang: str | None = Field(None, max_length=64)
    tgt_lang: str | None = Field(None, max_length=64)


def read_generation_config(folder: Path) -> tuple[Path, dict[str, Any]]:
    """A checkpoint's defaults, and their file. Older checkpoints have them in the model's config."""
    own, of_model = folder / "generation_config.json", folder / "config.json"
    path = own if own.is_file() else of_model
    stored = {name: value for name, value in json.loads(path.read_bytes()).items() if value is not None}
    try:
        refuse_unfollowed(stored, samples=bool(stored.get("do_sample")))
    except RequestError as error:
        raise SetupError(
            f"{path} sets {error.param}, which would change the answers and is not supported. Serve a copy "
            "of the model's folder without that key."
        ) from None
    starts = stored.get("decoder_start_token_id"), stored.get("bos_token_id")
    start = next((token_id for token_id in starts if token_id is not None), None)
    known = {name: stored[name] for name in (*GenerationConfig.model_fields, *SHARED_KEYS) if name in stored}
    return path, known | {"decoder_start_token_id": start}


def refuse_unfollowed(settings: Mapping[str, Any], *, samples: bool) -> None:
    unfollowed = {**NOT_FOLLOWED, **(NOT_FOLLOWED_IN_SAMPLING if samples else {})}
    for name in sorted(unfollowed.keys() & settings.keys()):
        if settings[name] not in unfollowed[name]:
            raise RequestError(f"{name} is not supported. Leave it out.", name)
