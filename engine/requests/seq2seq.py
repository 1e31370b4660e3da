"""Requests for an encoder-decoder. The prompt is its source, and its checkpoint has the defaults."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferlab.engine.errors import RequestError, SetupError
from inferlab.engine.jobs import Beams, EarlyStopping, Job, LogitRules
from inferlab.engine.requests.generation_config import (
    DEFAULT_TOP_K,
    NOT_FOLLOWED,
    NOT_FOLLOWED_IN_SAMPLING,
    GenerationConfig,
    Seq2SeqParams,
    read_generation_config,
    refuse_unfollowed,
)
from inferlab.engine.requests.languages import Languages
from inferlab.engine.requests.params import ChatParams, CompletionParams, Params, names_a_catalog, parse
from inferlab.engine.requests.prompts import Prompter, TokenizedPrompt
from inferlab.engine.requests.tokenizer import Tokenizer

NO_CHATS = (
    "this model is an encoder-decoder, and has no chat template. Send its source as the prompt of "
    "/v1/completions."
)
# A catalog's items rank by the model's own probabilities, so none of these applies to them.
RULE_KEYS = (
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "renormalize_logits", "early_stopping"),
    *("min_length", "min_new_tokens", "forced_eos_token_id"),
)


class Seq2SeqPrompter(Prompter):
    def __init__(self, folder: Path, tokenizer: Tokenizer, context_len: int, vocab_size: int) -> None:
        super().__init__(tokenizer, context_len, vocab_size)
        self._languages = Languages(tokenizer)
        path, self._defaults = read_generation_config(folder)
        try:
            params = self._with_defaults({"prompt": "a"})
        except RequestError as error:
            raise SetupError(f"{path} cannot be followed: {error}") from None
        self.beam_width = params.beam_width or 1

    def field_names(self, kind: type[Params]) -> set[str]:
        return {*kind.model_fields, *Seq2SeqParams.model_fields, *NOT_FOLLOWED, *NOT_FOLLOWED_IN_SAMPLING}

    def parse(self, kind: type[CompletionParams | ChatParams], given: Mapping[str, Any]) -> Seq2SeqParams:
        if kind is ChatParams:
            raise RequestError(NO_CHATS, "messages")
        params = self._with_defaults({name: value for name, value in given.items() if value is not None})
        first_ids = params.decoder_start_token_id, params.forced_bos_token_id
        return params.model_copy(update=self._languages.first_tokens(params.tgt_lang, *first_ids))

    def _with_defaults(self, given: dict[str, Any]) -> Seq2SeqParams:
        defaults = self._defaults
        if has_catalog := names_a_catalog(given):
            if rules := [name for name in RULE_KEYS if name in given]:
                raise RequestError(f"{rules[0]} cannot be used with a catalog. Leave it out.", rules[0])
            defaults = {
                key: value for key, value in defaults.items() if key not in (*RULE_KEYS, "length_penalty")
            }
        config = parse(GenerationConfig, defaults | given)
        implied = _search_fields(config, defaults, given) | {"truncation_side": "right"}
        if given.keys() & {"max_length", "max_new_tokens"}:
            implied["max_tokens"] = config.most_new_tokens
        elif not has_catalog:
            implied["max_tokens"] = min(config.most_new_tokens, self.context_len - 1)
        params = parse(Seq2SeqParams, defaults | implied | given)
        if params.use_beam_search and max(params.widths or [params.n]) == 1:  # transformers decodes greedily
            temperature = 0.0 if given.get("use_beam_search") else params.temperature
            params = params.model_copy(update={"use_beam_search": False, "temperature": temperature})
        refuse_unfollowed(given, samples=not params.use_beam_search and params.temperature > 0)
        self._check(params)
        return params

    def _check(self, params: Seq2SeqParams) -> None:
        if params.echo:
            raise RequestError("echo is for models that continue their prompt. Leave it out.", "echo")
        if (params.output_limit or 0) >= self.context_len:
            limit = f"{self.context_len - 1}, as the decoder's context is {self.context_len} tokens"
            raise RequestError(f"max_tokens is {params.output_limit}, and may be {limit}", "max_tokens")
        if params.use_beam_search and params.do_sample:
            raise RequestError("do_sample in a beam search is not supported. Set it to false.", "do_sample")
        if params.use_beam_search and params.stop and params.min_tokens:
            raise RequestError("min_tokens cannot be used with stop in a beam search", "min_tokens")
        is_framed = params.add_special_tokens and all(isinstance(one, str) for one in params.prompt)
        if not is_framed and (name := self._languages.field_in_source(params.src_lang, params.tgt_lang)):
            raise RequestError(f"{name} needs a prompt of text, and add_special_tokens", name)
        self.check_ids([token_id for word in params.bad_words_ids for token_id in word], "bad_words_ids")
        for name in ("decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id"):
            self.check_ids([getattr(params, name) or 0], name)

    def _frame(self, params: CompletionParams | ChatParams) -> tuple[list[int], list[int]]:
        assert isinstance(params, Seq2SeqParams)
        frame = self._languages.frame(params.src_lang, params.tgt_lang)
        return frame if params.add_special_tokens else ([], [])

    def _prompt_room(self, params: Params) -> int:
        return self.context_len

    def _checked(self, ids: list[int], source: str | None, param: str) -> TokenizedPrompt:
        if len(ids) > self.context_len:
            raise RequestError(
                f"{param} has {len(ids)} tokens, which exceed the context length of the encoder, "
                f"{self.context_len}. Shorten it, or set truncate_prompt_tokens=-1 to cut it to fit.",
                param,
            )
        return super()._checked(ids, source, param)


def _search_fields(
    config: GenerationConfig, defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Whether a request searches, samples or is greedy, unless it says. A temperature asks for samples."""
    fields: dict[str, Any] = {"temperature": 0.0}
    if config.do_sample:
        fields = {
            "temperature": defaults.get("temperature", 1.0),
            "top_k": defaults.get("top_k", DEFAULT_TOP_K),
        }
    searches = given.get("use_beam_search")
    has_width = given.keys() & {"beam_width", "beam_width_array"} or (searches and "n" in given)
    wants_beams = searches or "num_beams" in given or (searches is None and not given.get("temperature"))
    return fields | {"beam_width": config.num_beams} if wants_beams and not has_width else fields


def as_seq2seq(job: Job, params: Seq2SeqParams) -> Job:
    """The job with the decoder's prompt and transformers' rules, and still with no source.

    A forced first token goes into the prompt, which saves a step and lets a catalog's items follow it.
    """
    first_id, last_id = params.forced_bos_token_id, None if params.ignore_eos else params.forced_eos_token_id
    if job.max_tokens == 1 and not params.has_catalog:
        first_id, last_id = None, first_id if last_id is None else last_id
    job = replace(job, prompt=[params.decoder_start_token_id, *([] if first_id is None else [first_id])])
    forced = 0 if params.has_catalog else len(job.prompt) - 1  # a catalog's answer is its item alone
    least = params.min_tokens if "min_tokens" in params.model_fields_set else params.least_new_tokens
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
