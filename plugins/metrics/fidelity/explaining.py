"""Puts a judgement into words: how far the answers stray, what can be told of the cause, and the worst tokens."""

import json
from collections.abc import Sequence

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
)
from inferlab.plugins.metrics.fidelity.reading import Reading
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary

OPENING_TOKENS = 8  # of an answer, which depend most on the prompt
FEWEST_TO_CLEAR = 200  # tokens, before a part of the load is said to be sound
STANDS_OUT = 3  # times the rest
WORST_TOKENS, CONTEXT_TOKENS = 5, 12


def finding_of(tests: Sequence[Test], limits: Limits, kept: Kept) -> Finding:
    is_same = judged_together(tests)
    telling = [test for test in tests if test.is_same is is_same]
    test = max(telling, key=lambda each: each.tokens)
    found = f"{_how_far(test, limits)}, in {test.tokens:,} tokens of {len(test.readings)} answers"
    if is_same:
        return Finding("same_model", f"the answers are the reference's: {found}", "note")
    if is_same is False:
        return Finding(
            "differs", f"the answers are not the reference's: {found}. {_cause(test, limits)}", "warning"
        )
    more = "Send more requests, with different prompts" if kept.is_all else "Raise metric.fidelity.max_tokens"
    return Finding(
        "undecided",
        f"it is not known whether this is the same model: {found}. That needs about {test.tokens_needed:,} "
        f"tokens. {more}",
        "warning",
    )


def worst_tokens(readings: Sequence[Reading], vocabulary: Vocabulary) -> list[Listing]:
    """Their context is only the answer, as a report must not quote a prompt."""
    tokens = [
        (token, each.answer) for each in readings for token in each.tokens if each.answer.beam_logprob is None
    ]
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
    def times(scale: float, form: str) -> str:
        low, high = (format(scale * end, form) for end in test.interval)
        return format(scale * test.ratio, form) + f" ({low} to {high})" * (len(test.readings) > 1)

    if test.kind == "strays":
        return "more of their tokens lie outside the reference's likeliest than its own samples' would"
    if test.kind == "sampled":
        return (
            f"their surprisal is off by {times(1, '+.2f')} times what is allowed, which is as much as a "
            f"temperature that is {TEMPERATURE_TOLERANCE:.0%} off would give"
        )
    what = "logit margin" if test.kind == "greedy" else "scores' squared error"
    return f"their {what} is {times(limits.multiple, ',.1f')} times bfloat16's, and the limit is {limits.multiple:g}"


def _cause(test: Test, limits: Limits) -> str:
    if others := [each.answer for each in test.readings if each.answer.other_prompt]:
        return (
            f"The prompt's tokens differ in {len(others)} of them (for id {others[0].id}, {others[0].other_prompt}): "
            "check the server's chat template, any system prompt of its own, and whether it truncates"
        )
    if test.ratio < 0:
        return (
            "They are too likely, as with a lower temperature, or a top-k, top-p or min-p of the server's own"
        )
    if test.kind == "strays":
        return "The server may sample at a higher temperature, or have other weights"
    places, contexts, strayed, allowed = _by_token(test, limits)
    for cut in np.quantile(contexts, np.linspace(0.9, 0.1, 9)):
        short = contexts < cut
        if short.sum() >= FEWEST_TO_CLEAR and _ratio(strayed, allowed, short) < 1:
            return (
                f"Only long contexts differ: the tokens that follow fewer than {cut:,.0f} others are within the "
                "limit. Check the server's context length, RoPE scaling and KV cache"
            )
    bad = test.strayed > STANDS_OUT * test.allowed
    if bad.mean() <= 1 / 2 and _ratio(test.strayed, test.allowed, ~bad) < 1:
        ids = [each.answer.id for each, is_bad in zip(test.readings, bad, strict=True) if is_bad]
        return (
            f"Only {len(ids)} of them differ (id {', '.join(ids[:3])}), as with a fault that depends on the batch "
            "or the replica"
        )
    opening = places < OPENING_TOKENS
    if 0 < opening.mean() < 1 and _ratio(strayed, allowed, opening) > STANDS_OUT * _ratio(
        strayed, allowed, ~opening
    ):
        return (
            "The first tokens of an answer differ most, as when the prompt's tokens differ and the server does "
            "not show it: check its chat template, any system prompt of its own, and whether it truncates"
        )
    hotter = "a higher temperature" if test.kind == "sampled" else "a repetition penalty of the server's own"
    return f"All tokens differ alike, as with other or quantized weights, a quantized KV cache, or {hotter}"


def _by_token(test: Test, limits: Limits) -> Floats:
    """Each token's place in its answer and in the context, how far it strays, and how far it may."""
    rows = []
    for reading, strayed, allowed in zip(test.readings, test.strayed, test.allowed, strict=True):
        answer, count = reading.answer, len(reading.tokens)
        for token in reading.tokens:
            shares = strayed / count, allowed / count  # a beam has one error for all its tokens
            pair = shares if test.kind == "beams" else limits.of(token, answer.sampling.temperature)
            rows.append((token.place, len(answer.prompt) + token.place, *pair))
    return np.array(rows).T


def _ratio(strayed: Floats, allowed: Floats, chosen: NDArray[np.bool_]) -> float:
    return float(strayed[chosen].sum() / allowed[chosen].sum())
