"""Makes a prompt from a row's fields."""

import re

from inferlab.plugins.datasets.messages import read_text
from inferlab.plugins.datasets.rows import Row, plain

PLACEHOLDER = re.compile(r"\{\{|\}\}|\\n|\{([^{}]*)\}")
ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n"}  # a shell leaves \n as two characters


def template_fields(template: str) -> list[str]:
    return [match[1] for match in PLACEHOLDER.finditer(template) if match[1] is not None]


def fill_template(template: str, row: Row) -> str:
    def value_of(match: re.Match[str]) -> str:
        if (name := match[1]) is None:
            return ESCAPES[match[0]]
        if not row.has(name):
            raise row.error(name, f"dataset.template names it, and the row has only {', '.join(row.fields)}")
        value = row.get(name)
        if value is None and plain(name) not in row.fields:
            raise row.error(name, "dataset.template names it, and the row has nothing there")
        lines = value if isinstance(value, list) else [value]  # such as a question's choices
        return "\n".join(
            str(line) if isinstance(line, int | float) else read_text(row, name, line or "") for line in lines
        )

    if not (text := PLACEHOLDER.sub(value_of, template)).strip():
        raise row.error(" and ".join(template_fields(template)), "it is empty")
    return text
