"""Reads numbers and ids as people and spreadsheets write them, and refuses what could mean two things."""

import json
import math
import re
from typing import Any

from inferlab.plugins.datasets.limits import MAX_COUNT
from inferlab.plugins.datasets.rows import Row

USUAL_SESSION_LABEL = "session_id"
GROUPED_BY_COMMAS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
GROUPED_BY_POINTS = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?")
TWO_READINGS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def read_count(row: Row, name: str, least: int = 1) -> int:
    value = row.get(name)
    number = read_number(row, name, whole=True)
    if number is None or number % 1 or not least <= number <= MAX_COUNT:
        raise row.error(name, f"it must be a whole number from {least} to {MAX_COUNT:,}, not {shown(value)}")
    return int(number)


def read_duration(row: Row, name: str) -> float | None:
    """In the file's own unit. None if the row has none."""
    if (value := row.get(name)) is None:
        return None
    if (number := read_number(row, name)) is None or number < 0:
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


def read_number(row: Row, name: str, *, whole: bool = False) -> float | None:
    """None if the field holds something else."""
    if isinstance(value := row.get(name), str):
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


def shown(value: Any) -> str:
    return "nothing" if value is None else json.dumps(value, ensure_ascii=False, default=str)[:60]
