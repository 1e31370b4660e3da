"""A comparison for the terminal, for a pull request and for a program."""

import json
from dataclasses import asdict
from typing import Any

from inferlab.results.compare import ComparedPair, Comparison, Difference
from inferlab.results.table import Table, markdown_list, markdown_table, markdown_text
from inferlab.results.terminal import print_table, say
from inferlab.results.wording import ABSENT, figure, ratio_text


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
        {"a": pair.a, "b": pair.b, "metrics": list(map(plain, pair.differences)), "remarks": pair.remarks}
        for pair in comparison.pairs
    ]
    gate = comparison.gate and asdict(comparison.gate)
    print(json.dumps({"gate": gate, "pairs": pairs, "remarks": comparison.remarks}, indent=2))


FORMATS = {"text": print_text, "markdown": print_markdown, "json": print_json}


def _table(pair: ComparedPair) -> Table:
    rows = [
        [
            each.metric,
            figure(each.a),
            figure(each.b),
            ratio_text(each.ratio) if each.ratio else ABSENT,
            each.judgement or ABSENT,
        ]
        for each in pair.differences
    ]
    return Table(["metric", "A", "B", "B / A", "B is"], rows, range(1, 4), [])
