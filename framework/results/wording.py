"""Values, titles and ratios as people read them."""

import json
import math
import re
from typing import Any

from inferlab.contracts.metrics import MetricSpec
from inferlab.results.bootstrap import Gain
from inferlab.results.intervals import Ratio

ABSENT = "-"
ERROR_KEY = "~ is the expected error of a prediction: how far a measurement may lie from it, either way."
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A terminal would obey a control character, and an SVG file may hold none."""
    return _CONTROL.sub("?", text)


def show(value: Any) -> str:
    """A config's value as it is typed."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def title(spec: MetricSpec) -> str:
    """For an axis or a column: Mean latency (ms)."""
    return f"{heading(spec.title)} ({spec.unit})" if spec.unit else heading(spec.title)


def heading(text: str) -> str:
    """With a capital, unless its first word has its own spelling, as chrF has."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].islower() else text


def with_unit(number: str, spec: MetricSpec) -> str:
    return f"{number} {spec.unit}" if spec.unit and not spec.unit.startswith("0 to") else number


def figure(value: float | None, like: float | None = None) -> str:
    """A number to three significant digits or its whole part, or to as many places as `like` has."""
    if value is None:
        return ABSENT
    size = abs(like or value)
    if like is None and value == int(value):
        return f"{value:,.0f}"
    return f"{value:,.{min(6, max(0, 2 - math.floor(math.log10(size or 1))))}f}"


def with_error(number: str, share: float | None) -> str:
    """A predicted number with its expected error: 123 ~10%. A ± is only ever a confidence interval."""
    return f"{number} ~{'?' if share is None else percent(share)}"


def percent(share: float, *, signed: bool = False) -> str:
    places = 1 if 0 < abs(share) < 0.0995 or signed else 0
    number = f"{100 * share:{'+' * signed},.{places}f}"
    return f"{number if signed else number.removesuffix('.0')}%"


def gain_text(gain: Gain) -> str:
    low, high = gain.interval
    return f"{gain.value:+.2f} ({low:+.2f} to {high:+.2f})"


def ratio_text(gain: Ratio) -> str:
    if gain.interval is None:
        return f"{gain.value:.2f}x"
    low, high = gain.interval
    return f"{gain.value:.2f}x ({low:.2f} to {'>999' if high > 999 else f'{high:.2f}'})"
