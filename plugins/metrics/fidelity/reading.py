"""Has the reference read one answer, and keeps a few numbers for each token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferlab.plugins.metrics.fidelity.answers import Answer
from inferlab.plugins.metrics.fidelity.references import Distribution, Reference
from inferlab.plugins.metrics.fidelity.sampling import Logprobs, Sampling
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary

CLOSE_CALL = 1.0  # nats between the two likeliest tokens. At other places almost any model agrees
LOOK_AHEAD = 32  # tokens whose text is longer than any one token's
MOST_RIVALS = 32  # of the tokens that are likelier than the one that spells a text
LEAST_MASS = 1e-6  # float32 tells no smaller probability of the tokens outside the top ones


class Scored(NamedTuple):
    """One token of an answer."""

    place: int
    token: int
    best: int  # the reference's own choice
    logprob: float
    margin: float  # by how much the best is likelier, in nats
    is_close_call: bool
    # Of a sampled token: by how much it surprises more than the reference's own samples, and their variance.
    excess: float = 0.0
    variance: float = 0.0
    is_stray: bool = False  # outside all that the reference shows, so that it has neither
    unseen: float = 0.0  # the most that the probability of that can be
    divergence: float | None = None


@dataclass(frozen=True)
class Reading:
    answer: Answer
    tokens: list[Scored]


def read(answer: Answer, reference: Reference, vocabulary: Vocabulary, *, may_retry: bool = True) -> Reading:
    """Where the server may have spelt the same text with other tokens, the reading ends."""
    scored: list[Scored] = []
    special = list(vocabulary.tokenizer.special_ids)
    distributions = reference.read(answer.prompt, answer.tokens, answer.start)
    for place, distribution in enumerate(distributions, answer.start):
        token, logprobs = answer.tokens[place], distribution.logprobs
        if place == 0 and may_retry and (unstripped := _unstripped(answer, logprobs, vocabulary)):
            del distributions  # the reference reads one text at a time
            return read(unstripped, reference, vocabulary, may_retry=False)
        tops = answer.top_logprobs[place] if answer.top_logprobs else None
        divergence = kl_divergence(logprobs, tops) if tops else None
        rival = _rival(answer, place, logprobs, vocabulary) if place >= answer.certain else None
        if rival is not None and (rival in special or answer.sampling.temperature):
            break
        if place < answer.endless:
            if token in special:
                continue  # it was not banned after all, and the other places hold either way
            logprobs = logprobs.copy()
            logprobs[special] = -np.inf
        known = distribution._replace(logprobs=logprobs)
        one = _score(place, token if rival is None else rival, known, answer.sampling)
        scored.append(one._replace(divergence=divergence))
        if rival is not None:
            break
    return Reading(answer, scored)


def kl_divergence(logprobs: Logprobs, theirs: Mapping[int, float]) -> float:
    """KL(reference, server) over the server's top tokens, with all the others as one more."""
    shared = [token for token in theirs if logprobs[token] > -np.inf]
    ours, others = _with_rest(logprobs[shared]), _with_rest([theirs[token] for token in shared])
    return float(np.exp(ours) @ (ours - others))


def _with_rest(logprobs: Sequence[float] | Logprobs) -> NDArray[np.float64]:
    exact = np.asarray(logprobs, np.float64)
    return np.append(exact, math.log(max(1 - np.exp(exact).sum(), LEAST_MASS)))


def _score(place: int, token: int, distribution: Distribution, sampling: Sampling) -> Scored:
    logprobs, floor = distribution
    best = int(logprobs.argmax())
    most, logprob = float(logprobs[best]), float(logprobs[token])
    is_close_call = np.count_nonzero(logprobs > most - CLOSE_CALL) > 1
    scored = Scored(place, token, best, logprob, most - logprob, bool(is_close_call))
    if not sampling.temperature:
        return scored
    if floor > -math.inf:
        logprobs = logprobs[logprobs >= floor]
    allowed = sampling.allowed(logprobs)
    if floor > -math.inf:  # a token is then held against the others that are surely allowed
        # A lower temperature or a filter only makes the others rarer.
        scored = scored._replace(unseen=1.0 if sampling.temperature > 1 else 1 - float(np.exp(allowed).sum()))
        if logprob < allowed.min():
            return scored._replace(is_stray=True)
    surprisals = (most - allowed) / np.float32(sampling.temperature)
    weights = np.exp(-surprisals)
    weights /= weights.sum()
    weighted = weights * surprisals
    mean = float(weighted.sum())
    variance = max(float((weighted * surprisals).sum()) - mean**2, 0)
    return scored._replace(excess=scored.margin / sampling.temperature - mean, variance=variance)


def _rival(answer: Answer, place: int, logprobs: Logprobs, vocabulary: Vocabulary) -> int | None:
    """A likelier token that the server may have sent here, and that would have given the same text."""
    if answer.sampling.temperature:  # a choice by the text that followed would bias the test
        best = int(logprobs.argmax())
        return best if best in vocabulary.tokenizer.special_ids else None
    likelier = np.flatnonzero(logprobs > logprobs[answer.tokens[place]])
    if not len(likelier):
        return None
    text = vocabulary.text(answer.tokens[place : place + LOOK_AHEAD])
    ranked = likelier[np.argsort(-logprobs[likelier])[:MOST_RIVALS]].tolist()
    return next((token for token in ranked if vocabulary.may_spell(token, text)), None)


def _unstripped(answer: Answer, logprobs: Logprobs, vocabulary: Vocabulary) -> Answer | None:
    """The answer with the white space that the reference would begin it with, as servers may strip that."""
    best, (first, *rest) = int(logprobs.argmax()), answer.tokens
    piece, sent = vocabulary.piece(best), vocabulary.piece(first)
    if not answer.is_from_text or not piece[:1].isspace() or sent[:1].isspace():
        return None
    if piece.isspace():
        return replace(answer, tokens=[best, first, *rest[:-1]], top_logprobs=[])
    return replace(answer, tokens=[best, *rest]) if piece.lstrip() == sent else None
