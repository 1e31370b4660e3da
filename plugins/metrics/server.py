"""What the server says of itself."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

from inferlab import Handle, MetricSpec, Run
from inferlab.plugins.metrics.counters import growth

# Each metric, and the names of its counter: inferlab's, which follow vLLM's, then other servers'.
COUNTERS = {
    "server_prompt_tokens": ("prompt_tokens",),
    "server_uncached_prompt_tokens": ("uncached_prompt_tokens",),
    "server_output_tokens": ("generation_tokens", "tokens_predicted"),
    "server_cache_queries": ("prefix_cache_queries",),
    "server_cache_hits": ("prefix_cache_hits", "cached_tokens"),
    "server_preemptions": ("num_preemptions", "num_retracted_requests"),
    "server_steps": ("steps", "n_decode"),
    "server_model_s": ("model_seconds",),
    "server_detokenize_s": ("detokenize_seconds",),
}


@dataclass(frozen=True)
class Server:
    """How much the server's Prometheus counters grew during the load."""

    headline: ClassVar[tuple[str, ...]] = ("server_cache_hit_share", "server_preemptions")
    samples: ClassVar[bool] = True
    metric_specs: ClassVar[tuple[MetricSpec, ...]] = tuple(map(MetricSpec, [*COUNTERS, headline[0]]))

    def watch(self, handle: Handle) -> AbstractContextManager[dict[str, float]]:
        return growth(handle)

    def measure(self, run: Run) -> dict[str, float]:
        grown = run.watched
        numbers = {
            metric: grown[name] for metric, names in COUNTERS.items() for name in names if name in grown
        }
        if not numbers:
            run.note("the server gives no known counters at /metrics, so there are no server figures")
        if run.handle.facts.get("server") == "sglang" and numbers:
            numbers.setdefault("server_cache_hits", 0)  # it lists no counter before the first hit
        # SGLang and llama.cpp look up every prompt token, and have no counter of their own for that.
        queries = numbers.get("server_cache_queries", grown.get("prompt_tokens"))
        if queries and "server_cache_hits" in numbers:
            numbers["server_cache_hit_share"] = numbers["server_cache_hits"] / queries
        return numbers
