"""What an engine has done and is doing, in Prometheus' text format."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from inferlab.engine.core.step_loop import StepLoop


@dataclass
class Totals:
    """The text side's counters."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    finished_jobs: int = 0
    detokenize_s: float = 0.0
    stop_checker_s: float = 0.0  # apart from detokenize_s, because the step loop's thread adds to it


@dataclass(frozen=True)
class Metrics:
    """A name that vLLM also has means the same here."""

    totals: Totals
    loop: StepLoop

    def text(self) -> str:
        return generate_latest(self).decode()

    def collect(self) -> Iterator[Metric]:
        totals, stats = self.totals, self.loop.stats
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens read", totals.prompt_tokens),
            ("generation_tokens", "Tokens answered, over all choices", totals.generated_tokens),
            ("request_success", "Prompts answered to the end", totals.finished_jobs),
            ("prefix_cache_queries", "Prompt tokens that could have been cached", totals.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens that came from the prefix cache", totals.cached_tokens),
            ("num_preemptions", "Times that a request gave up its pages", stats.preemptions),
            ("steps", "Model steps", stats.steps),
            ("decode_rows", "Samples and beams in the steps after a prompt's own", stats.decode_rows),
            ("model_seconds", "Time in model steps; on a GPU, by CUDA events", stats.model_s),
            (
                "detokenize_seconds",
                "Time spent turning ids into text",
                totals.detokenize_s + totals.stop_checker_s,
            ),
        ):
            if value is not None:
                yield CounterMetricFamily(f"inferlab:{name}", meaning, value=value)

        used = stats.total_pages - stats.free_pages - stats.cached_pages
        use = used / stats.total_pages if stats.total_pages else None  # the baseline has no pages
        for name, meaning, value in (
            ("num_requests_running", "Samples and beam searches being answered", stats.running),
            ("num_requests_waiting", "Prompts waiting for their turn", self.loop.waiting),
            ("kv_cache_usage_perc", "Share of pages in use, from 0 to 1", use),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"inferlab:{name}", meaning, value=value)

        pages = GaugeMetricFamily("inferlab:cache_pages", "Pages of the KV cache", labels=["state"])
        for state, count in (("free", stats.free_pages), ("cached", stats.cached_pages), ("used", used)):
            pages.add_metric([state], count)
        yield pages
