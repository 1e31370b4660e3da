"""What a verdict is drawn from."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from inferlab.contracts.engines import Handle
from inferlab.contracts.records import Record
from inferlab.load.generator import Outcome
from inferlab.measure.machine import CoreUse
from inferlab.measure.planning import Workload


@dataclass(frozen=True)
class Evidence:
    workload: Workload  # what was asked for
    handle: Handle
    load: Outcome  # what came of it, with the records as the metrics saw them
    warmups: Outcome
    metric_names: Sequence[str]
    cores: CoreUse | None  # if the engine is on this machine
    sent_before: Set[tuple[int, int]] | None  # prompts that the cache may still hold; None if it began empty

    @cached_property
    def completed(self) -> list[Record]:
        return [record for record in self.load.records if record.error is None]

    @cached_property
    def lengths_are_estimates(self) -> bool:
        """Whether the server counts otherwise than a tokenizer that was not known to be its own."""
        differ = any(r.prompt_tokens not in (None, r.expected_prompt_tokens) for r in self.completed)
        counted = [prompt for prompt in self.load.prompts if prompt.tokens is not None]
        return differ and 2 * sum(prompt.is_estimate for prompt in counted) > len(counted)
