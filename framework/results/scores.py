"""Metrics that are means over prompts, from the lines of requests.jsonl."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any

from inferlab.contracts.metrics import CONVENTIONS
from inferlab.contracts.records import Choice
from inferlab.contracts.requests import Chat, Request
from inferlab.results.files import Result

SCORES = "quality"  # the key of a line that holds them
WEIGHTS = "weights"  # and of the one that holds what it weighs in each mean, unless all weigh alike
FINGERPRINT, QUESTION = "fingerprint", "question"  # those of its prompt as it was sent, and of what it asks

Row = dict[str, Any]
PromptKey = tuple[str, int, int]  # its id, its turn, and how many before it had the same
ByPrompt = dict[PromptKey, float]


def stored_scores(rows: Iterable[Row], name: str) -> ByPrompt:
    """Weighted scores are moved so that their plain mean, and its error, are those of the weighted mean."""
    scored = {prompt: row for prompt, row in _keyed(rows) if name in row.get(SCORES, ())}
    scores = {prompt: row[SCORES][name] for prompt, row in scored.items()}
    weights = {prompt: row.get(WEIGHTS, {}).get(name, 1) for prompt, row in scored.items()}
    if len(set(weights.values())) < 2:
        return scores
    mean, usual = fmean(scores.values(), weights.values()), fmean(weights.values())
    return {prompt: mean + (score - mean) * weights[prompt] / usual for prompt, score in scores.items()}


def agreement(rows: Iterable[Row], baseline: Iterable[Row]) -> ByPrompt:
    """1 where the best answer is the baseline's, for the prompts that the baseline answered."""
    right = {prompt: answer for prompt, row in _keyed(baseline) if (answer := _best(row)) is not None}
    answers = {prompt: _best(row) for prompt, row in _keyed(rows) if prompt in right}
    if any(answer and right[p] and type(answer) is not type(right[p]) for p, answer in answers.items()):
        return {}  # ids cannot be held against text
    return {prompt: float(answer == right[prompt]) for prompt, answer in answers.items()}


def question_digest(request: Request, column: str | None) -> int:
    """The same for a file's row under any template, system prompt, cut, client or history."""
    if not isinstance(request.prompt, str | Chat):
        return zlib.crc32(repr(list(map(int, request.prompt))).encode())
    return zlib.crc32(ascii((request.row, column) if request.row else request.prompt).encode())


def why_no_agreement(result: Result, rows: list[Row], baseline: Result, right: list[Row]) -> str | None:
    """Answers are held against each other only if they are to the same questions."""
    theirs = dict(_keyed(right))
    pairs = [(row, theirs[prompt]) for prompt, row in _keyed(rows) if prompt in theirs]
    if not all(FINGERPRINT in row for pair in pairs for row in pair):
        if _were_drawn_alike(result, baseline):
            return None
        return "an earlier release stored nothing that shows its prompts to be the baseline's"
    other = sum(all(a.get(key) != b.get(key) for key in (QUESTION, FINGERPRINT)) for a, b in pairs)
    if not other:
        return None
    reason = f"{other} of {len(pairs)} prompts are not the baseline's"
    if result.environment.get("dataset_digest") != baseline.environment.get("dataset_digest"):
        return f"{reason}: the dataset or the seed differs"
    return (
        f"{reason}. Synthetic ones differ with the tokenizer, and each time where the server's cache cannot "
        "be emptied: use a file of prompts, in dataset.path"
    )


def mean_by_prompt(repeats: Iterable[Mapping[PromptKey, float]]) -> ByPrompt:
    values = defaultdict(list)
    for scores in repeats:
        for prompt, score in scores.items():
            values[prompt].append(score)
    return {prompt: fmean(each) for prompt, each in values.items()}


def _were_drawn_alike(*results: Result) -> bool:
    """By the configs alone. Only inferlab's own engine is known to have emptied its cache."""
    datasets = [result.config.get("dataset", {}) for result in results]
    if not any(dataset.get("plugin") in CONVENTIONS.synthetic_before_0_3 for dataset in datasets):
        return len({(dataset.get("path"), dataset.get("column")) for dataset in datasets}) == 1
    drawn = {(result.environment.get("dataset_digest"), result.config.get("model")) for result in results}
    return len(drawn) == 1 and all("backend" in result.environment.get("engine", ()) for result in results)


def _keyed(rows: Iterable[Row]) -> Iterator[tuple[PromptKey, Row]]:
    seen: Counter[tuple[str, int]] = Counter()
    for row in rows:
        key = str(row.get("id", row["index"])), row.get("turn", 0)
        yield (*key, seen[key]), row
        seen[key] += 1


def _best(row: Row) -> str | list[int] | None:
    """Its text without any reasoning, its ids or its item. None if it failed."""
    if row["error"] is not None or not row["outputs"]:
        return None
    best: str | list[int] = row["outputs"][0]
    if not best and isinstance(row.get("items"), list):  # an item may have no text
        return f"item {row['items'][0]}"
    return (Choice(best).answer or best).strip().casefold() if isinstance(best, str) else best
