"""Parses server-sent events, as the HTML standard defines them."""

import codecs
from collections.abc import Iterator


def parse_events(stream: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each whole event: the place of the blank line that ended it, its type and its data."""
    position = len(codecs.BOM_UTF8) if stream.startswith(codecs.BOM_UTF8) else 0
    kind = b""
    data: list[bytes] = []
    for line in stream[position:].splitlines(keepends=True):
        if line[0] in b"\r\n":
            if data:
                yield position, kind, b"\n".join(data)
            kind, data = b"", []
        else:
            name, _, value = line.rstrip(b"\r\n").partition(b":")
            if name == b"data":
                data.append(value.removeprefix(b" "))
            elif name == b"event":
                kind = value.strip()
        position += len(line)
