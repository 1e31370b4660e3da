"""Reads a request's JSON. The parser holds up all other requests, so its work is counted first."""

from typing import Any

import numpy as np
import orjson

from inferlab.engine.errors import RequestError
from inferlab.engine.host.collector import no_collection

MAX_BODY_MIB = 32
MAX_VALUES = 2**21
MAX_STRUCTURES = 300_000  # lists, objects and keys; a logit_bias for the largest vocabulary has 262,144
BLOCK_BYTES = 2**18


def read_json(raw: bytes) -> dict[str, Any]:
    if len(raw) > MAX_STRUCTURES:  # a shorter one is within every limit
        _check_size(raw)
    try:
        with no_collection():  # which would walk the growing body again and again
            body = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the body is not valid JSON in valid Unicode: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    return body


def _check_size(raw: bytes) -> None:
    counts = np.zeros(256, np.int64)  # of each byte outside of strings
    in_string, escape = False, b""
    for start in range(0, len(raw), BLOCK_BYTES):
        block = (escape + raw[start : start + BLOCK_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if block.endswith(b"\\") else b""
        codes = np.frombuffer(block, np.uint8)
        is_quote = codes == ord('"')
        counts += np.bincount(codes[np.logical_xor.accumulate(is_quote) == in_string], minlength=256)
        in_string ^= bool(np.count_nonzero(is_quote) % 2)
        for marks, limit, name in (
            (b",", MAX_VALUES, "values"),
            (b"[{:", MAX_STRUCTURES, "lists, objects and keys"),
        ):
            if counts[list(marks)].sum() > limit:
                raise RequestError(f"the body has over {limit:,} JSON {name}. Split it, or send less.")
