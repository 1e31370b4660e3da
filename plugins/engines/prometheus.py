"""Reads a server's page of Prometheus metrics, in vLLM's words whichever server wrote it."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from inferlab import Handle
from inferlab.plugins.engines import routes

ROUTE = "/metrics"
PROGRAM = r"\w+:|sglang_|vllm_|llamacpp_"  # a router may write the colon as an underscore
# vLLM and SGLang count every token of a prompt, and llama.cpp only those that it computed.
LLAMACPP_MEANINGS = {"prompt_tokens": "uncached_prompt_tokens", "prompt_tokens_cached": "cached_tokens"}
# SGLang repeats one scheduler's figures for each GPU that it spans. `dp_rank` tells schedulers apart.
RANKS = ("tp_rank", "pp_rank", "moe_ep_rank")

# The names of each figure: vLLM's and inferlab's, then those of SGLang, llama.cpp and older releases.
RUNNING = ("num_requests_running", "num_running_reqs", "requests_processing")
WAITING = ("num_requests_waiting", "num_queue_reqs", "requests_deferred")
# llama.cpp's former kv_cache_usage_ratio is not among them, as it counted what idle slots had cached.
KV_CACHE_USE = ("kv_cache_usage_perc", "token_usage", "gpu_cache_usage_perc")
PREEMPTIONS = ("num_preemptions", "num_retracted_requests")
OUTPUT_TOKENS = ("generation_tokens", "tokens_predicted")
DRAFTS, ACCEPTED = "spec_decode_num_drafts", "spec_decode_num_accepted_tokens"


@dataclass(frozen=True)
class Page:
    """A server's figures over all their labels, by names without `vllm:` or the like and `_total`."""

    programs: frozenset[str]  # the prefixes that were taken off, such as `vllm`
    counters: Mapping[str, float]
    gauges: Mapping[str, float]

    def first(self, names: tuple[str, ...]) -> float | None:
        """The figure that goes by one of these names."""
        figures = {**self.gauges, **self.counters}
        return next((figures[name] for name in names if name in figures), None)

    @property
    def may_show_requests(self) -> bool:
        """SGLang lists its gauges only once it has set them."""
        return self.first(RUNNING + WAITING) is not None or "sglang" in self.programs

    @property
    def shows_speculation(self) -> bool:
        """vLLM lists its drafts only if it speculates. The others list such figures at 0 if they do not."""
        is_listed = "vllm" in self.programs and DRAFTS in self.counters
        return is_listed or bool(self.counters.get(DRAFTS) or self.gauges.get("spec_accept_length"))


def read_page(server: Handle, timeout_s: float = routes.TIMEOUT_S) -> Page | None:
    """None if the server has no such page. Raises RouteHangs if it gave none in time."""
    if server.read_counters:
        return parse(server.read_counters())
    body = routes.fetch(server, "GET", ROUTE, timeout_s) if server.url else None
    return None if body is None else parse(body.decode(errors="replace"))


def parse(text: str) -> Page | None:
    """None if the text is not in Prometheus's format."""
    try:
        programs, parts = _parts(text)
    except ValueError:
        return None
    counters, gauges = {}, {}
    for name, values in parts.items():
        if name.endswith("_total"):
            counters[name.removesuffix("_total")] = sum(values.values())
        else:
            gauges[name] = fmean(values.values()) if name in KV_CACHE_USE else sum(values.values())
    if "llamacpp" in programs:
        counters = {LLAMACPP_MEANINGS.get(name, name): value for name, value in counters.items()}
    return Page(frozenset(programs), _implied(counters) | counters, gauges)


def _parts(text: str) -> tuple[set[str], dict[str, dict[object, float]]]:
    """The prefixes, and each figure's values for the labels that count different things."""
    from prometheus_client.parser import text_string_to_metric_families

    programs = set()
    parts: dict[str, dict[object, float]] = defaultdict(dict)
    for sample in (each for family in text_string_to_metric_families(text) for each in family.samples):
        if prefix := re.match(PROGRAM, sample.name):
            programs.add(prefix[0][:-1])
        name = sample.name[prefix.end() if prefix else 0 :]
        # A gauge of SGLang's has its total beside its parts for each priority, and the total is the largest.
        repeating = RANKS if name.endswith("_total") else (*RANKS, "priority")
        labels = frozenset(pair for pair in sample.labels.items() if pair[0] not in repeating)
        if math.isfinite(sample.value):
            parts[name][labels] = max(sample.value, parts[name].get(labels, -math.inf))
    return programs, parts


def _implied(counters: Mapping[str, float]) -> dict[str, float]:
    """The counters of vLLM's that follow from another server's."""
    implied = {}
    if {"uncached_prompt_tokens", "cached_tokens"} <= counters.keys():
        implied["prompt_tokens"] = counters["uncached_prompt_tokens"] + counters["cached_tokens"]
    if (calls := counters.get("spec_verify_calls")) and "generation_tokens" in counters:
        # An answer's first token had no verify call, which about makes up for those accepted past its end.
        implied |= {DRAFTS: calls, ACCEPTED: counters["generation_tokens"] - calls}
    return implied
