"""Has the reference read one answer, and keeps a few numbers for each token."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferlab.plugins.metrics.fidelity.answers import Answer
from inferlab.plugins.metrics.fidelity.encoder_decoders import LocalEncoderDecoder
from inferlab.plugins.metrics.fidelity.references import Distribution, Reference
from inferlab.plugins.metrics.fidelity.sampling import Logprobs, Sampling
from inferlab.plugins.metrics.fidelity.spelling import is_passed_over, rival_spelling, with_stripped_space
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary

CLOSE_CALL = 1.0  # nats between the two likeliest tokens. At other places almost any model agrees
LEAST_DOUBT = 0.01  # of a token, so that the rounding of a score is never taken for an error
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

    @property
    def beam_error(self) -> float:
        """By how much the server's sum of logprobs is off."""
        return (self.answer.beam_logprob or 0) - sum(token.logprob for token in self.tokens)

    @property
    def exposure(self) -> float:
        """How much of the logits' variance reaches that sum. A token that is certain passes little on."""
        return sum(max(1 - math.exp(token.logprob), LEAST_DOUBT) ** 2 for token in self.tokens)


def read(answer: Answer, reference: Reference, vocabulary: Vocabulary, *, may_retry: bool = True) -> Reading:
    """Where the server may have spelt the same text with other tokens, the reading ends."""
    if answer.is_beam_score and isinstance(reference, LocalEncoderDecoder):
        answer = replace(answer, beam_logprob=reference.summed_logprob(answer), is_beam_score=False)
    scored: list[Scored] = []
    special, is_sampled = list(vocabulary.tokenizer.special_ids), answer.sampling.temperature > 0
    with closing(reference.read(answer)) as distributions:
        for place, (logprobs, floor, reported) in enumerate(distributions, answer.start):
            if place == 0 and may_retry and (unstripped := with_stripped_space(answer, logprobs, vocabulary)):
                distributions.close()  # the reference reads one text at a time
                return read(unstripped, reference, vocabulary, may_retry=False)
            rival = rival_spelling(answer, place, logprobs, vocabulary) if place >= answer.certain else None
            if rival in special:
                break
            if is_passed_over(answer, place, vocabulary):
                continue
            token = answer.tokens[place] if rival is None else rival
            if answer.has_any_end and place == len(answer.tokens) - 1:
                token = special[logprobs[special].argmax()]
            tops = answer.top_logprobs[place] if answer.top_logprobs else None
            divergence = kl_divergence(logprobs if reported is None else reported, tops) if tops else None
            if place < answer.endless:
                logprobs = _without(special, logprobs)
            one = _score(place, token, logprobs)._replace(divergence=divergence)
            if is_sampled:
                unshown = special if answer.is_from_text else []
                one = _as_sample(one, Distribution(logprobs, floor), answer.sampling, unshown)
            scored.append(one)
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


def _without(tokens: list[int], logprobs: Logprobs) -> Logprobs:
    rest = logprobs.copy()
    rest[tokens] = -np.inf
    return rest


def _score(place: int, token: int, logprobs: Logprobs) -> Scored:
    best = int(logprobs.argmax())
    most, logprob = float(logprobs[best]), float(logprobs[token])
    is_close_call = bool(np.count_nonzero(logprobs > most - CLOSE_CALL) > 1)
    return Scored(place, token, best, logprob, most - logprob, is_close_call)


def _as_sample(scored: Scored, distribution: Distribution, sampling: Sampling, unshown: list[int]) -> Scored:
    """It is held against the tokens that could have been scored in its place. The `unshown` leave no text."""
    logprobs, floor, _ = distribution
    is_partial = floor > -math.inf
    least = max(floor, sampling.least_allowed(logprobs[logprobs >= floor] if is_partial else logprobs))
    is_allowed = logprobs >= least
    is_allowed[unshown] = False
    allowed = logprobs[is_allowed] if is_allowed.any() else logprobs[[scored.best]]
    if is_partial:  # a lower temperature or a filter only makes the other tokens rarer
        scored = scored._replace(unseen=1.0 if sampling.temperature > 1 else 1 - float(np.exp(allowed).sum()))
        if scored.logprob < least:
            return scored._replace(is_stray=True)
    most = float(allowed.max())
    surprisals = np.subtract(most, allowed, out=allowed)  # at a temperature of 1, and less the best token's
    weights = np.exp(surprisals * (-1 / sampling.temperature))
    total = float(weights.sum())
    weights *= surprisals
    mean, square = float(weights.sum()) / total, float(np.einsum("i,i", weights, surprisals)) / total
    excess = (most - scored.logprob - mean) / sampling.temperature
    return scored._replace(excess=excess, variance=max(square - mean**2, 0) / sampling.temperature**2)
