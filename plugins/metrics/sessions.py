"""How sessions fared, and whether the prefix cache did what it could have."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

from inferlab import MetricSpec, Record, Request, Run
from inferlab.plugins.metrics.latency import ttft_s


@dataclass(frozen=True)
class Sessions:
    """Sessions' lengths, first tokens by turn, and the cache's hits beside the ideal. Chosen by itself."""

    headline: ClassVar[tuple[str, ...]] = (
        *("first_turn_mean_ttft_ms", "later_turns_mean_ttft_ms"),
        *("cache_hit_share", "ideal_cache_hit_share"),
    )
    metric_specs: ClassVar[tuple[MetricSpec, ...]] = (
        MetricSpec("first_turn_mean_ttft_ms", title="mean time to first token, first turns"),
        MetricSpec("later_turns_mean_ttft_ms", title="mean time to first token, later turns"),
        MetricSpec("sessions_completed", better="higher"),
        MetricSpec("turns_not_sent", better="lower", shown_with=("outgrown",)),
        *map(MetricSpec, ("cache_hit_share", "ideal_cache_hit_share", "mean_session_s")),
    )

    def suits_load(self, requests: Sequence[Request]) -> bool:
        return any(request.turn for request in requests)

    def measure(self, run: Run) -> dict[str, float]:
        sessions: dict[int, list[Record]] = defaultdict(list)
        for record in run.records:
            sessions[record.request.session].append(record)
        cut_short = {request.session for request in run.unsent}
        lengths_s = {
            number: max(r.finished_s for r in records) - min(r.sent_s for r in records)
            for number, records in sessions.items()
            if number not in cut_short and all(record.error is None for record in records)
        }
        in_window = run.window.completed
        begun = {record.request.session for record in in_window if not record.request.turn}
        ttfts_ms = [(r.request.turn, 1000 * ttft) for r in in_window if (ttft := ttft_s(r)) is not None]
        samples = {
            "mean_session_s": [length_s for number, length_s in lengths_s.items() if number in begun],
            "first_turn_mean_ttft_ms": [ms for turn, ms in ttfts_ms if not turn],
            "later_turns_mean_ttft_ms": [ms for turn, ms in ttfts_ms if turn],
        }
        counts = {"sessions_completed": len(lengths_s), "turns_not_sent": len(run.unsent)}
        return (
            counts | {name: fmean(values) for name, values in samples.items() if values} | _cache_shares(run)
        )


def with_known_hits(records: Sequence[Record]) -> Sequence[Record]:
    """Some servers give no count where it is 0. One that does state a 0 means nothing by giving none."""
    stated = [record for record in records if record.cached_tokens is not None]
    return records if stated and all(record.cached_tokens for record in stated) else stated


def _cache_shares(run: Run) -> dict[str, float]:
    records, shares = run.completed, {}
    if not all(record.prompt_tokens for record in records):
        return {}
    prompt_tokens = sum(record.prompt_tokens or 0 for record in records)
    if known := with_known_hits(records):
        cached_tokens = sum(record.cached_tokens or 0 for record in known)
        shares["cache_hit_share"] = cached_tokens / sum(record.prompt_tokens or 0 for record in known)
    else:
        run.note(
            "the server does not say how many tokens it reused, so there is no cache_hit_share. Try "
            "+metric=server"
        )
    if all(record.ideal_cached_tokens is not None for record in records):
        shares["ideal_cache_hit_share"] = sum(r.ideal_cached_tokens or 0 for r in records) / prompt_tokens
    else:
        run.note("the tokens of some prompts are not known, so there is no ideal_cache_hit_share")
    return shares
