"""Reads an engine's Prometheus counters before and after the load."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from inferlab import EngineError, Handle
from inferlab.plugins.engines.routes import call

PREFIX = re.compile(r"^(.*:|sglang_|vllm_)")  # a router may write the colon as an underscore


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
                    totals[PREFIX.sub("", sample.name).removesuffix("_total")] += sample.value
    except (EngineError, ValueError):
        return None
    return totals


def _page(handle: Handle) -> str:
    if handle.url is None:
        return str(handle.engine.metrics()) if hasattr(handle.engine, "metrics") else ""
    status, body = call("GET", f"{handle.url}/metrics", handle.headers)
    return body.decode() if status == 200 else ""
