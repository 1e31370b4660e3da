"""Parses server-sent events, as the HTML standard defines them, from a stream's timed reads."""

import codecs
from collections.abc import Iterator, Sequence


def parse_events(reads: Sequence[bytes], times_s: Sequence[float]) -> Iterator[tuple[float, bytes, bytes]]:
    """Each whole event's time, type and data. Its time is that of the read that ended it."""
    stream = b"".join(reads)
    position = len(codecs.BOM_UTF8) if stream.startswith(codecs.BOM_UTF8) else 0
    read, read_end = -1, 0
    kind, data = b"", []
    for line in stream[position:].splitlines(keepends=True):
        name, _, value = line.rstrip(b"\r\n").partition(b":")
        if name == b"data":
            data.append(value.removeprefix(b" "))
        elif name == b"event":
            kind = value.strip()
        elif line[0] in b"\r\n":
            while read_end <= position:
                read += 1
                read_end += len(reads[read])
            if data:
                yield times_s[read], kind, b"\n".join(data)
            kind, data = b"", []
        position += len(line)
