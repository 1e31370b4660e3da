"""The prefix cache of a server that keeps whole sequences in slots, as llama.cpp does.

No two sequences share their tokens. A prompt takes an idle one over, and what they do not have in common is
lost. So conversations under one system prompt may wipe out each other's history.
"""

from dataclasses import dataclass

from inferlab.simulation.prefix_cache import BLOCK_TOKENS, NO_BLOCKS, Blocks

# The share of a sequence that a prompt must keep, to take it over. These are llama.cpp's.
KEPT_IN_A_SLOT, KEPT_ELSEWHERE = 0.5, 0.25
MOST_SEQUENCES = 1024  # each prompt is held against all of them


@dataclass(frozen=True, eq=False, slots=True)
class _Idle:
    blocks: Blocks
    added: int  # what the cache's `_added` was when it ended

    def is_kept_by(self, prompt: Blocks, share: float) -> bool:
        last = int(share * (len(self.blocks) - 1))
        return last < len(prompt) and self.blocks[last] == prompt[last]  # a hash covers all before it

    def shared_blocks(self, prompt: Blocks) -> int:
        length = min(len(self.blocks), len(prompt))
        return int((self.blocks[:length] == prompt[:length]).sum())


class SlotCache:
    def __init__(self) -> None:
        self.longest_memory = 0  # the most tokens that were added between a sequence's end and its next use
        self._idle: list[_Idle] = []  # the oldest first
        self._in_slots: list[_Idle] = []  # those that have ended since the last prompt came
        self._idle_tokens = self._added = 0

    def take(self, blocks: Blocks, most_tokens: int) -> int:
        """A prompt's cached tokens. A slot has no blocks, so on average it holds half a block more."""
        prompt = blocks[: most_tokens // BLOCK_TOKENS]
        nearest = max(
            self._in_slots, key=lambda each: each.shared_blocks(prompt), default=_Idle(NO_BLOCKS, 0)
        )
        self._in_slots.clear()
        shared = nearest.shared_blocks(prompt)
        if shared and nearest.is_kept_by(prompt, KEPT_IN_A_SLOT):
            self._take_over(nearest)
        elif others := [each for each in self._idle if each.is_kept_by(prompt, KEPT_ELSEWHERE)]:
            best = max(others, key=lambda each: (each.shared_blocks(prompt), -len(each.blocks)))
            if best.shared_blocks(prompt) > shared:
                shared = best.shared_blocks(prompt)
                self._take_over(best)
        return shared and min(shared * BLOCK_TOKENS + BLOCK_TOKENS // 2, most_tokens)

    def put(self, blocks: Blocks) -> None:
        if len(blocks):
            self._added += len(blocks) * BLOCK_TOKENS
            self._idle_tokens += len(blocks) * BLOCK_TOKENS
            self._idle.append(sequence := _Idle(blocks, self._added))
            self._in_slots.append(sequence)

    def shrink(self, most_idle_tokens: float, free_slots: int) -> None:
        """Each free slot keeps its sequence, however long that is."""
        while len(self._idle) > MOST_SEQUENCES or (
            self._idle_tokens > most_idle_tokens and len(self._idle) > max(0, free_slots)
        ):
            self._remove(self._idle[0])

    def _take_over(self, sequence: _Idle) -> None:
        self.longest_memory = max(self.longest_memory, self._added - sequence.added)
        self._remove(sequence)

    def _remove(self, sequence: _Idle) -> None:
        self._idle.remove(sequence)
        self._idle_tokens -= len(sequence.blocks) * BLOCK_TOKENS
        if sequence in self._in_slots:
            self._in_slots.remove(sequence)
