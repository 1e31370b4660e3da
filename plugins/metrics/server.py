"""What the server says of itself."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

from inferlab import Handle, MetricSpec, Run
from inferlab.plugins.engines.prometheus import ACCEPTED, DRAFTS, OUTPUT_TOKENS, PREEMPTIONS
from inferlab.plugins.metrics.counters import growth

# Each metric, and the names of its counter: inferlab's, which follow vLLM's, then other servers'.
COUNTERS = {
    "server_requests": ("request_success", "num_requests"),
    "server_prompt_tokens": ("prompt_tokens",),
    "server_uncached_prompt_tokens": ("uncached_prompt_tokens",),
    "server_output_tokens": OUTPUT_TOKENS,
    "server_cache_queries": ("prefix_cache_queries",),
    "server_cache_hits": ("prefix_cache_hits", "cached_tokens"),
    "server_preemptions": PREEMPTIONS,
    "server_steps": ("steps", "n_decode"),
    "server_model_s": ("model_seconds",),
    "server_detokenize_s": ("detokenize_seconds",),
}


@dataclass(frozen=True)
class Server:
    """How much the server's Prometheus counters grew during the load."""

    headline: ClassVar[tuple[str, ...]] = (
        "server_cache_hit_share",
        "server_preemptions",
        "server_accept_length",
    )
    samples: ClassVar[bool] = True
    metric_specs: ClassVar[tuple[MetricSpec, ...]] = (
        *map(MetricSpec, [*COUNTERS, "server_cache_hit_share"]),
        MetricSpec("server_accept_length", "tokens", "higher", needs="a server that speculates"),
    )

    def watch(self, handle: Handle) -> AbstractContextManager[dict[str, float]]:
        return growth(handle)

    def measure(self, run: Run) -> dict[str, float]:
        numbers = server_metrics(run.watched, run.handle)
        if not numbers:
            who = "not every replica gives" if run.handle.replicas else "the server gives no"
            run.note(f"{who} known counters at /metrics, so there are no server figures")
        elif run.handle.speculates and "server_accept_length" not in numbers:
            run.note("the server speculates, but counted no draft at /metrics, so there is no accept length")
        return numbers


def server_metrics(grown: Mapping[str, float], handle: Handle) -> dict[str, float]:
    """The metrics of a fleet or of one server, from what `growth(handle)` gave."""
    numbers = {metric: grown[name] for metric, names in COUNTERS.items() for name in names if name in grown}
    if numbers and all(server.facts.get("server") == "sglang" for server in handle.servers):
        numbers.setdefault("server_cache_hits", 0)  # it lists no counter before the first hit
    # SGLang and llama.cpp look up every prompt token, and have no counter of their own for that.
    queries = numbers.get("server_cache_queries", grown.get("prompt_tokens"))
    if queries and "server_cache_hits" in numbers:
        numbers["server_cache_hit_share"] = numbers["server_cache_hits"] / queries
    if grown.get(DRAFTS) and ACCEPTED in grown:  # each check of a draft also gives a token of the model's own
        numbers["server_accept_length"] = 1 + grown[ACCEPTED] / grown[DRAFTS]
    return numbers
