"""Whether the built-in engine gives transformers' answers with real encoder-decoders, in float32.

python benchmarks/encoder_decoders.py SENTENCES.txt [translation|summaries|catalog ...]

The file has an English sentence on each line, such as NTREX's. The first 100 are translated at each width,
and each run of 20 lines is summarized. Our engine answers each source alone, and then all in one batch.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from inferlab.engine import LLM, EngineOptions, Output

TRANSLATORS, SUMMARIZER = ("google-t5/t5-small", "google/flan-t5-small"), "facebook/bart-large-cnn"
WIDTHS, SENTENCES, MAX_TOKENS = (1, 4, 16), 100, 128
ARTICLES, ARTICLE_LINES = 10, 20
REFERENCE_ROWS = 64  # that transformers decodes at once
CATALOG_ITEMS, QUERIES = 200, 5


@dataclass(frozen=True)
class Expected:
    ids: list[int]  # without EOS
    score: float | None


class Reference:
    def __init__(self, model: str) -> None:
        self.model = AutoModelForSeq2SeqLM.from_pretrained(model, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.eos = self.tokenizer.eos_token_id

    def generate(self, sources: list[str], at_once: int, **settings: Any) -> Iterator[Expected]:
        for start in range(0, len(sources), at_once):
            inputs = self.tokenizer(sources[start : start + at_once], return_tensors="pt", padding=True)
            found = self.model.generate(
                **inputs, return_dict_in_generate=True, output_scores=True, **settings
            )
            for row, ids in enumerate(found.sequences[:, 1:].tolist()):
                score = float(found.sequences_scores[row]) if "sequences_scores" in found else None
                yield Expected(self.without_eos(ids), score)

    def logprobs(self, source: list[int], answers: list[list[int]]) -> list[torch.Tensor]:
        """Of each answer's tokens."""
        start, longest = self.model.generation_config.decoder_start_token_id, max(map(len, answers))
        ids = torch.tensor([[start, *answer, *[start] * (longest - len(answer))] for answer in answers])
        logits = self.model(torch.tensor([source] * len(answers)), decoder_input_ids=ids[:, :-1]).logits
        rows = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        return [row[: len(answer)] for row, answer in zip(rows, answers, strict=True)]

    def gap(self, ours: Output, theirs: Expected) -> float:
        """Between two answers that differ: of their scores, or of the first tokens that differ if greedy."""
        if ours.score is not None and theirs.score is not None:
            return abs(ours.score - theirs.score)
        answers = [[*self.without_eos(ours.token_ids), self.eos], [*theirs.ids, self.eos]]
        place = next(place for place, (one, other) in enumerate(zip(*answers, strict=False)) if one != other)
        first, second = self.logprobs(ours.prompt_token_ids, answers)
        return abs(float(first[place] - second[place]))

    def without_eos(self, ids: list[int]) -> list[int]:
        return ids[: ids.index(self.eos)] if self.eos in ids else ids


def compare(
    name: str, llm: LLM, reference: Reference, sources: list[str], at_once: int, **settings: Any
) -> None:
    expected = list(reference.generate(sources, at_once, **settings))
    for way, batches in (("alone", [[source] for source in sources]), ("in one batch", [sources])):
        llm.reset_prefix_cache()
        outputs = [output for batch in batches for output in llm.generate(batch, **settings)]
        pairs = list(zip(outputs, expected, strict=True))
        gaps = [
            reference.gap(*pair) for pair in pairs if reference.without_eos(pair[0].token_ids) != pair[1].ids
        ]
        errors = [abs(ours.score - theirs.score) for ours, theirs in pairs if ours.score and theirs.score]
        scores = f", scores within {max(errors):.1e}" if errors else ""
        others = f"; the others' gaps: {', '.join(f'{gap:.1e}' for gap in gaps)}" if gaps else ""
        print(f"{name}, {way}: {len(pairs) - len(gaps)} of {len(pairs)} equal{scores}{others}", flush=True)


def engine(model: str) -> LLM:
    return LLM(model, EngineOptions(dtype="float32"))


def translation(lines: list[str]) -> None:
    sources = sorted((f"translate English to German: {line}" for line in lines[:SENTENCES]), key=len)
    for model in TRANSLATORS:
        with engine(model) as llm:
            reference = Reference(model)
            for width in WIDTHS:
                settings = {"num_beams": width, "max_new_tokens": MAX_TOKENS}
                compare(
                    f"{model}, width {width}",
                    llm,
                    reference,
                    sources,
                    min(REFERENCE_ROWS // width, 10),
                    **settings,
                )


def summaries(lines: list[str]) -> None:
    starts = range(0, ARTICLES * ARTICLE_LINES, ARTICLE_LINES)
    with engine(SUMMARIZER) as llm:
        articles = [" ".join(lines[start : start + ARTICLE_LINES]) for start in starts]
        compare(SUMMARIZER, llm, Reference(SUMMARIZER), articles, at_once=1)


def catalog(lines: list[str]) -> None:
    """The items are the sentences' first words, so many begin alike."""
    beginnings = (" ".join(line.split()[:count]) for line in lines for count in (1, 3))
    model = TRANSLATORS[1]
    reference = Reference(model)
    distinct = {tuple(reference.tokenizer(text).input_ids): text for text in beginnings}
    answers, items = list(map(list, distinct))[:CATALOG_ITEMS], list(distinct.values())[:CATALOG_ITEMS]
    with engine(model) as llm:
        for line in lines[:QUERIES]:
            query, width = f"What is this about? {line}", len(items)
            found = llm.generate(query, structured_outputs={"choice": items}, beam_width=width, n=width)
            sums = [float(one.sum()) for one in reference.logprobs(found[0].prompt_token_ids, answers)]
            ranked = sorted(range(width), key=lambda item: -sums[item])
            same = sum(output.item == item for output, item in zip(found, ranked, strict=True))
            error = max(abs((output.score or 0) - sums[output.item or 0]) for output in found)
            print(
                f"{model}, a catalog: {same} of {width} in their places, scores within {error:.1e}",
                flush=True,
            )


if __name__ == "__main__":
    checks = {check.__name__: check for check in (translation, summaries, catalog)}
    with torch.inference_mode():
        for name in sys.argv[2:] or checks:
            checks[name](Path(sys.argv[1]).read_text(encoding="utf-8").splitlines())
