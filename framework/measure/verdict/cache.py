"""Checks that the server's prefix cache held no earlier traffic, and that it held what it could have."""

import math
from collections.abc import Iterator
from itertools import pairwise

from inferlab.contracts.findings import Finding
from inferlab.measure.ideal_cache import kept_history
from inferlab.measure.preparing import BLOCK_TOKENS
from inferlab.measure.verdict.evidence import Evidence

NOTABLE_SHARE = 0.05  # of prompts sent again; very short synthetic ones recur by chance
FAR_LESS = 2 / 3
NOTABLY_LESS = 0.9
REMEDY = "Restart it for each measurement (interleave=true, if the run starts it), or use other prompts"


def contamination(evidence: Evidence) -> Iterator[Finding]:
    cached = [record.cached_tokens for record in evidence.completed if record.cached_tokens is not None]
    reused = sum(tokens // BLOCK_TOKENS for tokens in cached)
    if reused and (doubt := _why_the_count_tells_nothing(evidence)):
        yield Finding("unverified", f"cached tokens were not checked, as {doubt}")
    elif cached:
        if reused and reused > (shared := _shared_blocks(evidence)):
            yield Finding(
                "cache_contamination",
                f"the server reused {sum(cached)} prompt tokens, but the prompts share only about "
                f"{shared * BLOCK_TOKENS}: its cache held earlier traffic. {REMEDY}",
            )
        return

    if evidence.sent_before is None:
        return
    prompts = [evidence.prompts[record.index] for record in evidence.first_turns]
    again = sum(prompt.fingerprint in evidence.sent_before for prompt in prompts)
    if again <= NOTABLE_SHARE * len(prompts):
        yield Finding(
            "unverified",
            "the server's cache could not be emptied, and it does not say what it reused. This run sent no "
            "prompt twice, but prompts from a file may be cached from an earlier run",
        )
    else:  # few servers of other kinds have a cache at all
        yield Finding(
            "cache_contamination" if evidence.workload.preparer.generates else "unverified",
            f"{again} of {len(prompts)} prompts had been sent to this server before, and its cache could not "
            f"be emptied. {REMEDY}. If it takes a cache_salt or has no cache, set engine.cache=salt or none",
        )


def cache_miss(evidence: Evidence) -> Iterator[Finding]:
    if evidence.run.handle.encoder_decoder:
        return  # it reads each turn's history anew, so there is nothing to miss
    records = {record.index: record for record in evidence.run.records}
    later = [(record, evidence.prompts[record.index]) for record in evidence.completed if record.request.turn]
    ideal = sum(record.ideal_cached_tokens or kept_history(prompt, records) for record, prompt in later)
    befores = [(record, records[prompt.follows]) for record, prompt in later if prompt.follows is not None]
    history = sum(min((b.prompt_tokens or 0) + b.answer_tokens, r.prompt_tokens or 0) for r, b in befores)
    spare = BLOCK_TOKENS * len(later)

    if (
        history - ideal > 2 * spare
        and ideal < NOTABLY_LESS * history
        and not evidence.workload.options.truncate_prompt_tokens
    ):
        yield Finding(
            "cache_miss",
            "the chat template rewrites earlier turns, as when it drops their reasoning. So of the "
            f"{history:,} tokens of history in later turns, no cache could reuse more than {ideal:,}",
        )
    reused = sum(record.cached_tokens or 0 for record, _ in later)
    is_reported = any(record.cached_tokens is not None for record in evidence.completed)
    if is_reported and reused < FAR_LESS * ideal and ideal - reused > spare:
        cause = (
            "The server's prefix cache is off, too small or kept in large pages, or a router sends a "
            "session's turns to different replicas"
        )
        if len(evidence.run.handle.targets) > 1 and (routing := evidence.workload.load.routing) != "sticky":
            cause = (
                f"load.routing={routing} sends a session's turns to different replicas, and sticky does not"
            )
        yield Finding(
            "cache_miss",
            f"later turns reused {reused:,} prompt tokens, and could have reused {ideal:,}. {cause}",
        )


def _why_the_count_tells_nothing(evidence: Evidence) -> str | None:
    if any(prompt.blocks is None for prompt in evidence.prompts.values()) or evidence.lengths_are_estimates:
        return "the prompts' tokens are not known"
    if evidence.workload.options.choices > 1 and not evidence.run.handle.extensions:
        return "a server may count a prompt as cached for its own further choices"
    return None


def _shared_blocks(evidence: Evidence) -> int:
    """An upper bound. A later turn may also repeat all of the last answer, even a recorded one."""
    records = evidence.run.records
    ideal = sum(math.ceil((record.ideal_cached_tokens or 0) / BLOCK_TOKENS) for record in records)
    answers = (last.output_tokens or 0 for last, record in pairwise(records) if record.request.turn)
    return ideal + sum(tokens // BLOCK_TOKENS + 1 for tokens in answers)
