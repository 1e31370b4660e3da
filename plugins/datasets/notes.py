"""Gathers what a dataset must say of many rows into one note."""

from collections import Counter

from inferlab import DatasetContext
from inferlab.plugins.datasets.rows import Row

UNKNOWN_CONTEXT = (
    "dataset.overflow had no effect on some rows: it needs the model's context (engine.max_model_len) and, "
    "for text, a tokenizer, and it leaves the cutting to request.truncate_prompt_tokens where that is set"
)


class RowNotes:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    def add(self, row: Row, what: str) -> None:
        self._counts[what] += 1
        self._firsts.setdefault(what, row.place)

    def tell(self, context: DatasetContext) -> None:
        for what, count in self._counts.items():
            context.note(f"{count} row{'s' * (count > 1)}, from {self._firsts[what]} on: {what}")
