"""Decides where a request to /v1/messages gets `cache_control` marks.

Anthropic caches a prompt only up to a mark, and a write costs more than plain input. So the marks go where
prompts of the load fork, and at the end of a turn that another will continue: all before them is read again.
"""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import orjson

from inferlab import Request, Session

MOST_MARKS = 4  # in one request
# A mark needs the end of a block, so a text is cut where prompts fork: after one of these runs of words.
PIECE = re.compile(r"\S.{63}\S{0,64}", re.DOTALL)
PIECE_GROWTH = 128  # a piece is longer by this part of all before it, so that a long text has few
SHORTEST_CUT_BYTES = 1024  # no model caches a prefix that is shorter
MARK = {"cache_control": {"type": "ephemeral"}}

Block = dict[str, Any]


class Section(NamedTuple):
    role: str  # a message's, or "tools" or "system"
    blocks: list[Block]


class Place(NamedTuple):
    """Where a mark can go."""

    section: int
    block: int
    end: int  # in the block's text; 0 if it has none


@dataclass(frozen=True)
class CacheMarks:
    forks: frozenset[int]  # the digests of the prefixes that several prompts share, and go on from apart
    continued: frozenset[tuple[int, int]]  # the session and turn of each request that another continues

    @classmethod
    def of(cls, sessions: Sequence[Session], sections_of: Callable[[Request], list[Section]]) -> "CacheMarks":
        continued = frozenset(turn for session in sessions for turn in _continued(session))
        senders, parents, ends = Counter[int](), dict[int, int](), list[int]()
        for request in (each for session in sessions for each in session.requests() if not each.continues):
            digests = list(_digests(sections_of(request)).values())
            senders.update(digests * (1 + ((request.session, request.turn) in continued)))
            parents |= {child: parent for parent, child in pairwise(digests)}
            ends += digests[-1:]
        forks = {parent for child, parent in parents.items() if senders[child] < senders[parent]}
        return cls(frozenset(forks | {end for end in ends if senders[end] > 1}), continued)

    def placed(self, sections: list[Section], request: Request) -> list[Section]:
        digests = _digests(sections)
        places = {place for place, digest in digests.items() if digest in self.forks}
        if request.continues:  # the turn before ended just before the last answer
            answer = max(number for number, section in enumerate(sections) if section.role == "assistant")
            places.update([place for place in digests if place.section < answer][-1:])
            if (request.session, request.turn) in self.continued:  # a first turn's end is among the forks
                places.update(list(digests)[-1:])
        # The first is shared most widely, and the last ones save the most.
        in_order = sorted(places)
        marked = {*in_order[:1], *in_order[1 - MOST_MARKS :]}
        # Every fork is cut, marked or not, so that a prefix has the same blocks in each request.
        cuts = defaultdict[tuple[int, int], list[int]](list)
        for place in in_order:
            cuts[place.section, place.block].append(place.end)

        def pieces(section: int, blocks: list[Block]) -> Iterator[Block]:
            for number, block in enumerate(blocks):
                start, text = 0, block.get("text", "")
                for end in sorted({*cuts[section, number], len(text)}):
                    piece = block | {"text": text[start:end]} if text else block
                    yield piece | MARK if Place(section, number, end) in marked else piece
                    start = end

        return [Section(role, list(pieces(number, blocks))) for number, (role, blocks) in enumerate(sections)]


def _continued(session: Session) -> Iterator[tuple[int, int]]:
    turns = [turn for turn in session.turns if isinstance(turn, Request)]
    yield from ((turn.session, turn.turn) for turn, later in pairwise(turns) if later.continues)
    for subagent in session.turns:
        if isinstance(subagent, Session):
            yield from _continued(subagent)


def _digests(sections: list[Section]) -> dict[Place, int]:
    """For each place in order, a digest of all that comes before it."""
    digests, size, checksum = {}, 0, 0
    for section, (role, blocks) in enumerate(sections):
        checksum = zlib.crc32(role.encode(), checksum)
        for number, block in enumerate(blocks):
            text, start = block.get("text", ""), 0
            for end in _piece_ends(text):
                is_last = end == len(text)
                data = text[start:end].encode(errors="replace") if text else orjson.dumps(block)
                size, checksum, start = size + len(data), zlib.crc32(data + b"\0" * is_last, checksum), end
                if is_last or size >= SHORTEST_CUT_BYTES:
                    digests[Place(section, number, end)] = size << 32 | checksum
    return digests


def _piece_ends(text: str) -> Iterator[int]:
    end, last = 0, len(text.rstrip())  # a block of white space alone is refused
    while (piece := PIECE.search(text, end + end // PIECE_GROWTH)) and (end := piece.end()) < last:
        yield end
    yield len(text)
