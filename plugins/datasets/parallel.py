"""Sentences and their translations, from text files that match line by line."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from inferlab import ConfigError, DatasetContext, InputFile, Request
from inferlab.plugins.datasets.options import Count, Overflow
from inferlab.plugins.datasets.overflow import fit_turns
from inferlab.plugins.datasets.prompts import USUAL_OUTPUT_LEN
from inferlab.plugins.datasets.questions import filled, template_fields
from inferlab.plugins.datasets.rows import Row, RowNotes
from inferlab.readers.files import NOT_TEXT, ReadError, open_file


@dataclass(frozen=True)
class ParallelDataset:
    """A text file with a source on each line, and another with its translation on the same line."""

    source_path: InputFile | None = None
    """The file with the texts to translate. It must be set."""
    reference_path: InputFile | list[InputFile] | None = None
    """The file with their translations, or a list of such files. It must be set."""
    template: str = "{source}"
    r"""Makes each prompt from its line, as in `translate English to German: {source}`."""
    num_prompts: Count | None = None
    """How many lines to send. Null sends all, and none is ever repeated."""
    output_len: Count | None = None
    """The most tokens that a translation may have. Null takes a token for each byte of the pair's longest
    line and 128 at least, or all the room in the context if answers are scored."""
    overflow: Overflow = "error"
    """Whether a prompt that is too long for the model is an `error`, is left out (`skip`), or loses its end
    (`truncate`)."""
    shuffle: bool = False
    """Whether to draw the lines by `seed`, in place of sending the first ones."""

    def __post_init__(self) -> None:
        if not (self.source_path and self._reference_paths and all(self._reference_paths)):
            raise ConfigError(
                "dataset=parallel needs two files: set dataset.source_path and dataset.reference_path"
            )
        if set(template_fields(self.template)) != {"source"}:
            raise ConfigError("dataset.template must hold {source}, and no other field. {{ is a brace.")

    def requests(self, context: DatasetContext) -> list[Request]:
        notes = RowNotes("line")
        pairs = list(self._pairs(notes))
        if self.shuffle:
            random.Random(context.seed).shuffle(pairs)
        fitted = (
            request
            for number, row in pairs
            for request in fit_turns(
                [self._request(number, row, context)], row, self.overflow, context, notes
            )
        )
        if not (requests := list(itertools.islice(fitted, self.num_prompts))):
            raise ConfigError(f"{self.source_path} holds no text{' that fits' * bool(pairs)}")
        notes.tell(context)
        if len(requests) < (self.num_prompts or 0):
            context.note(
                f"{self.source_path} holds only {len(requests)} of the {self.num_prompts} prompts asked for"
            )
        return requests

    def _pairs(self, notes: RowNotes) -> Iterator[tuple[int, Row]]:
        source_path, paths = str(self.source_path), self._reference_paths
        sources = _lines(source_path, "source_path")
        translations = [_lines(path, "reference_path") for path in paths]
        for path, lines in zip(paths, translations, strict=True):
            if len(lines) != len(sources):
                raise ConfigError(
                    f"{source_path} has {len(sources)} lines and {path} has {len(lines)}. Each line of "
                    "dataset.source_path needs its translation on the same line of dataset.reference_path."
                )
        for number, (source, *references) in enumerate(zip(sources, *translations, strict=True), 1):
            row = Row.of(source_path, f"line {number}", {"source": source, "references": references})
            if source and any(references):
                yield number, row
            elif source or any(references):
                empty, other = (paths[0], source_path) if source else (source_path, " or ".join(paths))
                raise ConfigError(
                    f"{empty}, line {number}: it is empty, and that of {other} is not, so the files may be "
                    "out of step. Fill the line in, or empty it in every file."
                )
            else:
                notes.add(row, "left out, as empty in every file")

    def _request(self, number: int, row: Row, context: DatasetContext) -> Request:
        references = row.given["references"]
        return Request(
            filled(self.template, row),
            self.output_len or _ample_length([row.given["source"], *references], context),
            output_len_is_default=self.output_len is None,
            id=number,
            reference=next(filter(None, references)),
            references=references,
            row=row.given,
        )

    @property
    def _reference_paths(self) -> list[str]:
        return [self.reference_path] if isinstance(self.reference_path, str) else self.reference_path or []


def _lines(path: str, option: str) -> list[str]:
    """Without the empty ones at the end. Quotes stay, as they are part of a sentence."""
    try:
        with open_file(path, whole=True, newline="") as file:
            if file.format == "parquet":
                raise ReadError(NOT_TEXT)
            text = file.start.rstrip()
    except ReadError as error:
        raise ConfigError(f"dataset.{option}: cannot read {path}: {error}") from error
    # Crawled sentences hold stray carriage returns and U+2028, which would put the files out of step.
    return [line.strip() for line in text.split("\n" if "\n" in text else "\r")] if text else []


def _ample_length(texts: list[str], context: DatasetContext) -> int:
    """A token is a byte at least, and mostly several, so this needs no tokenizer."""
    ample = max(USUAL_OUTPUT_LEN, *(len(text.encode()) for text in texts))
    if context.context_len is None or context.encoder_decoder:
        return ample
    return min(ample, max(1, context.context_len // 2))  # the other half is the source's
