"""Prompts of random tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inferlab import ConfigError, DatasetContext, Request
from inferlab.plugins.datasets.limits import Count, Length
from inferlab.plugins.datasets.made_up import MadeUpIds, TokenSource, key_of


@dataclass(frozen=True)
class RandomDataset:
    """Random tokens, in the lengths that `vllm bench serve` draws from the same seed."""

    num_prompts: Count = 32
    input_len: Length = 512
    output_len: Count = 32
    range_ratio: float | dict[str, float] = 0.0
    prefix_len: Length = 0  # tokens that every prompt starts with, on top of input_len

    def __post_init__(self) -> None:
        if self._ratios.keys() != {"input", "output"} or not all(0 <= r < 1 for r in self._ratios.values()):
            raise ConfigError(
                "dataset.range_ratio must be a number from 0 to below 1, or {input: ..., output: ...} with "
                f"two such numbers, not {self.range_ratio}"
            )
        if self.input_len + self.prefix_len == 0:
            raise ConfigError("dataset.input_len must be at least 1 where there is no dataset.prefix_len")

    def requests(self, context: DatasetContext) -> Iterator[Request]:
        before, after = context.tokenizer.added_ids
        input_low, input_high = self._range(max(0, self.input_len - len(before) - len(after)), "input")
        output_low, output_high = (max(1, end) for end in self._range(self.output_len, "output"))
        if not (input_low or before or after or self.prefix_len):
            raise ConfigError(
                "a prompt could be empty. Raise dataset.input_len or lower dataset.range_ratio."
            )

        generator = np.random.default_rng(context.seed)
        input_lens = generator.integers(input_low, input_high + 1, size=self.num_prompts).tolist()
        output_lens = generator.integers(output_low, output_high + 1, size=self.num_prompts).tolist()
        offsets = generator.integers(0, context.tokenizer.vocab_size, size=self.num_prompts).tolist()

        source = TokenSource.of(context)
        start = before + source.tokens([key_of("prefix")], self.prefix_len, self.prefix_len).tolist()
        for index, length in enumerate(input_lens):
            # Offsets repeat, so the index is part of the key: no two prompts may be the same.
            prompt = MadeUpIds(source, [index << 32 | offsets[index]], length, length, start, after)
            yield Request(prompt, output_lens[index], prefers_ignore_eos=True)

    @property
    def _ratios(self) -> dict[str, float]:
        ratio = self.range_ratio
        return ratio if isinstance(ratio, dict) else {"input": ratio, "output": ratio}

    def _range(self, mean: int, side: str) -> tuple[int, int]:
        return math.floor(mean * (1 - self._ratios[side])), math.ceil(mean * (1 + self._ratios[side]))
