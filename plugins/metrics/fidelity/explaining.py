"""Puts a judgement into words: how far the answers stray, what can be told of why, and the worst tokens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from inferlab import Finding, Listing
from inferlab.plugins.metrics.fidelity.answers import Kept
from inferlab.plugins.metrics.fidelity.judgement import (
    TEMPERATURE_TOLERANCE,
    Floats,
    Limits,
    Test,
    judged_together,
    kind_of,
)
from inferlab.plugins.metrics.fidelity.reading import Reading
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary

OPENING_TOKENS = 8  # of an answer, which depend most on the prompt
FEWEST_TO_CLEAR = 200  # tokens, before a part of the load is said to be sound
STANDS_OUT = 3  # times the rest
WORST_TOKENS, CONTEXT_TOKENS = 5, 12
CHECK_THE_PROMPT = "Check the server's chat template, any system prompt of its own, and whether it truncates"
OWN_SETTINGS = (
    "This server may apply a top_k, min_p or repetition_penalty of its own, as those were not sent. If it "
    "takes them, turn them off in request.extra_body"
)


def finding_of(tests: Sequence[Test], limits: Limits, kept: Kept) -> Finding:
    is_same = judged_together(tests)
    test = max((test for test in tests if test.is_same is is_same), key=lambda test: test.tokens)
    evidence = f"{test.tokens:,} tokens of {len(test.readings)} answers"
    if is_same:  # with no figure of this point's, as summaries merge the notes of all
        message = f"{evidence} show this to be the reference's model"
        message += f", within {limits.multiple:g} times the margin of bfloat16"
        if test.kind in ("sampled", "strays"):
            message += f" and {TEMPERATURE_TOLERANCE:.0%} of the temperature"
        return Finding("same_model", message, "note")
    found = f"in {evidence}, {_how_far(test, limits)}"
    if is_same is False:
        message = f"this is not the reference's model: {found}. {_cause(test, limits)}"
        return Finding(
            "differs", message if kept.is_server_known else f"{message}. {OWN_SETTINGS}", "warning"
        )
    more = "send more prompts that differ" if kept.is_all else "raise metric.fidelity.max_tokens"
    needs = f"To decide takes about {test.tokens_needed:,} tokens, so {more}"
    return Finding(
        "undecided", f"it is not known whether this is the same model: {found}. {needs}", "warning"
    )


def worst_tokens(readings: Sequence[Reading], vocabulary: Vocabulary) -> list[Listing]:
    """Their context is only the answer, as a report must not quote a prompt."""
    tokens = [(token, each.answer) for each in readings if kind_of(each) != "beams" for token in each.tokens]
    tokens.sort(key=lambda pair: pair[0].margin, reverse=True)

    def quoted(ids: Sequence[int]) -> str:
        return json.dumps(vocabulary.text(ids), ensure_ascii=False)

    rows = [
        [
            answer.id,
            f"{token.place + 1:,}",
            quoted(answer.tokens[max(token.place - CONTEXT_TOKENS, 0) : token.place]),
            quoted([token.token]),
            quoted([token.best]),
            f"{token.margin:.3g}",
        ]
        for token, answer in tokens[:WORST_TOKENS]
        if token.margin > 0
    ]
    header = ["Request", "Token", "The answer before it", "Sent", "The reference's best", "Margin (nats)"]
    return [Listing("The tokens that the reference expected least", header, rows)] if rows else []


def _how_far(test: Test, limits: Limits) -> str:
    def amount(scale: float, form: str) -> str:
        low, high = (format(scale * end, form) for end in test.interval)
        return format(scale * test.ratio, form) + f" ({low} to {high})" * (len(test.readings) > 1)

    if test.kind == "strays":
        return f"the share outside the reference's likeliest is {amount(1, '+.1f')} times what is allowed"
    if test.kind == "sampled":
        return (
            f"the excess surprisal is {amount(1, '+.2f')} times the limit, which is about what an error of "
            f"{TEMPERATURE_TOLERANCE:.0%} in the temperature gives"
        )
    what = "logit margin" if test.kind == "greedy" else "beams' score error"
    times = amount(limits.multiple, ",.1f")
    return f"the {what} is {times} times bfloat16's, for a limit of {limits.multiple:g}"


def _cause(test: Test, limits: Limits) -> str:
    if others := [each.answer for each in test.readings if each.answer.other_prompt]:
        how = f"for id {others[0].id}, {others[0].other_prompt}"
        return f"The prompt's tokens differ in {len(others)} requests: {how}. {CHECK_THE_PROMPT}"
    if test.ratio < 0:
        return "The tokens are too likely, as with a lower temperature, or an added top-k, top-p or min-p"
    if test.kind == "strays":
        return "The server may sample at a higher temperature, or have other weights"
    tokens = _ByToken.of(test, limits)
    if cut := tokens.sound_below():
        return (
            f"Only long contexts differ: the tokens that follow fewer than {cut:,} others are within the "
            "limit. Check the server's context length, RoPE scaling and KV cache"
        )
    is_bad = test.strayed > STANDS_OUT * test.allowed
    if is_bad.mean() <= 1 / 2 and test.strayed[~is_bad].sum() < test.allowed[~is_bad].sum():
        ids = [each.answer.id for each, bad in zip(test.readings, is_bad, strict=True) if bad]
        which = f"{len(ids)} answers differ (id {', '.join(ids[:3])}{' and more' * (len(ids) > 3)})"
        return f"Only {which}, as with a fault that depends on the batch or the replica"
    opening = tokens.places < OPENING_TOKENS
    if 0 < opening.mean() < 1 and tokens.ratio(opening) > STANDS_OUT * tokens.ratio(~opening):
        return f"An answer's first tokens differ most, as when the prompt's tokens differ. {CHECK_THE_PROMPT}"
    own = "a higher temperature" if test.kind == "sampled" else "a repetition penalty of the server's own"
    return f"All tokens differ, as with other or quantized weights, a quantized KV cache, or {own}"


@dataclass(frozen=True)
class _ByToken:
    places: Floats  # in the answer
    contexts: Floats  # the tokens before each, with the prompt's
    strayed: Floats
    allowed: Floats

    @classmethod
    def of(cls, test: Test, limits: Limits) -> "_ByToken":
        rows = []
        for reading, strayed, allowed in zip(test.readings, test.strayed, test.allowed, strict=True):
            answer, count = reading.answer, len(reading.tokens)
            for token in reading.tokens:
                shares = strayed / count, allowed / count  # a beam has one error for all its tokens
                pair = shares if test.kind == "beams" else limits.of(token, answer.sampling.temperature)
                rows.append((token.place, len(answer.prompt) + token.place, *pair))
        return cls(*np.array(rows).T)

    def ratio(self, chosen: NDArray[np.bool_]) -> float:
        return float(self.strayed[chosen].sum() / self.allowed[chosen].sum())

    def sound_below(self) -> int | None:
        """The context up to which all is well, if it is, and past which every part of the load strays."""
        cuts = np.unique(np.quantile(self.contexts, np.linspace(0.1, 0.9, 9), method="lower")).tolist()
        for place, cut in reversed(list(enumerate(cuts))):
            short = self.contexts < cut
            if short.sum() >= FEWEST_TO_CLEAR and self.ratio(short) < 1:
                spans = pairwise([*cuts[place:], np.inf])
                parts = ((low <= self.contexts) & (self.contexts < high) for low, high in spans)
                return int(cut) if all(self.ratio(part) > 1 for part in parts) else None
        return None
