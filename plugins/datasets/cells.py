"""Reads counts and times as people and spreadsheets write them, and refuses what could mean two things."""

import json
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from dateutil import parser

from inferlab.plugins.datasets.limits import MAX_COUNT
from inferlab.plugins.datasets.rows import Row

GROUPED_BY_COMMAS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
GROUPED_BY_POINTS = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?")
TWO_READINGS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
DAY_AND_MONTH = re.compile(r"(\d\d?)([/.-]) ?(\d\d?)[/.-] ?\d\d")
CLOCK_TIME = re.compile(r"\d:\d\d")


def read_count(row: Row, name: str, least: int = 1) -> int:
    value = row.get(name)
    number = _number(row, name, value, whole=True)
    if number is None or number % 1 or not least <= number <= MAX_COUNT:
        raise row.error(name, f"it must be a whole number from {least} to {MAX_COUNT:,}, not {shown(value)}")
    return int(number)


def read_duration(row: Row, name: str) -> float | None:
    """In the file's own unit. None if the row has none."""
    if (value := row.get(name)) is None:
        return None
    if (number := _number(row, name, value)) is None or number < 0:
        raise row.error(name, f"it must be a number of 0 or more, not {shown(value)}")
    return number


def read_id(row: Row, name: str) -> str | int | None:
    value = row.get(name)
    if isinstance(value, list | dict | bool):
        raise row.error(name, f"it must be a text or a number, not {shown(value)}")
    # A table's column of whole numbers becomes one of floats where it has gaps.
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    if value is None or (isinstance(value, int) and abs(value) < 2**63):
        return value
    return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())


def read_times(rows: Sequence[Row], name: str) -> tuple[list[float], bool]:
    """Each row's time as a number, and whether the column held dates. Those become seconds."""
    numbers = [_number(row, name, row.get(name)) for row in rows]
    known = [number for number in numbers if number is not None]
    if not known:
        return _dates_s(rows, name), True
    if len(known) < len(rows):
        row = rows[numbers.index(None)]
        raise row.error(name, f"it must be a number, as in other rows, not {shown(row.get(name))}")
    return known, False


def _number(row: Row, name: str, value: Any, *, whole: bool = False) -> float | None:
    if isinstance(value, str):
        value = re.sub(r"[\s'\u2019]", "", value)
        european = row.separator == ";"
        if TWO_READINGS.fullmatch(value) and (european or "," in value):
            if not whole or (european and value.endswith("000")):
                raise row.error(
                    name, f"'{value}' could hold thousands or decimals. Leave out thousands marks."
                )
            value = re.sub("[.,]", "", value)
        elif GROUPED_BY_COMMAS.fullmatch(value):
            value = value.replace(",", "")
        elif GROUPED_BY_POINTS.fullmatch(value) and not TWO_READINGS.fullmatch(value):
            value = value.replace(".", "")
        value = value.replace(",", ".")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(value, bool) else None


def _dates_s(rows: Sequence[Row], name: str) -> list[float]:
    """Only the time between rows counts, so it seldom matters whether the day or the month comes first."""
    pairs = [match for row in rows if (match := DAY_AND_MONTH.match(str(row.get(name)).strip()))]
    day_first = any(int(pair[1]) > 12 or pair[2] == "." for pair in pairs)  # as everyone who writes dots
    month_first = not pairs or any(int(pair[3]) > 12 for pair in pairs)
    readings = []
    for order in (True, False) if day_first == month_first else (day_first,):
        dates = [_date(row, name, order) for row in rows]
        earliest = min(dates)
        readings.append([(date - earliest).total_seconds() for date in dates])
    if readings[0] != readings[-1] or (day_first and month_first):
        raise rows[0].error(
            name, "the dates could be day/month or month/day. Write them as 2024-01-31 12:00:00."
        )
    return readings[0]


def _date(row: Row, name: str, day_first: bool) -> datetime:
    text = str(row.get(name)).strip()
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        try:
            if not CLOCK_TIME.search(text):  # dateutil would make a date of almost anything
                raise
            date = parser.parse(
                text, dayfirst=day_first and not text[:4].isdigit(), default=datetime(2000, 1, 1)
            )
        except (ValueError, OverflowError) as error:
            raise row.error(
                name, f"{shown(row.get(name))} is neither a number nor a date with a time"
            ) from error
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def shown(value: Any) -> str:
    return "nothing" if value is None else json.dumps(value, ensure_ascii=False, default=str)[:60]
