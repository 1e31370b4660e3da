"""Tables and messages on the terminal. Users' text is never read as markup or as a control sequence."""

import re

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from inferlab.results.measured import SweepResults
from inferlab.results.pick import pick_point
from inferlab.results.table import Table, remarks, summarize
from inferlab.results.wording import printable

MAX_REMARKS = 12
STYLE_OF_WORD = {
    "valid": "green",
    "predicted": "magenta",
    "better": "green",
    "invalid": "yellow",
    "failed": "red",
    "worse": "red",
    "note": "dim",
    "warning": "yellow",
    "slow": "cyan",
    "error": "red",
}


def print_sweep(sweep: SweepResults) -> None:
    if pick := pick_point(sweep):
        Console().print(Text("\n") + styled(pick.sentence), style="bold", soft_wrap=True)
    print_table(summarize(sweep))
    found = remarks(sweep)
    for remark in found[:MAX_REMARKS]:
        say(f"{remark.kind}: {remark.text}")
    if len(found) > MAX_REMARKS:
        say(f"note: {len(found) - MAX_REMARKS} more remarks are in report.html")
    for finding in sweep.index.findings:
        say(finding)


def print_table(table: Table) -> None:
    """No figure is ever cut short: where the window is narrow, the headings take several lines."""
    console = Console()
    drawn = _draw(table, table.header)
    unbounded = console.options.update_width(10_000)
    if console.is_terminal and console.measure(drawn, options=unbounded).maximum > console.width:
        drawn = _draw(table, [name.replace("_", "\n") for name in table.header])
    Console(width=console.measure(drawn, options=unbounded).maximum).print(drawn)
    for footnote in table.footnotes:
        say(footnote)


def say(message: str, *, stderr: bool = False) -> None:
    Console(stderr=stderr).print(styled(message), soft_wrap=True)


def styled(text: str) -> Text:
    """Coloured by its first word."""
    word = re.split("[:, ]", text, maxsplit=1)[0]
    return Text(printable(text), style=STYLE_OF_WORD.get(word, ""))


def _draw(table: Table, header: list[str]) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column, name in enumerate(header):
        drawn.add_column(Text(name), justify="right" if column in table.numeric else "left", no_wrap=True)
    for row in table.rows:
        drawn.add_row(*map(styled, row))
    return drawn
