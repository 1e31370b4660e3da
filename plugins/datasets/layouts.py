"""Finds the rows of a JSON file that holds them in one object, as pandas, SQuAD and many exports do."""

from collections.abc import Collection, Iterator
from typing import Any

from inferlab.plugins.datasets.rows import by_plain_name, plain

WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "prompts", "questions", "requests")


def rows_in(whole: dict[str, Any], names: Collection[str]) -> list[Any] | None:
    """None if the object is itself a row, with one of `names` as a field."""
    wanted = {plain(name) for name in names}
    values, own = list(whole.values()), [key for key in whole if plain(key) in wanted]
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if own or _are_numbers(values[0]):  # a column for each name
            return [{name: column[key] for name, column in whole.items()} for key in values[0]]
        if len(values) > 1 and wanted & by_plain_name(values[0]).keys():  # a row for each id
            return values
    if by_plain_name(whole).keys() & {name.partition(".")[0] for name in wanted if "." in name}:
        return None
    if _are_numbers(whole):
        return values
    if own:
        # A single conversation has lists too.
        are_columns = plain(own[0]) != "turns" and all(map(_is_column, values))
        if are_columns and len(set(map(len, values))) == 1:
            return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
        return None
    return _wrapped(whole)


def questions_in(article: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A row for each question of one of SQuAD's articles or paragraphs. Any other row stays as it is."""
    for key, inner_key in (("paragraphs", "qas"), ("qas", "question")):
        parts = article.get(key)
        if isinstance(parts, list) and parts and all(isinstance(p, dict) and inner_key in p for p in parts):
            shared = {name: value for name, value in article.items() if name != key}
            for part in parts:
                yield from questions_in(shared | part)
            return
    if article.get("qas") != []:
        yield article


def _wrapped(whole: dict[str, Any]) -> list[Any] | None:
    lists = [key for key, value in whole.items() if isinstance(value, list)]
    if len(whole) > 1:
        lists = [key for key in lists if plain(key) in WRAPPERS]
    if len(lists) != 1:
        return None
    rows: list[Any] = whole[lists[0]]
    columns = whole.get("columns")  # pandas' orient="split"
    if isinstance(columns, list) and all(isinstance(row, list) and len(row) == len(columns) for row in rows):
        return [dict(zip(map(str, columns), row, strict=True)) for row in rows]
    is_a_chat = any(isinstance(row, dict) and row.keys() & {"role", "from"} for row in rows)
    return None if is_a_chat else rows


def _are_numbers(keyed: dict[str, Any]) -> bool:
    """As the keys of pandas' usual index are."""
    return bool(keyed) and all(key.isdecimal() for key in keyed)


def _is_column(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(each, dict) for each in value)
