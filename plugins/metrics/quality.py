"""How good the answers were."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from inferlab import Choice, ConfigError, Record, Request, Run


@dataclass(frozen=True)
class Quality:
    """The best answer, and the ranking of all, against each prompt's references."""

    k: Annotated[list[PositiveInt], Field(min_length=1)] | PositiveInt = field(
        default_factory=lambda: [1, 5, 10]
    )
    match: Literal["text", "item"] = "text"  # item: a reference is a place in the catalog

    @property
    def headline(self) -> list[str]:
        return ["exact_match", *["chrf"] * (self.match == "text"), f"recall_at_{max(self._cutoffs)}"]

    @property
    def better(self) -> dict[str, str]:
        return dict.fromkeys(self._names, "higher")

    def expected_names(self, requests: Sequence[Request]) -> list[str]:
        scored = {request.session for request in requests if _references(request)}
        if requests and not scored:
            return []
        if lacking := [request for request in requests if request.session not in scored]:
            raise ConfigError(
                f"metric=quality: the row with id {lacking[0].id} has no reference, and {len(scored)} others "
                "have one. Give it one, or name the field that holds them in dataset.reference_column."
            )
        if requests and self.match == "text" and not requests[0].options.detokenize:
            raise ConfigError("metric=quality compares texts, so it needs request.detokenize=true")
        if requests and self.match == "item" and not requests[0].options.has_catalog:
            raise ConfigError("metric.quality.match=item needs request.choices_path or request.catalog")
        return self._names

    def measure(self, run: Run) -> dict[str, float]:
        broken = {record.request.session for record in run.records if record.error is not None}
        lost = [Record(0, 0, request=turn) for turn in run.unsent if turn.session in broken]
        scores = list(filter(None, map(self.score_request, [*run.records, *lost])))
        return {name: fmean(each[name] for each in scores) for name in self._names if scores}

    def score_request(self, record: Record) -> dict[str, float]:
        if not (right := set(_references(record.request))):
            return {}
        if record.error is not None or not record.choices:
            return dict.fromkeys(self._names, 0.0)
        answers = list(map(self._answer, record.choices))
        ranks = sorted(1 + answers.index(each) for each in right if each in answers)  # each counts once
        scores = {"exact_match": float(answers[0] in right)}
        if self.match == "text":
            scores["contains"] = float(any(each in answers[0] for each in right))
            scores["chrf"] = _chrf(answers[0], sorted(right))
        for k in self._cutoffs:
            found, ideal = [rank for rank in ranks if rank <= k], range(1, 1 + min(k, len(right)))
            scores[f"recall_at_{k}"] = len(found) / len(right)
            scores[f"ndcg_at_{k}"] = _gain(found) / _gain(ideal)
        return scores | {"mrr": 1 / ranks[0] if ranks else 0.0}

    @property
    def _cutoffs(self) -> list[int]:
        return [self.k] if isinstance(self.k, int) else self.k

    @property
    def _names(self) -> list[str]:
        of_text = ["contains", "chrf"] * (self.match == "text")
        ranking = [f"{name}_at_{k}" for name in ("recall", "ndcg") for k in self._cutoffs]
        return ["exact_match", *of_text, *ranking, "mrr"]

    def _answer(self, choice: Choice) -> str:
        return _plain(choice.answer) if self.match == "text" else str(choice.item)


def _references(request: Request) -> list[str]:
    return list(filter(None, map(_plain, request.references or [request.reference or ""])))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().casefold())


def _gain(ranks: Sequence[int]) -> float:
    return sum(1 / math.log2(1 + rank) for rank in ranks)


def _chrf(answer: str, references: list[str]) -> float:
    from sacrebleu.metrics.chrf import CHRF

    return float(CHRF().sentence_score(answer, references).score)
