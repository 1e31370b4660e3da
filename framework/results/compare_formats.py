"""A comparison for the terminal, for a pull request and for a program."""

import json
from dataclasses import asdict
from typing import Any

from inferlab.results.accuracy import Accuracy
from inferlab.results.compare import ComparedPair, Comparison, Difference
from inferlab.results.table import Table, markdown_list, markdown_table, markdown_text
from inferlab.results.terminal import print_table, say
from inferlab.results.wording import ABSENT, figure, percent, ratio_text, with_error


def print_text(comparison: Comparison) -> None:
    for pair in comparison.pairs:
        say(f"\n{pair.label}")
        if pair.differences:
            print_table(_table(pair))
        for remark in pair.remarks:
            say(remark)
    say("")
    for remark in comparison.remarks:
        say(remark)
    if (gate := comparison.gate) and gate.verdict != "undecided":  # that one is an error
        for reason in gate.reasons:
            say(f"{'failed' if gate.verdict == 'failed' else 'Passed'}: {reason}")


def print_markdown(comparison: Comparison) -> None:
    blocks = []
    if gate := comparison.gate:
        blocks += [f"**Gate: {gate.verdict}**", markdown_list(gate.reasons)]
    for pair in comparison.pairs:
        table = markdown_table(_table(pair)) if pair.differences else ""
        blocks += [f"**{markdown_text(pair.label)}**", table, markdown_list(pair.remarks)]
    print("\n\n".join(filter(None, [*blocks, *map(markdown_text, comparison.remarks)])))


def print_json(comparison: Comparison) -> None:
    def plain(difference: Difference) -> dict[str, Any]:
        ratio = difference.ratio
        return asdict(difference) | {"ratio": ratio and ratio.value, "interval": ratio and ratio.interval}

    pairs = [
        {"a": pair.a, "b": pair.b, "a_predicted": pair.a_predicted, "b_predicted": pair.b_predicted}
        | {"metrics": list(map(plain, pair.differences)), "remarks": pair.remarks}
        for pair in comparison.pairs
    ]
    gate = comparison.gate and asdict(comparison.gate)
    print(json.dumps({"gate": gate, "pairs": pairs, "remarks": comparison.remarks}, indent=2))


FORMATS = {"text": print_text, "markdown": print_markdown, "json": print_json}


def _table(pair: ComparedPair) -> Table:
    def mean(value: float | None, is_predicted: bool, error: float | None) -> str:
        return with_error(figure(value), error) if is_predicted else figure(value)

    rows = [
        [
            each.metric,
            mean(each.a, pair.a_predicted, each.a_expected_error),
            mean(each.b, pair.b_predicted, each.b_expected_error),
            *(_accuracy_cells(each.accuracy) if each.accuracy else _ratio_cells(each)),
        ]
        for each in pair.differences
    ]
    if not (pair.a_predicted or pair.b_predicted):
        return Table(["metric", "A", "B", "B / A", "B is"], rows, range(1, 4), [])
    a, b = ("predicted" if each else "measured" for each in (pair.a_predicted, pair.b_predicted))
    rest = ["B / A", "B is"] if a == b else ["error", "expected error", "within it"]
    return Table(["metric", f"A, {a}", f"B, {b}", *rest], rows, range(1, 2 + len(rest)), [])


def _ratio_cells(difference: Difference) -> list[str]:
    return [ratio_text(difference.ratio) if difference.ratio else ABSENT, difference.judgement or ABSENT]


def _accuracy_cells(accuracy: Accuracy) -> list[str]:
    def signed(value: float | None, otherwise: str) -> str:
        return otherwise if value is None else percent(value / 100, signed=True)

    expected = " to ".join(signed(end, "any") for end in accuracy.expected_percent or ()) or "unknown"
    within = {True: "yes", False: "no", None: ABSENT}[accuracy.is_within]
    return [signed(accuracy.error_percent, ABSENT), expected, within]
