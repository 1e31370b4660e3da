"""Makes one engine of several replicas."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from inferlab import Handle


def joined(replicas: Sequence[Handle]) -> Handle:
    """The handle of a fleet, which can do what all of its replicas can."""
    first = replicas[0]
    if len(replicas) == 1:
        return first
    return replace(
        first,
        replicas=tuple(replicas),
        reset_cache=partial(_reset_all, replicas),
        speculates=any(each.speculates for each in replicas),
    )


def _reset_all(replicas: Sequence[Handle]) -> bool:
    emptied = [each.cache == "none" or bool(each.reset_cache and each.reset_cache()) for each in replicas]
    return all(emptied)
