"""How good the translations were, by sacrebleu."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from inferlab import ConfigError, CorpusScore, Finding, MetricSpec, Record, Request, Run

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric

RESAMPLES, SEED = 1000, 12345  # sacrebleu's, so that its command line draws the same sentences
NEEDS = "translations to hold the answers against, as dataset=parallel has"
# The letters of the scripts that sacrebleu's usual tokenizer cannot split into words.
HAN, KANA, HANGUL = "[\u3400-\u9fff]", "[\u3040-\u30ff]", "[\uac00-\ud7af]"
THAI_AND_KIN = "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]"  # Lao, Tibetan, Burmese and Khmer
NOTABLE_SHARE = 0.2  # of the letters. One such letter says as much as several Latin ones


@dataclass(frozen=True)
class Counted:
    """A corpus as one of sacrebleu's metrics has counted it."""

    metric: "Metric"
    counts: NDArray[np.int64]  # [sentences, statistics]

    def score(self, sentences: NDArray[np.int64] | slice = slice(None)) -> float:
        return float(self.metric._compute_score_from_stats(self.counts[sentences].sum(0).tolist()).score)


@dataclass(frozen=True)
class Translation:
    """sacrebleu's BLEU and chrF of the whole corpus, from each request's best answer."""

    metric_specs: ClassVar = [
        MetricSpec("corpus_bleu", "0 to 100", "higher", "corpus BLEU", needs=NEEDS),
        MetricSpec("corpus_chrf", "0 to 100", "higher", "corpus chrF", needs=NEEDS),
    ]
    headline: ClassVar = ["corpus_bleu", "corpus_chrf"]

    tokenize: Literal["auto", "13a", "intl", "zh", "ja-mecab", "ko-mecab", "char", "none"] = "auto"
    """sacrebleu's tokenizer for BLEU. `auto` goes by the script of the references: `zh` for Chinese,
    `ja-mecab` for Japanese, `ko-mecab` for Korean, `char` for Thai and its kin, and otherwise `13a`."""
    lowercase: bool = False
    """Whether both scores ignore case."""
    chrf_word_order: Annotated[int, Field(ge=0, le=6)] = 0
    """The longest word n-grams that chrF counts beside those of characters. 2 gives chrF++."""

    def expected_names(self, requests: Sequence[Request]) -> list[str]:
        scored = {request.session for request in requests if _references(request)}
        if lacking := [request for request in requests if request.session not in scored]:
            raise ConfigError(
                f"metric=translation: the row with id {lacking[0].id} has no reference. Use "
                "dataset=parallel, or name the field that holds them in dataset.reference_column."
            )
        if requests and not requests[0].options.detokenize:
            raise ConfigError("metric=translation compares texts, so it needs request.detokenize=true")
        if requests:
            self._bleu(list(map(_references, requests)))  # its tokenizer may not be installed
        return [spec.name for spec in self.metric_specs]

    def measure(self, run: Run) -> dict[str, float]:
        return {name: counted.score() for name, counted in self._count(_scored(run)).items()}

    def score_corpus(self, run: Run) -> dict[str, CorpusScore]:
        records = _scored(run)
        corpus = hashlib.sha256(ascii([_references(each.request) for each in records]).encode()).hexdigest()
        draws = np.random.default_rng(SEED).choice(len(records), size=(RESAMPLES, len(records)))
        return {
            name: CorpusScore(
                list(map(counted.score, draws)),
                len(records),
                corpus[:16],
                str(counted.metric.get_signature()),
            )
            for name, counted in self._count(records).items()
        }

    def check_run(self, run: Run, values: Mapping[str, float]) -> Iterator[Finding]:
        """The framework itself tells of answers that were cut at a length that nobody had set."""
        answered = list(filter(_is_answered, _scored(run)))
        ran_out = (record for record in answered if record.choices[0].finish_reason == "length")
        if cut := [record for record in ran_out if not record.request.output_len_is_default]:
            yield Finding(
                "cut_translations",
                f"{len(cut)} of {len(answered)} translations ran into the output length, and were scored as "
                f"they stood: the first is of id {cut[0].request.id}. Raise dataset.output_len, or set it to "
                "null",
                "warning",
            )

    def _count(self, records: list[Record]) -> dict[str, Counted]:
        """A request that failed counts as an answer as long as its reference, with nothing right in it.

        As an empty answer it would raise the BLEU of a model that says too much.
        """
        from sacrebleu.metrics.chrf import CHRF

        if not records:
            return {}
        references = [_references(record.request) for record in records]
        answers = [
            " ".join(record.choices[0].answer.split()) if _is_answered(record) else next(filter(None, own))
            for record, own in zip(records, references, strict=True)
        ]
        failed = np.array([not _is_answered(record) for record in records])
        # sacrebleu takes a list for each file of references, with None where a sentence has fewer.
        files = list(itertools.zip_longest(*references))

        def count(metric: "Metric", matches: slice) -> Counted:
            counts = np.array(metric._extract_corpus_statistics(answers, files), np.int64)
            counts[failed, matches] = 0
            return Counted(metric, counts)

        chrf = CHRF(word_order=self.chrf_word_order, lowercase=self.lowercase)
        return {
            "corpus_bleu": count(self._bleu(references), slice(2, 6)),  # after the two lengths
            "corpus_chrf": count(chrf, slice(2, None, 3)),  # the last of each order's three counts
        }

    def _bleu(self, references: list[list[str]]) -> "Metric":
        from sacrebleu.metrics.bleu import BLEU

        tokenize = _tokenizer_for(references) if self.tokenize == "auto" else self.tokenize
        try:
            return BLEU(lowercase=self.lowercase, tokenize=tokenize, force=True)
        except RuntimeError as error:
            raise ConfigError(
                f"metric=translation needs the tokenizer {tokenize} for BLEU, which is not installed. Run "
                f"`pip install 'sacrebleu[{tokenize[:2]}]'`, or set metric.translation.tokenize=char."
            ) from error


def _scored(run: Run) -> list[Record]:
    """In the dataset's order, with the turns that were never sent because an earlier one failed."""
    broken = {record.request.session for record in run.records if record.error is not None}
    lost = [Record(0, 0, request=turn) for turn in run.unsent if turn.session in broken]
    records = [record for record in (*run.records, *lost) if _references(record.request)]
    return sorted(records, key=lambda record: (record.request.session, record.request.turn))


def _references(request: Request) -> list[str]:
    references = [each.strip() for each in request.references or [request.reference or ""]]
    return references if any(references) else []


def _is_answered(record: Record) -> bool:
    return record.error is None and bool(record.choices)


def _tokenizer_for(references: list[list[str]]) -> str:
    text = "".join(each for own in references for each in own)
    han, kana, hangul, thai = (len(re.findall(script, text)) for script in (HAN, KANA, HANGUL, THAI_AND_KIN))
    notable = NOTABLE_SHARE * sum(map(str.isalpha, text))
    if hangul > notable:
        return "ko-mecab"
    if han + kana > notable:
        return "ja-mecab" if kana > NOTABLE_SHARE * (han + kana) else "zh"
    return "char" if thai > notable else "13a"
