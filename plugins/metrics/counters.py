"""Reads an engine's Prometheus counters before and after the load."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from inferlab import EngineError, Handle
from inferlab.plugins.engines.routes import call

PREFIX = re.compile(r"^(.*:|sglang_|vllm_|llamacpp_)")  # a router may write the colon as an underscore
# vLLM and SGLang count every token of a prompt, and llama.cpp only those that it computed.
LLAMACPP_MEANINGS = {"prompt_tokens": "uncached_prompt_tokens", "prompt_tokens_cached": "cached_tokens"}


@contextmanager
def growth(handle: Handle) -> Iterator[dict[str, float]]:
    """Yield a dict that, after the block, says how much each counter grew. Empty if there are none."""
    grown: dict[str, float] = {}
    before = _counters(handle)
    yield grown
    if before is not None:
        grown |= {name: value - before.get(name, 0.0) for name, value in (_counters(handle) or {}).items()}


def _counters(handle: Handle) -> dict[str, float] | None:
    """Counters by name, without `vllm:` or the like and `_total`, added up over their labels."""
    from prometheus_client.parser import text_string_to_metric_families

    totals: dict[str, float] = defaultdict(float)
    try:
        for family in text_string_to_metric_families(_page(handle)):
            for sample in family.samples:
                if sample.name.endswith("_total"):
                    totals[_name(sample.name.removesuffix("_total"))] += sample.value
    except (EngineError, ValueError):
        return None
    if {"uncached_prompt_tokens", "cached_tokens"} <= totals.keys():
        totals.setdefault("prompt_tokens", totals["uncached_prompt_tokens"] + totals["cached_tokens"])
    return totals


def _name(counter: str) -> str:
    name = PREFIX.sub("", counter)
    return LLAMACPP_MEANINGS.get(name, name) if counter.startswith("llamacpp") else name


def _page(handle: Handle) -> str:
    if handle.read_counters or handle.url is None:
        return handle.read_counters() if handle.read_counters else ""
    status, body = call("GET", f"{handle.url}/metrics", handle.headers)
    return body.decode() if status == 200 else ""
