"""Names full pages by their content, so that equal prefixes find each other's pages."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b


@dataclass(eq=False)
class Prefix:
    """What the choices of one job have in common with the prefix cache."""

    root: bytes  # only jobs with the same one share pages: it names their salt, and their source
    cached_tokens: int | None = None  # found when the first of them was admitted
    keys: list[bytes] = field(default_factory=list)  # of the prompt's full pages, as far as they were needed


def page_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """`before` is the key of the page before, so that a key covers all tokens up to its page's end."""
    return blake2b(before + array("i", tokens).tobytes(), digest_size=16).digest()
