"""How a fleet's requests and cache hits fell on its replicas."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar

from inferlab import Handle, MetricSpec, Request, Run
from inferlab.plugins.metrics.counters import growth
from inferlab.plugins.metrics.server import server_metrics
from inferlab.plugins.metrics.sessions import with_known_hits

COUNTED = ("server_requests", "server_prompt_tokens", "server_cache_hits")  # in the order of Served


@dataclass(frozen=True)
class Served:
    """What one replica did. None is not known."""

    requests: float | None
    prompt_tokens: float | None
    cached_tokens: float | None


@dataclass(frozen=True)
class Replicas:
    """Each replica's requests and cache hits, as in `replica_0_request_share`. Chosen by itself."""

    headline: ClassVar[tuple[str, ...]] = ("busiest_replica_load", "fleet_cache_hit_share")
    metric_specs: ClassVar[tuple[MetricSpec, ...]] = (
        MetricSpec("busiest_replica_load", "even shares", "lower", "requests of the busiest replica"),
        MetricSpec("fleet_cache_hit_share", title="cache hit share of all replicas"),
    )

    def suits_engine(self, handle: Handle) -> bool:
        return len(handle.replicas) > 1

    def expected_names(self, requests: Sequence[Request]) -> list[str]:
        return list(self.headline)

    def headline_for(self, run: Run) -> Sequence[str]:
        """The sessions' own metrics show the cache's hits, if the answers count them."""
        has_column = any(record.request.turn and record.cached_tokens is not None for record in run.completed)
        return self.headline[:1] if has_column else self.headline

    @contextmanager
    def watch(self, handle: Handle) -> Iterator[list[Mapping[str, float]]]:
        with ExitStack() as stack:
            yield [stack.enter_context(growth(replica)) for replica in handle.servers]

    def measure(self, run: Run) -> dict[str, float]:
        replicas = _served(run)
        numbers = _request_shares(replicas) | _cache_shares(replicas)
        if "busiest_replica_load" not in numbers:
            run.note("the replicas count no requests at /metrics, so their shares are not known")
        return numbers


def _served(run: Run) -> list[Served]:
    """By the answers, which are of this load alone. Where they do not tell, by the replicas' counters."""
    counted = map(server_metrics, run.watched, run.handle.servers)
    by_counters = [Served(*map(each.get, COUNTED)) for each in counted]
    if run.handle.router or not run.handle.replicas:
        return by_counters
    sent, completed = Counter(record.replica for record in run.records), run.completed
    if len(with_known_hits(completed)) < len(completed):
        return [replace(each, requests=sent[number]) for number, each in enumerate(by_counters)]
    prompt_tokens, cached_tokens = Counter[int | None](), Counter[int | None]()
    for record in completed:
        prompt_tokens[record.replica] += record.prompt_tokens or 0
        cached_tokens[record.replica] += record.cached_tokens or 0
    return [Served(sent[n], prompt_tokens[n], cached_tokens[n]) for n in range(len(by_counters))]


def _request_shares(replicas: list[Served]) -> dict[str, float]:
    counts = [each.requests for each in replicas if each.requests is not None]
    if len(counts) < len(replicas) or not (total := sum(counts)):
        return {}
    numbers = {"busiest_replica_load": max(counts) * len(counts) / total}
    for number, count in enumerate(counts):
        numbers |= {f"replica_{number}_requests": count, f"replica_{number}_request_share": count / total}
    return numbers


def _cache_shares(replicas: list[Served]) -> dict[str, float]:
    numbers, prompt_tokens, cached_tokens = {}, 0.0, 0.0
    for number, each in enumerate(replicas):
        if each.prompt_tokens is None or each.cached_tokens is None:
            return {}
        prompt_tokens, cached_tokens = prompt_tokens + each.prompt_tokens, cached_tokens + each.cached_tokens
        numbers[f"replica_{number}_cached_tokens"] = each.cached_tokens
        if each.prompt_tokens:
            numbers[f"replica_{number}_cache_hit_share"] = each.cached_tokens / each.prompt_tokens
    return numbers | ({"fleet_cache_hit_share": cached_tokens / prompt_tokens} if prompt_tokens else {})
