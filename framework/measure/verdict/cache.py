"""Checks that no earlier traffic helped, by way of the server's prefix cache."""

from collections.abc import Iterator

from inferlab.contracts.findings import Finding
from inferlab.measure.sharing import BLOCK_TOKENS, shared_blocks
from inferlab.measure.verdict.evidence import Evidence

NOTABLE_SHARE = 0.05  # of prompts sent again; very short made-up ones recur by chance
REMEDY = "Restart it for each measurement (interleave=true, if the run starts it), or use other prompts"


def contamination(evidence: Evidence) -> Iterator[Finding]:
    completed, prompts = evidence.completed, evidence.load.prompts
    cached = [record.cached_tokens for record in completed if record.cached_tokens is not None]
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
    again = sum(prompt.fingerprint in evidence.sent_before for prompt in prompts)
    if again > NOTABLE_SHARE * len(prompts):
        yield Finding(
            "cache_contamination",
            f"{again} of {len(prompts)} prompts had been sent to this server before, and its cache could not "
            f"be emptied. {REMEDY}. If it takes a cache_salt or has no cache, set engine.cache=salt or none",
        )
    else:
        yield Finding(
            "unverified",
            "the server's cache could not be emptied, and it does not say what it reused. This run sent no "
            "prompt twice, but prompts from a file may be cached from an earlier run",
        )


def _why_the_count_tells_nothing(evidence: Evidence) -> str | None:
    if any(prompt.blocks is None for prompt in evidence.load.prompts) or evidence.lengths_are_estimates:
        return "the prompts' tokens are not known"
    if evidence.workload.options.choices > 1 and not evidence.handle.extensions:
        return "a server may count a prompt as cached for its own further choices"
    return None


def _shared_blocks(evidence: Evidence) -> int:
    prompts, warmups = (
        [prompt.blocks for prompt in outcome.prompts if prompt.blocks is not None]
        for outcome in (evidence.load, evidence.warmups)
    )
    return shared_blocks(prompts, warmups)
