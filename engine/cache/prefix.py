"""Names full pages by their content, so that equal prefixes find each other's pages."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

from inferlab.engine.jobs import PAGE_TOKENS


@dataclass
class Prefix:
    """What the choices of one job have in common with the prefix cache."""

    salt: bytes  # only jobs with the same salt share pages
    cached_tokens: int | None = None  # found when the first of them was admitted


def extend_keys(keys: list[bytes], tokens: Sequence[int], salt: bytes) -> None:
    """Append the keys of the full pages of `tokens` that `keys` lacks. Each covers all tokens before it."""
    for start in range(len(keys) * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
        content = array("i", tokens[start : start + PAGE_TOKENS]).tobytes()
        keys.append(blake2b((keys[-1] if keys else salt) + content, digest_size=16).digest())
