"""A rough idea of a server's speed, from the loads so far. The next load is sized by it."""

from collections import defaultdict
from statistics import median

import numpy as np

from inferlab.probe.observations import Observations

PAST_THE_LONGEST = 1.3  # a longer prompt takes longer by this power of its length


class Pace:
    def __init__(self, seen: Observations) -> None:
        self.tokens_per_step = seen.tokens_per_step
        waits_s = defaultdict(list)
        for each in (each for load in seen.of("alone") for each in load.served):
            waits_s[round(each.prompt_tokens / seen.tokens_per_word)].append(each.first_s - each.sent_s)
        self._lengths = sorted(waits_s)
        self._waits_s = np.maximum.accumulate([median(waits_s[length]) for length in self._lengths])

        self.steps_s: dict[int, float] = {}  # with short prompts, by the most sequences that a load reached
        self.max_num_seqs: int | None = None
        for load in seen.of("alone", "users"):
            timeline = seen.timeline(load)
            batches, steps_s = timeline.batches, timeline.ends_s - timeline.begins_s
            if len(batches):
                self.steps_s.setdefault(
                    int(batches.max()), median(steps_s[batches >= 0.9 * batches.max()].tolist())
                )
            if load.stage == "users" and (plateau := timeline.plateau()):
                self.max_num_seqs = self.max_num_seqs or plateau.sequences
        self.steps_s = dict(sorted(self.steps_s.items()))

        # Whether a burst's prompts began one in each step, however short they were.
        gaps_s = [
            gap
            for load in seen.of("users")
            for gap in np.diff(sorted(s.first_s for s in load.served)).tolist()
        ]
        self.takes_one_prompt = (
            self.max_num_seqs != 1 and bool(gaps_s) and median(gaps_s) > self.step_s(1) / 2
        )

        # Of other sequences, while a prompt is computed in chunks.
        self.steps_per_prompt_token: float | None = None
        for load in seen.of("beside")[:1]:
            longest = max(load.served, key=lambda each: each.prompt_tokens)
            steps = seen.timeline(load).steps_during(longest)
            self.steps_per_prompt_token = (steps.stop - steps.start) / longest.prompt_tokens

    @property
    def most_users(self) -> int:
        return max(self.steps_s)

    @property
    def longest_prompt(self) -> int:
        return self._lengths[-1]

    def wait_s(self, prompt_tokens: float) -> float:
        """For the first token of a request that is alone."""
        beyond: float = max(1.0, prompt_tokens / self.longest_prompt) ** PAST_THE_LONGEST
        return float(np.interp(prompt_tokens, self._lengths, self._waits_s)) * beyond

    def prefill_s(self, prompt_tokens: float) -> float:
        """What a prompt adds to a step that runs anyway."""
        cheapest_s = min(self._waits_s / self._lengths)
        return max(self.wait_s(prompt_tokens) - float(self._waits_s[0]), float(cheapest_s * prompt_tokens))

    def prompt_for(self, seconds: float) -> int:
        """The length of one that takes so long, and is no longer than those that were tried."""
        lengths = np.geomspace(1, self.longest_prompt, 200)
        return round(max((length for length in lengths if self.prefill_s(length) <= seconds), default=1))

    def step_s(self, batch: float) -> float:
        """Past the largest batch so far, it rises as it last did, and by a little at least."""
        batches, steps_s = list(self.steps_s), list(self.steps_s.values())
        if batch <= batches[-1]:
            return float(np.interp(batch, batches, steps_s))
        rise_s = (steps_s[-1] - steps_s[-2]) / (batches[-1] - batches[-2]) if len(batches) > 1 else 0
        return steps_s[-1] + (batch - batches[-1]) * max(rise_s, 0.1 * steps_s[-1] / batches[-1])
