"""Synthetic prompts of random lengths."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from inferlab import ConfigError, DatasetContext, Request, Session
from inferlab.plugins.datasets.images import SyntheticImage
from inferlab.plugins.datasets.options import MAX_COUNT, Count, Length
from inferlab.plugins.datasets.synthetic import key_of
from inferlab.plugins.datasets.text import SyntheticText

USUAL_COUNT = 32  # of prompts. Unless it is set, the framework raises it to what the load needs

Pixels = Annotated[int, Field(ge=8, le=8192)]


@dataclass(frozen=True)
class RandomDataset(SyntheticText):
    """Random tokens or real text, in the lengths that `vllm bench serve` draws from the same seed."""

    num_prompts: Count | None = field(default=None, metadata={"unset_means": USUAL_COUNT})
    """How many prompts, or sessions, to send. Null means 32, or more if the load needs more."""
    input_len: Length = 512
    """The mean number of tokens in a prompt, including the BOS token where the tokenizer adds one."""
    output_len: Count = 32
    """The mean number of tokens to ask for in an answer."""
    range_ratio: float | dict[str, float] = 0.0
    """How far lengths vary either side of their mean, as a share: a number, or `{input: 0.5, output: 0}`."""
    prefix_len: Length = 0
    """The number of tokens that all prompts start with and share, on top of `input_len`."""
    turns: Count = 1
    """The number of turns in a session. Each adds `input_len` new tokens to the history."""
    images: Annotated[int, Field(ge=0, le=256)] = 0
    """The number of synthetic images in each request. They need a client that sends conversations."""
    image_size: Pixels | tuple[Pixels, Pixels] = 512
    """The size of each image in pixels: the side of a square, or `[width,height]`."""

    def __post_init__(self) -> None:
        if self._ratios.keys() != {"input", "output"} or not all(0 <= r < 1 for r in self._ratios.values()):
            raise ConfigError(
                "dataset.range_ratio must be a number from 0 to below 1, or {input: ..., output: ...} with "
                f"two such numbers, not {self.range_ratio}"
            )
        if (self.num_prompts or 1) * self.turns > MAX_COUNT:
            raise ConfigError(f"dataset.num_prompts times dataset.turns must be at most {MAX_COUNT:,}")
        if self.input_len + self.prefix_len == 0:
            raise ConfigError("dataset.input_len must be at least 1 where there is no dataset.prefix_len")

    def with_num_prompts(self, count: int) -> "RandomDataset":
        return replace(self, num_prompts=count)

    def requests(self, context: DatasetContext) -> Iterator[Request | Session]:
        before, after = context.tokenizer.added_ids
        input_low, input_high = self._range(max(0, self.input_len - len(before) - len(after)), "input")
        output_low, output_high = (max(1, end) for end in self._range(self.output_len, "output"))
        if not (input_low or before or after or self.prefix_len):
            raise ConfigError(
                "a prompt could be empty. Raise dataset.input_len or lower dataset.range_ratio."
            )

        generator, count = np.random.default_rng(context.seed), self.num_prompts or USUAL_COUNT
        input_lens = generator.integers(input_low, input_high + 1, size=count).tolist()
        output_lens = generator.integers(output_low, output_high + 1, size=count).tolist()
        offsets = generator.integers(0, context.tokenizer.vocab_size, size=count).tolist()

        source = self.source(context)
        start = before + source.prefix(self.prefix_len)
        for index, length in enumerate(input_lens):
            # Offsets repeat, so the index is part of the key: no two prompts may be the same.
            prompt = source.prompt([index << 32 | offsets[index]], length, length, start, after)
            turns = [self._request(prompt, output_lens[index], f"{context.seed} {index} 0")]
            for turn in range(1, self.turns):
                added = max(1, int(generator.integers(*self._range(self.input_len, "input"), endpoint=True)))
                name = f"{context.seed} {index} {turn}"
                output_len = int(generator.integers(output_low, output_high, endpoint=True))
                request = self._request(source.prompt([key_of(name)], added, added), output_len, name)
                turns.append(replace(request, continues=True))
            yield Session(turns) if len(turns) > 1 else turns[0]

    def _request(self, prompt: Sequence[int], output_len: int, name: str) -> Request:
        size = self.image_size if isinstance(self.image_size, tuple) else (self.image_size, self.image_size)
        images = tuple(SyntheticImage(key_of(f"{name} {number}"), *size) for number in range(self.images))
        return Request(prompt, output_len, prefers_ignore_eos=True, images=images)

    @property
    def _ratios(self) -> dict[str, float]:
        ratio = self.range_ratio
        return ratio if isinstance(ratio, dict) else {"input": ratio, "output": ratio}

    def _range(self, mean: int, side: str) -> tuple[int, int]:
        return math.floor(mean * (1 - self._ratios[side])), math.ceil(mean * (1 + self._ratios[side]))
