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

    def chunk_at(self, place: int) -> int:
        return int(self.starts.searchsorted(place, "right")) - 1

    def parting(self, other: "Chunks", place: int) -> int:
        """Where two prompts that agree at a place cease to agree."""
        later = slice(self.chunk_at(place) + 1, min(len(self.keys), len(other.keys)))
        differ = (self.keys[later] != other.keys[later]) | (self.starts[later] != other.starts[later])
        first = later.start + int(differ.argmax()) if differ.any() else later.stop
        starts = (int(each.starts[first]) for each in (self, other) if first < len(each.starts))
        return min(self.length, other.length, *starts)


@dataclass(frozen=True, eq=False, slots=True)
class Passage:
    """Passages know each other by their numbers, as a chain of thousands could not be pickled."""

    number: int
    follows: int  # the number of the one before it in every prompt
    opener: Chunks  # the first prompt that had it
    start: int  # in that prompt
    tag: Sequence[int]
    origin: int  # the place in the corpus of what follows the tag
    held: tuple[range, ...]  # the places that it and those before it have taken

    def token_at(self, place: int, corpus: Corpus) -> int:
        offset = place - self.start - TAG_TOKENS
        return self.tag[offset] if offset < 0 else int(corpus.read(np.array(self.origin + offset)))


@dataclass(frozen=True, eq=False, slots=True)
class TextIds(LazyIds):
    """The recipe of a prompt: fixed ids, then each passage up to the next, then fixed ids again."""

    corpus: Corpus
    passages: Sequence[Passage]  # of the whole load
    last: Passage
    length: int
    before: Sequence[int]
    after: Sequence[int]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.int32]:
        own = [self.last]
        while own[-1].start:
            own.append(self.passages[own[-1].follows])
        table = np.array([(each.start, each.origin, *each.tag) for each in reversed(own)])
        starts, origins, tags = table[:, 0], table[:, 1], table[:, 2:]
        sizes = np.diff(starts, append=self.length)
        middle = self.corpus.read(np.repeat(origins - starts - TAG_TOKENS, sizes) + np.arange(self.length))
        rows, offsets = np.nonzero(np.arange(TAG_TOKENS) < sizes[:, None])
        middle[starts[rows] + offsets] = tags[rows, offsets]
        return np.concatenate([np.array(self.before, np.int32), middle, np.array(self.after, np.int32)])

    def __len__(self) -> int:
        return len(self.before) + self.length + len(self.after)


class TextSource:
    """Gives one load's prompts. The same calls in the same order give the same prompts."""

    def __init__(self, text: str, context: DatasetContext) -> None:
        self._corpus = Corpus(text, context.tokenizer, secret_of(context))
        self._words = common_tokens(context.tokenizer)
        self._draw = random.Random(secret_of(context))
        self._passages: list[Passage] = []
        # The passages that begin at a place in another, or in none, by their first chunk and its key.
        self._forks: dict[tuple[Passage | None, int], dict[tuple[int, int], Passage]] = {}
        # Where the latest prompt that turned into a passage ended. With it, a prompt that has grown
        # for a thousand turns finds its end in one step.
        self._latest: dict[Passage, Passage] = {}
        self._in_all: list[range] = []

    def prefix(self, length: int) -> list[int]:
        prefix = self.prompt([key_of("prefix")], length, length)
        self._in_all += prefix.last.held if isinstance(prefix, TextIds) else ()
        return list(prefix)

    def prompt(
        self,
        keys: Sequence[int],
        chunk_len: ChunkLen,
        length: int,
        before: Sequence[int] = (),
        after: Sequence[int] = (),
    ) -> Sequence[int]:
        chunks = Chunks(np.asarray(keys, np.uint64), chunk_starts(len(keys), chunk_len), length)
        passage, place, entered = None, 0, []
        while place < length:
            chunk = chunks.chunk_at(place)
            fork = self._forks.setdefault((passage, place), {})
            if (name := (chunk, keys[chunk])) not in fork:
                fork[name] = self._open(chunks, place, passage, fork)
            entered.append(fork[name])
            passage = self._latest.get(fork[name], fork[name])
            agreed = chunks.parting(passage.opener, place)
            while passage.start >= agreed:
                passage = self._passages[passage.follows]
            place = chunks.parting(passage.opener, passage.start)
        if passage is None:
            return [*before, *after]
        self._latest |= dict.fromkeys(entered, passage)
        return TextIds(self._corpus, self._passages, passage, length, before, after)

    def _open(
        self, opener: Chunks, start: int, earlier: Passage | None, siblings: dict[tuple[int, int], Passage]
    ) -> Passage:
        """It avoids the text that the prompt already holds, which a model and its drafts would copy."""
        words, tag = self._words, self._draw.choices(self._words, k=TAG_TOKENS)
        # Those that fork at one place take the words in turn, so that even their first tokens differ.
        rival = next(reversed(siblings.values()), earlier)
        if rival and (token := rival.token_at(start, self._corpus)) in words:
            tag[0] = words[words.index(token) - 1]
        follows, held = (earlier.number, earlier.held) if earlier else (0, ())
        places = self._corpus.take(max(0, opener.length - start - TAG_TOKENS), [*self._in_all, *held])
        passage = Passage(len(self._passages), follows, opener, start, tag, places.start, _with(held, places))
        self._passages.append(passage)
        return passage


def _with(held: tuple[range, ...], places: range) -> tuple[range, ...]:
    """Places that adjoin become one range, so a prompt that grows holds few."""
    if held and held[-1].stop == places.start:
        return *held[:-1], range(held[-1].start, places.stop)
    return *held, places
