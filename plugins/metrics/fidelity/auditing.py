"""Scores what was kept of each measurement, with one reference loaded at a time."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from statistics import fmean

from inferlab import Audit, ConfigError, Finding, Progress
from inferlab.plugins.metrics.fidelity.answers import UNREADABLE, Answer, Kept
from inferlab.plugins.metrics.fidelity.explaining import finding_of, worst_tokens
from inferlab.plugins.metrics.fidelity.judgement import Limits, judged_together, kind_of, tests_of
from inferlab.plugins.metrics.fidelity.reading import Reading, read
from inferlab.plugins.metrics.fidelity.references import LocalModel, Reference, Server
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary
from inferlab.plugins.metrics.fidelity.yardstick import Yardstick, yardstick_of

NO_YARDSTICK = Finding(
    "undecided",
    "it is not known whether this is the same model, as there is no yardstick: the reference hardly strays "
    "from itself. If it is a server, run it in bfloat16. Otherwise set a limit on logit_margin",
    "warning",
)
MOST_UNREADABLE = 0.1  # for each answer that was read. Overflowing logits often give a token with no text
TOO_MANY_UNREADABLE = Finding(
    "undecided",
    "it is not known whether this is the same model: the answers that could be read agree, but many are "
    "empty or broken. Look at the outputs in requests.jsonl",
    "warning",
)


class Auditor:
    """Holds one reference. Repeats and points often get the same answers, and each is read only once."""

    def __init__(self, reference: Reference, vocabulary: Vocabulary, device: str, multiple: float) -> None:
        self._reference, self._vocabulary = reference, vocabulary
        self._device, self._multiple = device, multiple
        self._yardstick: Yardstick | None = None
        self._readings: dict[int, Reading] = {}

    def audit(self, kept: Kept, progress: Progress) -> Audit:
        self._yardstick = yardstick = self._yardstick or self._measured_yardstick(kept, progress)
        left_out, readings = Counter(kept.left_out), []
        for done, answer in enumerate(kept.answers, 1):
            progress(done / len(kept.answers), f"reading answer {done} of {len(kept.answers)}")
            if not self._reference.fits(answer):
                left_out["they are longer than the reference's context"] += 1
            elif (reading := self._read(answer)).tokens:
                readings.append(reading)
        if not readings:
            return nothing_scored(left_out)
        notes = list(_notes_on(left_out))
        audit = replace(_measured(readings), listings=worst_tokens(readings, self._vocabulary))
        if not yardstick.is_known:
            return replace(audit, findings=[NO_YARDSTICK, *notes])
        limits = Limits(yardstick, self._multiple)
        tests = list(tests_of(readings, limits))
        metrics = {**audit.metrics, "bfloat16_margin": yardstick.margin}
        is_same, finding = judged_together(tests), finding_of(tests, limits, kept)
        if is_same and left_out[UNREADABLE] > MOST_UNREADABLE * len(kept.answers):
            is_same, finding = None, TOO_MANY_UNREADABLE
        metrics |= {} if is_same is None else {"same_model": is_same}
        return replace(audit, metrics=metrics, findings=[finding, *notes])

    def close(self) -> None:
        self._reference.close()

    def _read(self, answer: Answer) -> Reading:
        if (key := hash(repr(answer))) not in self._readings:
            self._readings[key] = read(answer, self._reference, self._vocabulary)
        return self._readings[key]

    def _measured_yardstick(self, kept: Kept, progress: Progress) -> Yardstick:
        """A server in 16 bits shows its own. For a more exact one, its model must run here."""
        reference, yardstick = self._reference, Yardstick(0, 0, 0)
        if not isinstance(reference, Server):
            return yardstick_of(reference, self._vocabulary, progress, kept.answers[0].decoding)
        if reference.handle.facts.get("dtype", "bfloat16") == "bfloat16":
            yardstick = yardstick_of(reference, self._vocabulary, progress)
        with suppress(ConfigError):
            if not yardstick.is_known:
                local = LocalModel(reference.handle.facts.get("root") or reference.handle.model, self._device)
                with closing(local):
                    return yardstick_of(local, self._vocabulary, progress)
        return yardstick


def nothing_scored(left_out: Mapping[str, int]) -> Audit:
    cause = max(left_out, key=left_out.__getitem__, default="their tokens cannot be told from their text")
    message = f"it is not known whether this is the same model. No answer was scored, as {cause}"
    return Audit({"fidelity_tokens": 0}, findings=[Finding("undecided", message, "warning")])


def _notes_on(left_out: Mapping[str, int]) -> Iterator[Finding]:
    for cause, count in left_out.items():
        yield Finding("unverified", f"fidelity leaves out {count} answers, as {cause}")


def _measured(readings: Sequence[Reading]) -> Audit:
    """Each metric is a mean over tokens, so an answer weighs as many as it has."""
    scores = {reading.answer.index: _scores(reading) for reading in readings}
    weights = {reading.answer.index: len(reading.tokens) for reading in readings}
    metrics = {"fidelity_tokens": float(sum(weights.values()))}
    for name in dict.fromkeys(name for each in scores.values() for name in each):
        indices = [index for index, each in scores.items() if name in each]
        metrics[name] = fmean(
            [scores[index][name] for index in indices], [weights[index] for index in indices]
        )
    return Audit(metrics, scores, weights)


def _scores(reading: Reading) -> dict[str, float]:
    tokens, kind = reading.tokens, kind_of(reading)
    if kind == "beams":
        return {"beam_score_error": reading.beam_error**2 / len(tokens)}
    if kind == "sampled":
        scores = {"excess_surprisal": fmean(token.excess for token in tokens)}
    else:
        scores = {
            "top1_agreement": fmean(token.margin == 0 for token in tokens),
            "logit_margin": fmean(token.margin for token in tokens),
        }
    divergences = [token.divergence for token in tokens if token.divergence is not None]
    return scores | ({"kl_divergence": fmean(divergences)} if divergences else {})
