"""Figures that are means over prompts, from the lines of requests.jsonl."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any

SCORES = "quality"  # the key of a line that holds them
AGREEMENT = "agreement"

Row = dict[str, Any]
Prompt = tuple[str, int, int]  # its id, its turn, and how many before it had the same
ByPrompt = dict[Prompt, float]


def stored_scores(rows: Iterable[Row], name: str) -> ByPrompt:
    return {prompt: row[SCORES][name] for prompt, row in _keyed(rows) if name in row.get(SCORES, ())}


def agreement(rows: Iterable[Row], baseline: Iterable[Row]) -> ByPrompt:
    """1 where the best answer is the baseline's, for the prompts that the baseline answered."""
    right = {prompt: answer for prompt, row in _keyed(baseline) if (answer := _best(row)) is not None}
    answers = {prompt: _best(row) for prompt, row in _keyed(rows) if prompt in right}
    if any(answer and right[p] and type(answer) is not type(right[p]) for p, answer in answers.items()):
        return {}  # ids cannot be held against text
    return {prompt: float(answer == right[prompt]) for prompt, answer in answers.items()}


def mean_by_prompt(repeats: Iterable[Mapping[Prompt, float]]) -> ByPrompt:
    values = defaultdict(list)
    for scores in repeats:
        for prompt, score in scores.items():
            values[prompt].append(score)
    return {prompt: fmean(each) for prompt, each in values.items()}


def _keyed(rows: Iterable[Row]) -> Iterator[tuple[Prompt, Row]]:
    seen: Counter[tuple[str, int]] = Counter()
    for row in rows:
        key = str(row.get("id", row["index"])), row.get("turn", 0)
        yield (*key, seen[key]), row
        seen[key] += 1


def _best(row: Row) -> str | list[int] | None:
    """Its text, ids or item. None if it failed."""
    if row["error"] is not None or not row["outputs"]:
        return None
    best: str | list[int] = row["outputs"][0]
    if not best and isinstance(row.get("items"), list):  # an item may have no text
        return f"item {row['items'][0]}"
    return best.strip().casefold() if isinstance(best, str) else best
