"""Cuts prompts from real text, so that they share the prefixes that their keys say and no others.

A prompt reads on in one passage for as long as it has the keys of the prompt that opened the passage. Where
it parts from all earlier prompts, it opens its own. So the text breaks only where prompts fork, however
short their chunks are.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferlab import DatasetContext
from inferlab.plugins.datasets.corpus import Corpus, common_tokens
from inferlab.plugins.datasets.synthetic import ChunkLen, LazyIds, chunk_starts, key_of, secret_of

# A passage opens with so many random words. They keep it apart from any other, in this load or an earlier
# one, even where a small text must give both the same tokens.
TAG_TOKENS = 4


@dataclass(frozen=True, eq=False, slots=True)
class Chunks:
    """A prompt as its dataset gave it."""

    keys: NDArray[np.uint64]
    starts: NDArray[np.int64]
    length: int

    def parting(self, other: "Chunks", chunk: int) -> int:
        """Where two prompts that agree in a chunk cease to agree."""
        later = slice(chunk + 1, min(len(self.keys), len(other.keys)))
        differ = (self.keys[later] != other.keys[later]) | (self.starts[later] != other.starts[later])
        first = later.start + int(differ.argmax()) if differ.any() else later.stop
        starts = (int(each.starts[first]) for each in (self, other) if first < len(each.starts))
        return min(self.length, other.length, *starts)


@dataclass(frozen=True, eq=False, slots=True)
class Passage:
    opener: Chunks  # the first prompt that had it
    start: int  # in that prompt
    tag: Sequence[int]
    places: range  # in the corpus, of what follows the tag

    def tokens(self, corpus: Corpus, begin: int, end: int) -> NDArray[np.int32]:
        """Those between two places of the prompt."""
        tag = slice(begin - self.start, end - self.start)
        text = slice(max(0, tag.start - len(self.tag)), max(0, tag.stop - len(self.tag)))
        return np.concatenate([np.array(self.tag[tag], np.int32), corpus.read(self.places[text])])


@dataclass(frozen=True, eq=False, slots=True)
class TextIds(LazyIds):
    """The recipe of a prompt: fixed ids, then each passage up to the next, then fixed ids again."""

    corpus: Corpus
    passages: Sequence[Passage]
    length: int
    before: Sequence[int]
    after: Sequence[int]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.int32]:
        ends = [*(passage.start for passage in self.passages[1:]), self.length]
        parts = zip(self.passages, ends, strict=False)  # an empty prompt has no passage
        middle = (passage.tokens(self.corpus, passage.start, end) for passage, end in parts)
        return np.concatenate([np.array(self.before, np.int32), *middle, np.array(self.after, np.int32)])

    def __len__(self) -> int:
        return len(self.before) + self.length + len(self.after)


class TextSource:
    """Gives one load's prompts. The same calls in the same order give the same prompts."""

    def __init__(self, text: str, context: DatasetContext) -> None:
        self._corpus = Corpus(text, context.tokenizer, secret_of(context))
        self._words = common_tokens(context.tokenizer)
        self._draw = random.Random(secret_of(context))
        # The passages that begin at a place in another, or in none, by their first chunk and its key.
        self._forks: dict[tuple[Passage | None, int], dict[tuple[int, int], Passage]] = {}
        self._in_all: list[range] = []

    def prefix(self, length: int) -> list[int]:
        prefix = self.prompt([key_of("prefix")], length, length)
        self._in_all += (passage.places for passage in prefix.passages)
        return list(prefix)

    def prompt(
        self,
        keys: Sequence[int],
        chunk_len: ChunkLen,
        length: int,
        before: Sequence[int] = (),
        after: Sequence[int] = (),
    ) -> TextIds:
        chunks = Chunks(np.asarray(keys, np.uint64), chunk_starts(len(keys), chunk_len), length)
        passages: list[Passage] = []
        place = 0
        while place < length:
            chunk = int(chunks.starts.searchsorted(place, "right")) - 1
            fork = self._forks.setdefault((passages[-1] if passages else None, place), {})
            if (name := (chunk, keys[chunk])) not in fork:
                fork[name] = self._open(chunks, place, passages, fork)
            passages.append(fork[name])
            place = chunks.parting(fork[name].opener, chunk)
        return TextIds(self._corpus, passages, length, before, after)

    def _open(
        self, opener: Chunks, start: int, earlier: list[Passage], siblings: dict[tuple[int, int], Passage]
    ) -> Passage:
        """It avoids the text that the prompt already holds, which a model and its drafts would copy."""
        words, length = self._words, opener.length - start
        tag = self._draw.choices(words, k=min(TAG_TOKENS, length))
        # Those that fork at one place take the words in turn, so that even their first tokens differ.
        if siblings:
            rival = next(reversed(siblings.values())).tag[:1]
        else:
            rival = earlier[-1].tokens(self._corpus, start, start + 1).tolist() if earlier else []
        if rival and rival[0] in words:
            tag[0] = words[words.index(rival[0]) - 1]
        avoided = [*self._in_all, *(passage.places for passage in earlier)]
        return Passage(opener, start, tag, self._corpus.take(length - len(tag), avoided))
