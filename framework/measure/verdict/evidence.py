"""A load that has been sent and scored: all that its verdict is drawn from."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property

from inferlab.contracts.findings import Finding
from inferlab.contracts.records import Record
from inferlab.contracts.run import Run
from inferlab.load.plan import Outcome
from inferlab.measure.machine import CoreUse
from inferlab.measure.metering import Scored
from inferlab.measure.planning import Workload
from inferlab.measure.preparing import Expected


@dataclass(frozen=True)
class Evidence:
    workload: Workload  # what was asked for
    run: Run  # what came of it, as the metrics saw it
    load: Outcome
    scored: Scored
    found: list[Finding]  # while the load was planned, sent and scored
    cores: CoreUse | None  # if the engine is on this machine
    sent_before: Set[tuple[int, int]] | None  # prompts that the cache may still hold; None if it began empty
    is_trial: bool  # of a capacity search, for which load.duration_s is only a budget

    @cached_property
    def completed(self) -> list[Record]:
        return self.run.completed

    @cached_property
    def measured(self) -> list[Record]:
        """The completed requests of the window, which the latencies are of."""
        return self.run.window.completed

    @cached_property
    def first_turns(self) -> list[Record]:
        """They arrive as the load says. Later ones wait for their answers."""
        return [record for record in self.run.records if record.request.turn == 0]

    @property
    def prompts(self) -> Mapping[int, Expected]:
        """By a record's index."""
        return self.load.summaries

    @cached_property
    def lengths_are_estimates(self) -> bool:
        """Whether the server counts otherwise than a tokenizer that was not known to be its own."""
        differ = any(r.prompt_tokens not in (None, r.expected_prompt_tokens) for r in self.completed)
        counted = [prompt for prompt in self.prompts.values() if prompt.tokens is not None]
        return differ and 2 * sum(prompt.is_estimate for prompt in counted) > len(counted)
