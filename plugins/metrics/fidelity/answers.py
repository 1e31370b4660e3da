"""Chooses the answers to score from a load, and puts each into the form that is stored."""

import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from inferlab import Chat, ConfigError, Record, Request, Run
from inferlab.plugins.metrics.fidelity.sampling import Sampling, constraint_on, sent_fields
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary

FEWEST_ANSWERS = 32  # long answers are scored only in part, so that the interval has so many requests
LEAST_TOKENS_EACH = 8  # what a shorter answer counts as, since its whole prompt must be read too
UNREADABLE = "they have no text that tokens spell, and the server gave no ids"
TEMPLATE_FIELDS = ("tools", "add_generation_prompt", "continue_final_message")
FIRST_TOKEN_FIELDS = ("tgt_lang", "decoder_start_token_id", "forced_bos_token_id")
# Those of a request that decide the rules of an encoder-decoder's answer.
DECODING_FIELDS = (
    *FIRST_TOKEN_FIELDS,
    *("max_tokens", "min_tokens", "min_length", "min_new_tokens", "ignore_eos", "stop_token_ids"),
    *("length_penalty", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "renormalize_logits"),
    *("forced_eos_token_id", "temperature"),
)

Fields = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """One request's first choice. The reference reads the prompt and all of `tokens`."""

    index: int  # of its record
    id: str
    prompt: list[int]  # as the reference's own template and tokenizer make it
    tokens: list[int]
    certain: int  # so many of the first are known to be the server's
    sampling: Sampling = field(default_factory=Sampling)
    start: int = 0  # the first that is scored
    is_from_text: bool = False
    is_miscounted: bool = False  # true unless the server counted as many tokens as the text encodes to
    endless: int = 0  # for so many tokens the server may have banned those that end an answer
    beam_logprob: float | None = None  # for a beam: the sum over its tokens, by the server
    has_any_end: bool = False  # its last token stands for whichever of the model's EOS tokens ended it
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # the server's, for each token
    other_prompt: str | None = None  # how the server's prompt differs, as far as it shows
    decoding: Fields = field(default_factory=dict)  # of the request, if the model is an encoder-decoder
    is_beam_score: bool = False  # then `beam_logprob` is still divided, as only the checkpoint knows by what


@dataclass(frozen=True)
class Kept:
    """All that scoring needs of a load."""

    model: str  # that was asked for
    tokenizer: str
    answers: list[Answer]
    left_out: dict[str, int] = field(default_factory=dict)  # how many requests, by the cause
    is_all: bool = True  # false if `max_tokens` left some of the load's tokens unscored
    is_server_known: bool = True  # so that its own sampling settings could be turned off


class LeftOut(Exception):
    """A request cannot be scored. The words follow "as"."""


def keep_answers(run: Run, model: str, vocabulary: Vocabulary, max_tokens: int) -> Kept:
    records = run.completed
    random.Random(0).shuffle(records)  # the same for all points, whose requests can then be paired
    left_out, answers, counted = Counter[str](), list[Answer](), 0
    fewest = min(FEWEST_ANSWERS, max(max_tokens // LEAST_TOKENS_EACH, 1))
    for answer in _distinct_answers(records, run, vocabulary, left_out):
        is_whole = answer.beam_logprob is not None  # a beam's score is of all its tokens
        if counted >= max_tokens and (is_whole or len(answers) >= fewest):
            break
        answers.append(answer)
        counted += max(len(answer.tokens), LEAST_TOKENS_EACH)
    within = _within(answers, max_tokens)
    is_all = within == answers and counted < max_tokens
    if answers and not within:
        needed = FEWEST_ANSWERS * counted
        left_out[f"a beam is scored whole, so metric.fidelity.max_tokens should be {needed:,}"] += 1
    is_known = bool(run.handle.extensions or run.handle.facts.get("server"))
    return Kept(model, vocabulary.tokenizer.name, within, dict(left_out), is_all, is_known)


def _distinct_answers(
    records: Sequence[Record], run: Run, vocabulary: Vocabulary, left_out: Counter[str]
) -> Iterator[Answer]:
    """The same greedy answer to the same prompt is no further evidence."""
    seen = set()
    for record in records:
        try:
            answer = _answer(record, run, vocabulary)
            key = hash((*answer.prompt, -1, *answer.tokens))
            if key in seen and not answer.sampling.temperature:
                raise LeftOut("they only repeat another request and its answer")
        except LeftOut as cause:
            left_out[str(cause)] += 1
        else:
            seen.add(key)
            yield answer


def _within(answers: list[Answer], max_tokens: int) -> list[Answer]:
    """The longest are cut alike. Every other one keeps its end, where faults of long contexts show."""
    if any(answer.beam_logprob is not None for answer in answers):
        return answers if sum(len(answer.tokens) for answer in answers) <= max_tokens else answers[:-1]

    def total(most: int) -> int:
        return sum(min(len(answer.tokens), most) for answer in answers)

    most = bisect_right(range(1, max_tokens + 1), max_tokens, key=total)
    return [
        replace(answer, start=max(len(answer.tokens) - most, 0))
        if place % 2 and answer.certain == len(answer.tokens)
        else replace(answer, tokens=answer.tokens[:most], top_logprobs=answer.top_logprobs[:most])
        for place, answer in enumerate(answers)
    ]


def _answer(record: Record, run: Run, vocabulary: Vocabulary) -> Answer:
    is_beam = record.request.options.beam_width > 1
    if not is_beam and (constraint := constraint_on(record.request)):
        raise LeftOut(f"{constraint} allows only some answers, which a reference cannot follow")
    if not record.choices or (request := run.as_sent(record)) is None:
        raise LeftOut("their conversations cannot be built again")
    choice, fields = record.choices[0], sent_fields(request)
    count = record.output_tokens if len(record.choices) == 1 else len(choice.logprobs) or None
    tokens, certain, is_miscounted = vocabulary.tokens_of(choice, count)
    if not tokens and (choice.reasoning or choice.hides_reasoning):
        raise LeftOut("the server took their reasoning apart and gave no ids. Turn its reasoning parser off")
    if not tokens:
        raise LeftOut("they are only tool calls, and the server gave no ids" if choice.calls else UNREADABLE)
    prompt, is_from_text = _prompt(request, record, vocabulary), tokens != list(choice.token_ids)
    # A server that shows its ids goes on past an EOS. llama.cpp shows none, and bans the token instead.
    endless = len(tokens) if fields.get("ignore_eos") and is_from_text else int(fields.get("min_tokens", 0))
    if is_from_text and fields.get("stop") and choice.finish_reason == "stop":
        certain = min(certain, len(tokens) - 1)  # the stop string may have cut the last
    are_aligned = certain == len(tokens) <= len(choice.logprobs) <= len(tokens) + 1
    tops = [each.top for each in choice.logprobs[: len(tokens)]] if are_aligned and not is_beam else []
    answer = Answer(
        record.index,
        str(request.id),
        prompt,
        tokens,
        certain,
        Sampling() if is_beam else Sampling.of(request),
        is_from_text=is_from_text,
        is_miscounted=is_miscounted,
        endless=0 if is_beam else endless,
        top_logprobs=[vocabulary.by_id(top) for top in tops] if request.options.logprobs else [],
        other_prompt=_other_prompt(prompt, record),
        decoding=_decoding(request) if run.handle.encoder_decoder else {},
    )
    return _as_beam(answer, record, run, vocabulary) if is_beam else answer


def _decoding(request: Request) -> Fields:
    options, fields = request.options, {"max_tokens": request.output_len} | sent_fields(request)
    search: Fields = {"beam_width": options.beam_width} | ({"catalog": "any"} if options.has_catalog else {})
    return search | {name: fields[name] for name in DECODING_FIELDS if name in fields}


def _prompt(request: Request, record: Record, vocabulary: Vocabulary) -> list[int]:
    prompt, fields, tokenizer = request.prompt, sent_fields(request), vocabulary.tokenizer
    if isinstance(prompt, Chat):
        options = {"tools": list(prompt.tools) or None} | (fields.get("chat_template_kwargs") or {})
        options |= {name: fields[name] for name in TEMPLATE_FIELDS if name in fields}
        if options.get("continue_final_message"):
            options["add_generation_prompt"] = False
        try:
            ids = tokenizer.encode_chat(prompt.messages, **options)
        except ConfigError:
            raise LeftOut("the reference has no chat template that takes them") from None
    elif isinstance(prompt, str):
        ids = tokenizer.encode(prompt, add_special_tokens=fields.get("add_special_tokens", True))
    else:
        ids = list(map(int, prompt))
    if fields.keys() & {"src_lang", "tgt_lang"} and record.prompt_token_ids:
        return list(record.prompt_token_ids)  # only the server puts in the languages' tokens
    if "truncate_prompt_tokens" not in fields or record.prompt_tokens == len(ids):
        return ids
    if not record.prompt_token_ids:
        raise LeftOut("request.truncate_prompt_tokens cut their prompts, and the server does not show where")
    return list(record.prompt_token_ids)


def _other_prompt(prompt: list[int], record: Record) -> str | None:
    theirs, counted = list(record.prompt_token_ids), record.prompt_tokens
    if theirs and theirs != prompt:
        alike = next((n for n, (a, b) in enumerate(zip(prompt, theirs, strict=False)) if a != b), None)
        where = "" if alike is None else f", and they part at token {alike + 1:,}"
        return f"the server had {len(theirs):,} tokens for the reference's {len(prompt):,}{where}"
    if not theirs and counted not in (None, len(prompt)):
        return f"the server counted {counted:,} tokens for the reference's {len(prompt):,}"
    return None


def _as_beam(answer: Answer, record: Record, run: Run, vocabulary: Vocabulary) -> Answer:
    """Servers divide a beam's score by different lengths, so only that of inferlab's own is undone."""
    choice, fields, tokenizer = record.choices[0], sent_fields(record.request), vocabulary.tokenizer
    if answer.certain == len(answer.tokens) == len(choice.logprobs):
        return replace(answer, beam_logprob=sum(each.logprob for each in choice.logprobs))
    has_stopped, has_catalog = choice.finish_reason == "stop", record.request.options.has_catalog
    is_cut = has_stopped and fields.keys() & {"stop", "stop_token_ids", "include_stop_str_in_output"}
    if choice.score is None or answer.is_from_text or not run.handle.extensions or is_cut:
        raise LeftOut("the server gave no logprobs of their beams. Set request.logprobs=0")
    if answer.decoding:
        # An EOS counts in the score and is not shown, be it chosen or forced at the limit.
        is_whole = fields.get("ignore_eos") or (
            not has_stopped and len(answer.tokens) == answer.decoding["max_tokens"]
        )
        tokens = answer.tokens if is_whole or tokenizer.eos_id is None else [*answer.tokens, tokenizer.eos_id]
        return replace(
            answer, tokens=tokens, certain=len(tokens), beam_logprob=choice.score, is_beam_score=True
        )
    prompt_tokens = record.prompt_tokens or len(answer.prompt)
    length = prompt_tokens + len(answer.tokens) - (answer.tokens[-1] == tokenizer.eos_id)
    logprob = choice.score * length ** fields.get("length_penalty", 0 if has_catalog else 1)
    if not has_stopped or fields.get("ignore_eos") or tokenizer.eos_id is None:
        return replace(answer, beam_logprob=logprob)
    tokens = [*answer.tokens, tokenizer.eos_id]  # it counts in the score, and is not shown
    return replace(
        answer, tokens=tokens, certain=len(tokens), beam_logprob=logprob, has_any_end=not has_catalog
    )
