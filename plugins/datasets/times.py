"""Reads a column of times as logs and spreadsheets write them, and refuses what could mean two things."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, NamedTuple

from dateutil import parser

from inferlab.plugins.datasets.rows import Row, shown

HOUR_S, DAY_S, YEAR_S = 3600, 86_400, 366 * 86_400
NO_YEAR = datetime(1904, 1, 1)  # a leap year, so that any day is in it
COMMON_YEAR = 1905  # for dates with no year, unless one is 29 February
WRITE_DATES = "Write them as 2024-01-31 12:00:00.5, or as numbers."

DAY_AND_MONTH = re.compile(r"(\d\d?)([/.-]) ?(\d\d?)[/.-] ?\d\d")
CLOCK_TIME = re.compile(r"\d:\d\d")
TIME_OF_DAY = re.compile(r"\d\d?:[\d:.,]+[a-z.\s]*([+-][\d:]+)?", re.IGNORECASE)
MINUTES = re.compile(r"(\d+):([0-5]\d(?:[.,]\d+)?)")
HOURS = re.compile(r"(?:(\d+) days?,? )?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
# dateutil takes GMT+1 for an hour behind, as POSIX does and no log means. JavaScript adds a name in brackets.
AROUND_OFFSET = re.compile(r"(GMT|UTC)(?=[+-]\d)|\s*\(.*\)$")
ROUNDED_BY_EXCEL = re.compile(r"\d([.,]\d{1,5})?E\+1[1-9]")
EXCEL_DAYS = re.compile(r"[4-6]\d{4}[.,]\d{5,}")  # from 2009 on
HOURS_FROM_UTC = {
    **{"HST": -10, "AKST": -9, "AKDT": -8, "PST": -8, "PDT": -7, "MST": -7, "MDT": -6},
    **{"CST": -6, "CDT": -5, "EST": -5, "EDT": -4, "UTC": 0, "GMT": 0, "Z": 0, "BST": 1, "WET": 0, "WEST": 1},
    **{"CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3, "JST": 9, "KST": 9},
    **{"ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}


class Column(NamedTuple):
    name: str
    rows: Sequence[Row]
    texts: list[str]

    def error(self, place: int, reason: str) -> Exception:
        return self.rows[place].error(self.name, f"{shown(self.rows[place].get(self.name))} {reason}")


def read_times(rows: Sequence[Row], name: str, unit_s: float) -> tuple[list[float], bool]:
    """Each row's time as a number, and whether the column held dates or clock times. Those become seconds."""
    column = Column(name, rows, [str(row.get(name)).strip() for row in rows])
    numbers = [row.number(name) for row in rows]
    known = [number for number in numbers if number is not None]
    if not known:
        return _stopwatch_s(column) or _dates_s(column), True
    if len(known) < len(rows):
        raise rows[numbers.index(None)].must_be(name, "a number, as in other rows")
    if all(map(ROUNDED_BY_EXCEL.fullmatch, column.texts)):
        raise column.error(0, "has lost its last digits in a spreadsheet. Format the column as Number there.")
    if unit_s < 1 and 2 * sum(bool(EXCEL_DAYS.fullmatch(text)) for text in column.texts) > len(rows):
        raise column.error(
            0,
            "looks like a spreadsheet's date, which counts days. If so, set dataset.sec_multiplier=86400; "
            "if not, round the times to three decimals.",
        )
    return known, False


def _stopwatch_s(column: Column) -> list[float] | None:
    """Of times that are only digits: 15:46.7, as Excel saves any time with a fraction, or 1:15:46."""
    if all(map(MINUTES.fullmatch, column.texts)):
        if not any(re.search("[.,]", text) for text in column.texts):
            raise column.error(0, "could be hours and minutes, or minutes and seconds. Write 0:15:46.")
        pattern, units_s, period_s = MINUTES, [60, 1], HOUR_S
    elif all(map(HOURS.fullmatch, column.texts)):
        pattern, units_s, period_s = HOURS, [DAY_S, HOUR_S, 60, 1], DAY_S
    else:
        return None
    times_s = [
        sum(float(part.replace(",", ".") or 0) * unit_s for part, unit_s in zip(parts, units_s, strict=True))
        for text in column.texts
        for parts in pattern.findall(text)
    ]
    if period_s == DAY_S:
        _check_for_winter_time(column, times_s)
    return _unwound(column, times_s, period_s) if max(times_s) < period_s else times_s


def _dates_s(column: Column) -> list[float]:
    """Only the time between rows counts, so it seldom matters whether the day or the month comes first."""
    pairs = [match for text in column.texts if (match := DAY_AND_MONTH.match(text))]
    day_first = any(int(pair[1]) > 12 or pair[2] == "." for pair in pairs)  # as everyone who writes dots
    month_first = not pairs or any(int(pair[3]) > 12 for pair in pairs)
    orders = (True, False) if day_first == month_first else (day_first,)
    readings = [_dates(column, order) for order in orders]
    gaps = [[later - earlier for earlier, later in pairwise(map(_seconds, dates))] for dates in readings]
    if any(abs(a - b) > 1 for a, b in zip(gaps[0], gaps[-1], strict=True)) or (day_first and month_first):
        raise column.rows[0].error(column.name, f"the dates could be day/month or month/day. {WRITE_DATES}")
    dates, year_s = readings[0], YEAR_S
    if not any((date.month, date.day) == (2, 29) for date in dates):
        dates = [date.replace(year=COMMON_YEAR) if date.year == NO_YEAR.year else date for date in dates]
        year_s -= DAY_S
    midnight = dates[0].replace(hour=0, minute=0, second=0, microsecond=0)
    times_s = [_seconds(date, since=midnight) for date in dates]
    if not any(date.tzinfo for date in dates):
        _check_for_winter_time(column, times_s)
    periods_s = [
        DAY_S if TIME_OF_DAY.fullmatch(text) else year_s if date.year == NO_YEAR.year else None
        for text, date in zip(column.texts, readings[0], strict=True)
    ]
    if odd := next((place for place, each in enumerate(periods_s) if each != periods_s[0]), None):
        raise column.error(odd, f"and {column.texts[0]} do not both say their day and year. {WRITE_DATES}")
    return _unwound(column, times_s, periods_s[0]) if periods_s[0] else times_s


def _dates(column: Column, day_first: bool) -> list[datetime]:
    zones: dict[str, int] = {}  # with the place of the first row that names each
    dates: list[datetime] = []

    def offset_s(zone: str | None, written_s: int | None) -> int | None:
        if zone is None or written_s is not None:
            return written_s
        zones.setdefault(zone, len(dates))
        return round(HOURS_FROM_UTC.get(zone, 0) * HOUR_S)

    for place, text in enumerate(column.texts):
        try:
            dates.append(datetime.fromisoformat(text))
        except ValueError:
            try:
                # dateutil would make a date of almost anything, and hours and minutes of 15:46.7.
                if not CLOCK_TIME.search(text) or re.fullmatch(r"\d+:\d\d[.,]\d+", text):
                    raise
                options: dict[str, Any] = {"default": NO_YEAR, "tzinfos": offset_s}
                is_day_first = day_first and not text[:4].isdigit()
                dates.append(parser.parse(AROUND_OFFSET.sub("", text), dayfirst=is_day_first, **options))
            except (ValueError, OverflowError) as error:
                raise column.error(place, "is neither a number nor a date with a time") from error
    # Where every row is in one zone, it does not matter which.
    unknown = [place for zone, place in zones.items() if zone not in HOURS_FROM_UTC]
    if unknown and (len(zones) > 1 or not all(next(iter(zones)) in text for text in column.texts)):
        raise column.error(unknown[0], "is in a time zone that is not known. Write its offset, as in +05:30.")
    return dates


def _seconds(date: datetime, since: datetime = NO_YEAR) -> float:
    later, earlier = (each if each.tzinfo else each.replace(tzinfo=UTC) for each in (date, since))
    return (later - earlier).total_seconds()


def _unwound(column: Column, times_s: list[float], period_s: int) -> list[float]:
    """Of a clock that starts again each hour, day or year. Only the rows' order shows when it did."""
    unwound, turns = times_s[:1], 0
    for place, (earlier, later) in enumerate(pairwise(times_s), 1):
        step = (later - earlier) / period_s
        if step < -3 / 4:
            turns += 1
        elif step > 23 / 24:  # a row that is a little out of order, or a log with its newest first
            turns -= 1
        elif step < -1 / 8:
            raise column.error(
                place, f"could be earlier or later than {column.texts[place - 1]} above it. {WRITE_DATES}"
            )
        unwound.append(later + turns * period_s)
    return unwound


def _check_for_winter_time(column: Column, times_s: list[float]) -> None:
    """Refuse times in order but for one step back, by almost an hour and at night. They count from 0:00."""
    steps_back = [(n, a - b) for n, (a, b) in enumerate(pairwise(times_s), 1) if 60 < a - b < DAY_S / 2]
    if len(steps_back) == 1:
        [(place, back_s)] = steps_back
        if 0.75 * HOUR_S < back_s < HOUR_S and times_s[place] % DAY_S < 4 * HOUR_S:
            raise column.error(
                place,
                f"follows {column.texts[place - 1]}, as when clocks are put back. Give the times their zone, "
                "as in -07:00, or sort the rows.",
            )
