"""Reads a list or an object from a table's cell, which holds it as JSON, or as Python or NumPy print it."""

import ast
import json
import re
import warnings
from typing import Any

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
TOKEN = re.compile(rf"{QUOTED}|array\(|,\s*dtype=[^)]*|[\w.+-]+|\S", re.DOTALL)
IN_PYTHON = {"array(": "(", "nan": "None"}


def read_literal(cell: str) -> Any:
    """Raises ValueError, with what JSON's parser said, if it is neither."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        try:
            # Python would warn of an unknown escape. JSON then refuses what no row can hold, such as a set.
            with warnings.catch_warnings(action="ignore"):
                return json.loads(json.dumps(ast.literal_eval(_with_commas(cell))))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ValueError(str(error)) from None


def _with_commas(cell: str) -> str:
    """NumPy prints none, and Python would join two texts that have none between them."""
    tokens: list[str] = []
    for token in TOKEN.findall(cell):
        if token[0] == "," and len(token) > 1:
            continue
        if tokens and tokens[-1] not in "[{(,:" and token not in "]}),:":
            tokens.append(",")
        tokens.append(IN_PYTHON.get(token, token))
    return "".join(tokens)
