"""Reads the counts of an answer's `usage`, however its provider spells them."""

from typing import Any

from inferlab import Record

# Each may stand in `prompt_tokens_details` or beside it.
READ_FROM_CACHE = ("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
WRITTEN_TO_CACHE = ("cache_write_tokens", "cache_creation_input_tokens", "cache_creation_tokens")


def read_usage(usage: dict[str, Any], sent_s: float, finished_s: float) -> Record:
    """A record without its choices yet. Its prompt's count includes what the cache gave and took."""
    prompt, output, total = (_count(usage, f"{name}_tokens") for name in ("prompt", "completion", "total"))
    # OpenAI's place for it, then SGLang's.
    reasoning = _count(usage.get("completion_tokens_details") or usage, "reasoning_tokens")
    cached, written = _of_cache(usage, READ_FROM_CACHE), _of_cache(usage, WRITTEN_TO_CACHE)
    if prompt is not None and (in_cache := (cached or 0) + (written or 0)):
        # Anthropic counts them apart from the prompt, and some gateways pass that on.
        may_be_apart = "cache_read_input_tokens" in usage or "cache_creation_input_tokens" in usage
        if may_be_apart and (in_cache > prompt or total == prompt + in_cache + (output or 0)):
            prompt += in_cache
    if prompt and total and output is not None and (apart := total - prompt - output) > 0:
        output, reasoning = output + apart, reasoning or apart  # Gemini and xAI have it in the total alone
    return Record(
        sent_s,
        finished_s,
        prompt_tokens=prompt,
        cached_tokens=cached,
        cache_write_tokens=written,
        output_tokens=output,
        reasoning_tokens=reasoning,
    )


def _of_cache(usage: dict[str, Any], names: tuple[str, ...]) -> int | None:
    """A gateway may give one count under two names, or leave one of them at 0."""
    places = usage, usage.get("prompt_tokens_details") or {}
    counts = (_count(place, name) for place in places for name in names)
    return max((count for count in counts if count is not None), default=None)


def _count(usage: dict[str, Any], name: str) -> int | None:
    return None if usage.get(name) is None else int(usage[name])
