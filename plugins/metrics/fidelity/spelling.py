"""Keeps a text's other spellings in tokens from counting as differences, where a server gives no ids."""

import math
from dataclasses import replace

import numpy as np

from inferlab.plugins.metrics.fidelity.answers import Answer
from inferlab.plugins.metrics.fidelity.sampling import Logprobs
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary

NEAR_TIE = 0.5  # nats that rounding may overturn. It counts if the server is known to have had other tokens
FAR_BEHIND = 3.0  # nats. A true server seldom chooses such a token
MAY_BE_DRAWN = math.log(0.01)  # a special token, which would then be missing from the text
LOOK_AHEAD = 32  # tokens whose text is longer than any one token's
MOST_RIVALS = 32  # of the tokens that are likelier than the one that spells a text


def is_passed_over(answer: Answer, place: int, vocabulary: Vocabulary) -> bool:
    """Whether a token is passed over.

    One that ends an answer was not banned after all. And a run of white space has many spellings, among which
    a sample's cannot be told. Passing over what follows one does not depend on the draw, and so adds no bias.
    """
    if place < answer.endless and answer.tokens[place] in vocabulary.tokenizer.special_ids:
        return True
    is_spelt = answer.sampling.temperature > 0 and place > answer.certain
    return is_spelt and vocabulary.piece(answer.tokens[place - 1]).isspace()


def rival_spelling(answer: Answer, place: int, logprobs: Logprobs, vocabulary: Vocabulary) -> int | None:
    """The likeliest token that spells the text here, if another than the answer's may have been sent."""
    token = answer.tokens[place]
    if answer.sampling.temperature:  # a choice by the text that followed would bias the test
        hidden = vocabulary.tokenizer.special_ids if place < answer.endless else ()
        return next((each for each in hidden if logprobs[each] > MAY_BE_DRAWN), None)
    near = np.flatnonzero(logprobs > logprobs[token] - NEAR_TIE * answer.is_miscounted)
    ranked = near[np.argsort(-logprobs[near])[:MOST_RIVALS]].tolist()
    text = vocabulary.text(answer.tokens[place : place + LOOK_AHEAD]) if set(ranked) - {token} else ""
    spellings = [each for each in ranked if each == token or vocabulary.may_spell(each, text)]
    return spellings[0] if set(spellings) - {token} else None


def with_stripped_space(answer: Answer, logprobs: Logprobs, vocabulary: Vocabulary) -> Answer | None:
    """The answer with the white space that the reference would begin it with, as servers may strip that."""
    best, (first, *rest) = int(logprobs.argmax()), answer.tokens
    piece, sent = vocabulary.piece(best), vocabulary.piece(first)
    is_stripped = (
        piece[:1].isspace() and not sent[:1].isspace() and logprobs[first] < logprobs[best] - FAR_BEHIND
    )
    if not (answer.is_from_text and is_stripped):
        return None
    if piece.isspace():  # a whole token would be missing from the count
        return replace(answer, tokens=[best, first, *rest[:-1]]) if answer.is_miscounted else None
    return replace(answer, tokens=[best, *rest]) if piece.lstrip() == sent else None
