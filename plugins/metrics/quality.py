"""How good the answers were."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from inferlab import Choice, ConfigError, MetricSpec, Record, Request, RequestOptions, Run
from inferlab.plugins.clients.catalogs import InlineCatalog, inline_catalog
from inferlab.plugins.metrics.marking import Reference


@dataclass(frozen=True)
class Quality:
    """The best answer, and the ranking of all, against each prompt's references."""

    k: Annotated[list[PositiveInt], Field(min_length=1)] | PositiveInt = field(
        default_factory=lambda: [1, 5, 10]
    )
    """The K of `recall_at_K` and `ndcg_at_K`: one number, or a list of them."""
    match: Literal["text", "item"] = "text"
    """`text` compares an answer's text with the reference. `item` takes the reference as a place in the
    catalog, counted from 0."""

    @property
    def metric_specs(self) -> list[MetricSpec]:
        share = partial(MetricSpec, unit=MetricSpec.SHARE, better="higher")
        marked = partial(share, needs="the right answers in dataset.reference_column")
        of_text = [
            marked("contains", title="share of answers with the reference"),
            marked("final_answer", title="share of right final answers"),
            marked("chrf", unit="0 to 100", title="chrF"),
        ]
        return [
            marked("exact_match"),
            *(of_text if self.match == "text" else ()),
            *(marked(f"recall_at_{k}", number_in="k", ranks_answers=True) for k in self._cutoffs),
            *(marked(f"ndcg_at_{k}", title=f"nDCG at {k}", number_in="k") for k in self._cutoffs),
            marked("mrr", title="mean reciprocal rank"),
            share("agreement", title="agreement with the baseline", is_agreement=True),
        ]

    def headline_for(self, run: Run) -> list[str]:
        """The metrics that fit most of the references."""
        if not any(_references(record.request) for record in run.records):
            return ["agreement"]
        names = ["exact_match", *["chrf"] * (self.match == "text")]
        if self.match == "text" and not run.options.has_catalog:
            references = [Reference(text) for r in run.records for text in _references(r.request)[:1]]
            if 2 * sum(each.is_worked for each in references) > len(references):
                names = ["final_answer"]
            elif 2 * sum(each.is_worked or each.is_closed for each in references) > len(references):
                names = ["final_answer", "exact_match"]
        return [*names, f"recall_at_{max(self._cutoffs)}"]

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
        if not (references := _references(record.request)):
            return {}
        if record.error is not None or not record.choices:
            return dict.fromkeys(self._names, 0.0)
        answers = [_said(choice) if self.match == "text" else str(choice.item) for choice in record.choices]
        if self.match == "item" or record.request.options.has_catalog:
            right, meant = _items_meant(answers, references, record.request.options)
            contains = final_answer = meant[0] is not None
        else:
            right, meant = _references_meant(answers, references)
            contains = meant[0] is not None or any(Reference(each).is_in(answers[0]) for each in right)
            final_answer = meant[0] is not None or any(Reference(r).is_final_in(answers[0]) for r in right)
        ranks = sorted(1 + meant.index(each) for each in right if each in meant)  # each counts once
        scores = {"exact_match": float(meant[0] is not None)}
        if self.match == "text":
            chrf = _chrf(_plain(answers[0]), sorted(map(_plain, right)))
            scores |= {"contains": float(contains), "final_answer": float(final_answer), "chrf": chrf}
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
        return [spec.name for spec in self.metric_specs if not spec.is_agreement]


def _references(request: Request) -> list[str]:
    return list(filter(None, map(str.strip, request.references or [request.reference or ""])))


def _said(choice: Choice) -> str:
    """The answer without its tool calls."""
    if choice.finish_reason in ("tool_calls", "function_call") and not choice.calls:
        return ""
    return choice.answer.removesuffix(choice.calls).strip()


def _references_meant(answers: list[str], references: list[str]) -> tuple[list[str], list[str | None]]:
    """The distinct references, and the one that each answer is. One that is spelt the same goes first."""
    by_spelling = {_plain(each): each for each in references}
    right = list(map(Reference, by_spelling.values()))

    def meant(answer: str) -> str | None:
        return by_spelling.get(_plain(answer)) or next((r.text for r in right if r.equals(answer)), None)

    return list(by_spelling.values()), list(map(meant, answers))


def _items_meant(
    answers: list[str], references: list[str], options: RequestOptions
) -> tuple[list[str], list[str | None]]:
    """The same for a catalog, whose items may differ by a dot or a capital, and so must be spelt alike.

    Letter case is let pass only in a reference that is itself no item.
    """
    catalog, right = inline_catalog(options), list(dict.fromkeys(references))
    items = _texts_of(catalog) if catalog else frozenset(answers)
    misspelt = {_plain(each): each for each in right if each not in items}
    return right, [answer if answer in right else misspelt.get(_plain(answer)) for answer in answers]


@lru_cache(maxsize=2)
def _texts_of(catalog: InlineCatalog) -> frozenset[str]:
    return frozenset(item.strip() for item in catalog.items if isinstance(item, str))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().casefold())


def _gain(ranks: Sequence[int]) -> float:
    return sum(1 / math.log2(1 + rank) for rank in ranks)


def _chrf(answer: str, references: list[str]) -> float:
    from sacrebleu.metrics.chrf import CHRF

    return float(CHRF().sentence_score(answer, references).score)
