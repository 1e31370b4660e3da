"""Figures as people read them, and metrics and keys in words, with their units."""

import math
import re

from inferlab.results.intervals import Ratio

ABSENT = "-"
STATISTICS = {"mean": "mean", "median": "median", "std": "spread of"}
TIMES = {
    "e2el": "latency",
    "ttft": "time to first token",
    "ttfo": "time to first answer token",
    "tpot": "time per output token",
    "itl": "time between tokens",
    "wait": "wait before sending",
}
SHARE = "0 to 1"
TOKENS_PER_USER = "tokens_per_s_per_user"  # no metric: a chart works it out from mean_tpot_ms
WORDS = {
    TOKENS_PER_USER: ("speed for each user", "tokens/s"),
    "request_throughput": ("throughput", "requests/s"),
    "output_throughput": ("output throughput", "tokens/s"),
    "total_token_throughput": ("input and output throughput", "tokens/s"),
    "item_throughput": ("item throughput", "items/s"),
    "request_goodput": ("goodput", "requests/s"),
    "goodput_share": ("share of requests in time", SHARE),
    "error_share": ("share of requests that failed", SHARE),
    "duration": ("duration", "s"),
    "prompt_tokens": ("prompt length", "tokens"),
    "exact_match": ("exact match", SHARE),
    "contains": ("share of answers with the reference", SHARE),
    "final_answer": ("share of right final answers", SHARE),
    "chrf": ("chrF", "0 to 100"),
    "mrr": ("mean reciprocal rank", SHARE),
    "agreement": ("agreement with the baseline", SHARE),
    "usd_per_1k_requests": ("cost per 1,000 requests", "USD"),
    "usd_per_million_output_tokens": ("cost per million output tokens", "USD"),
    "first_turn_mean_ttft_ms": ("mean time to first token, first turns", "ms"),
    "later_turns_mean_ttft_ms": ("mean time to first token, later turns", "ms"),
    "efficiency": ("share of the hardware's limit", SHARE),
    "load.rate": ("arrival rate", "per s"),
    "load.concurrency": ("concurrency", "at once"),
    "dataset.input_len": ("prompt length", "tokens"),
    "dataset.output_len": ("output length", "tokens"),
    "dataset.num_prompts": ("prompts", ""),
    "request.n": ("samples for each prompt", ""),
    "request.truncate_prompt_tokens": ("prompt limit", "tokens"),
}
UNIT_OF_ENDING = {"ms": "ms", "s": "s", "mb": "MB", "gb": "GB", "j": "J", "w": "W"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A terminal would obey a control character, and an SVG file may hold none."""
    return _CONTROL.sub("?", text)


def title(name: str) -> str:
    """For an axis or a column: Mean latency (ms)."""
    text, unit = _described(name)
    return f"{heading(text)} ({unit})" if unit else heading(text)


def heading(text: str) -> str:
    """With a capital, unless its first word has its own spelling, as chrF has."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].islower() else text


def words(name: str) -> str:
    """For a sentence: mean latency."""
    return _described(name)[0]


def with_unit(number: str, name: str) -> str:
    unit = _described(name)[1]
    return f"{number} {unit}" if unit and not unit.startswith("0 to") else number


def figure(value: float | None, like: float | None = None) -> str:
    """A number to three significant digits or its whole part, or to as many places as `like` has."""
    if value is None:
        return ABSENT
    size = abs(like or value)
    if like is None and value == int(value):
        return f"{value:,.0f}"
    return f"{value:,.{min(6, max(0, 2 - math.floor(math.log10(size or 1))))}f}"


def ratio_text(gain: Ratio) -> str:
    if gain.interval is None:
        return f"{gain.value:.2f}x"
    low, high = gain.interval
    return f"{gain.value:.2f}x ({low:.2f} to {'>999' if high > 999 else f'{high:.2f}'})"


def _described(name: str) -> tuple[str, str]:
    if name in WORDS:
        return WORDS[name]
    if match := re.fullmatch(rf"(mean|median|std|p[\d.]+)_({'|'.join(TIMES)})_ms", name):
        return f"{STATISTICS.get(match[1], match[1])} {TIMES[match[2]]}", "ms"
    if match := re.fullmatch(r"(recall|ndcg)_at_(\d+)", name):
        return f"{match[1].replace('ndcg', 'nDCG')} at {match[2]}", SHARE
    parts = [part.upper() if part in ("cpu", "gpu") else part for part in name.rpartition(".")[2].split("_")]
    if len(parts) > 1 and parts[-1] in UNIT_OF_ENDING and parts[-2] != "per":
        return " ".join(parts[:-1]), UNIT_OF_ENDING[parts[-1]]
    return " ".join(parts), SHARE if parts[-1] == "share" else ""
