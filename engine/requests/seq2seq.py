"""Requests for an encoder-decoder. The prompt is its source, and its checkpoint has the defaults."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferlab.engine.errors import RequestError, SetupError
from inferlab.engine.jobs import Beams, EarlyStopping, Job, LogitRules
from inferlab.engine.requests.conversation import Conversation
from inferlab.engine.requests.generation_config import (
    DEFAULT_NEW_TOKENS,
    DEFAULT_TOP_K,
    FOLLOWED,
    NOT_FOLLOWED,
    NOT_FOLLOWED_IN_SAMPLING,
    Seq2SeqParams,
    first_unfollowed,
    in_own_names,
    read_generation_config,
)
from inferlab.engine.requests.languages import Languages
from inferlab.engine.requests.params import ChatParams, CompletionParams, Params, Text, names_a_catalog, parse
from inferlab.engine.requests.prompts import Prompter, TokenizedPrompt
from inferlab.engine.requests.tokenizer import Tokenizer

NO_CHATS = (
    "this model is an encoder-decoder, and has no chat template. Send its source as the prompt of "
    "/v1/completions."
)
# A catalog's items rank by the model's own probabilities, so none of these applies to them.
RULE_FIELDS = (
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "renormalize_logits", "early_stopping"),
    "forced_eos_token_id",
)


class Seq2SeqPrompter(Prompter):
    def __init__(self, folder: Path, tokenizer: Tokenizer, context_len: int, vocab_size: int) -> None:
        super().__init__(tokenizer, context_len, vocab_size)
        self._languages = Languages(tokenizer)
        path, stored = read_generation_config(folder)
        if (eos := stored.pop("eos_token_id", None)) is not None:
            self.eos_ids = frozenset(eos if isinstance(eos, list) else [eos])
        try:
            self._defaults = in_own_names(stored)
            self._with_defaults({"prompt": "a"})
        except RequestError as error:
            raise SetupError(f"{path} cannot be followed: {error}") from None
        self.beam_width = self._defaults.get("beam_width", 1)

    def field_names(self, kind: type[Params]) -> set[str]:
        return {
            *kind.model_fields,
            *Seq2SeqParams.model_fields,
            *FOLLOWED,
            *NOT_FOLLOWED,
            *NOT_FOLLOWED_IN_SAMPLING,
        }

    def parse(self, kind: type[CompletionParams | ChatParams], given: Mapping[str, Any]) -> Seq2SeqParams:
        if kind is ChatParams:
            raise RequestError(NO_CHATS, "messages")
        if given.get("eos_token_id") is not None:
            raise RequestError("eos_token_id is the checkpoint's. Send stop_token_ids.", "eos_token_id")
        params = self._with_defaults(
            in_own_names({name: one for name, one in given.items() if one is not None})
        )
        first_ids = params.decoder_start_token_id, params.forced_bos_token_id
        return params.model_copy(update=self._languages.first_tokens(params.tgt_lang, *first_ids))

    def tokenize(self, fields: Mapping[str, Any]) -> list[int]:
        if fields.get("messages") is not None:
            raise RequestError(NO_CHATS, "messages")
        given = {
            name: one for name, one in fields.items() if name in (*Text.model_fields, "src_lang", "tgt_lang")
        }
        text, (opening, closing) = parse(Text, given), self._frame(self._with_defaults(given))
        return opening + self._own_ids(text.prompt, "prompt") + closing

    def _with_defaults(self, given: dict[str, Any]) -> Seq2SeqParams:
        defaults = {"truncation_side": "right"} | self._defaults
        defaults["max_tokens"] = min(defaults.get("max_tokens", DEFAULT_NEW_TOKENS), self.context_len - 1)
        if names_a_catalog(given):
            if rules := [name for name in RULE_FIELDS if given.get(name)]:
                raise RequestError(f"{rules[0]} cannot be used with a catalog. Leave it out.", rules[0])
            for unused in (*RULE_FIELDS, "min_tokens", "max_tokens", "length_penalty"):
                defaults.pop(unused, None)
        least = {"default_min_tokens": defaults.pop("min_tokens", 0)}
        params = parse(Seq2SeqParams, defaults | given | _search_fields(defaults, given) | least)
        if name := first_unfollowed(given, samples=not params.use_beam_search and params.temperature > 0):
            raise RequestError(f"{name} is not supported. Leave it out.", name)
        self._check(params)
        return params

    def _check(self, params: Seq2SeqParams) -> None:
        if params.echo:
            raise RequestError("echo is for models that continue their prompt. Leave it out.", "echo")
        if (params.output_limit or 0) >= self.context_len:
            limit = f"{self.context_len - 1}, as the decoder's context is {self.context_len} tokens"
            raise RequestError(f"max_tokens is {params.output_limit}, and may be {limit}", "max_tokens")
        if params.use_beam_search and params.do_sample:
            raise RequestError(
                "do_sample in a beam search is not supported. Set it to false, or num_beams to 1.",
                "do_sample",
            )
        if params.use_beam_search and params.stop and params.min_tokens:
            raise RequestError("min_tokens cannot be used with stop in a beam search", "min_tokens")
        is_framed = params.add_special_tokens and all(isinstance(one, str) for one in params.prompt)
        if not is_framed and (name := self._languages.field_in_source(params.src_lang, params.tgt_lang)):
            raise RequestError(f"{name} needs a prompt of text, and add_special_tokens", name)
        self.check_ids([token_id for word in params.bad_words_ids for token_id in word], "bad_words_ids")
        for name in ("decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id"):
            self.check_ids([getattr(params, name) or 0], name)

    def _frame(self, params: CompletionParams | Conversation | Text) -> tuple[list[int], list[int]]:
        assert isinstance(params, Seq2SeqParams)
        frame = self._languages.frame(params.src_lang, params.tgt_lang)
        return frame if params.add_special_tokens else ([], [])

    def _prompt_room(self, params: Params) -> int:
        return self.context_len

    def _checked(self, ids: list[int], source: str | None, param: str) -> TokenizedPrompt:
        self._languages.check_opening(source or "")
        if len(ids) > self.context_len:
            raise RequestError(
                f"{param} has {len(ids)} tokens, which exceed the context length of the encoder, "
                f"{self.context_len}. Shorten it, or set truncate_prompt_tokens=-1 to cut it to fit.",
                param,
            )
        return super()._checked(ids, source, param)


def _search_fields(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Whether a request searches, samples or is greedy. A temperature alone asks for samples."""
    do_sample = given.get("do_sample", "temperature" not in given and defaults.get("do_sample", False))
    if do_sample:
        usual = {"temperature": 1.0, "top_k": DEFAULT_TOP_K}
        fields = {name: given.get(name, defaults.get(name, value)) for name, value in usual.items()}
    else:
        fields = {"temperature": 0.0 if "do_sample" in given else given.get("temperature", 0.0)}
    searches = given.get("use_beam_search")
    if "beam_width" in given or "beam_width_array" in given:
        width = given.get("beam_width")
    elif searches and "n" in given:
        width = given["n"]
    else:
        takes_default = searches or (searches is None and (do_sample or not fields["temperature"]))
        width = defaults.get("beam_width", 1) if takes_default else 1
    fields |= {"do_sample": do_sample, "beam_width": width}
    if width == 1 and "beam_width_array" not in given:  # which transformers takes for no search
        fields |= {"beam_width": None, "use_beam_search": False} | ({"temperature": 0.0} if searches else {})
    if "n" not in given and isinstance(width, int) and not fields["temperature"]:
        fields["n"] = min(defaults.get("n", 1), max(width, 1))
    return fields


def as_seq2seq(job: Job, params: Seq2SeqParams) -> Job:
    """The job with the decoder's prompt and transformers' rules, and still with no source.

    A forced first token goes into the prompt, which saves a step and lets a catalog's items follow it.
    """
    first_id, last_id = params.forced_bos_token_id, None if params.ignore_eos else params.forced_eos_token_id
    if job.max_tokens == 1 and not params.has_catalog:
        first_id, last_id = None, first_id if last_id is None else last_id
    job = replace(job, prompt=[params.decoder_start_token_id, *([] if first_id is None else [first_id])])
    forced = 0 if params.has_catalog else len(job.prompt) - 1  # a catalog's answer is its item alone
    least = params.min_tokens if "min_tokens" in params.model_fields_set else params.default_min_tokens
    rules = LogitRules(
        min_tokens=max(least - forced, 0),
        repetition_penalty=params.repetition_penalty,
        no_repeat_ngram_size=params.no_repeat_ngram_size,
        # transformers lets no bad word forbid EOS.
        bad_words=tuple(
            tuple(word) for word in params.bad_words_ids if word[1:] or word[0] not in job.stop_ids
        ),
        forced_last_id=last_id,
        renormalize=params.renormalize_logits,
    )
    if isinstance(search := job.search, Beams):
        stopping = EarlyStopping.NEVER if params.has_catalog else EarlyStopping(params.early_stopping)
        search = replace(search, early_stopping=stopping)
    else:
        search = replace(search, min_tokens=0, repetition_penalty=1.0)  # which are among the rules
    has_rules = replace(rules, renormalize=False) != LogitRules()
    return replace(job, max_tokens=job.max_tokens - forced, search=search, rules=rules if has_rules else None)
