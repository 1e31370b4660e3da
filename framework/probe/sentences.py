"""Says in plain sentences what a probe found."""

from collections.abc import Iterator

import numpy as np

from inferlab.contracts.engines import Handle
from inferlab.probe.observations import Observations
from inferlab.probe.pace import Pace
from inferlab.results.table import Table
from inferlab.results.wording import figure
from inferlab.simulation.costs import Work
from inferlab.simulation.profile import Profile

USUAL_PROMPT = 2048
SHORT_CONTEXT = 64  # tokens, about as in the loads of many users


def what_it_is(seen: Observations) -> str:
    stated = Handle(seen.identity["model"], facts=seen.identity).identity
    program = " ".join(filter(None, (stated.server or (stated.version and "version"), stated.version)))
    length = stated.context_len
    context = (
        f"with a context of {int(length):,} tokens" if length else "and does not state its context length"
    )
    return f"The server{f' ({program})' * bool(program)} serves the model {stated.model}, {context}."


def speed_alone(seen: Observations) -> str:
    pace, lone = Pace(seen), [each for load in seen.of("alone") for each in load.served]
    long = min(lone, key=lambda each: abs(np.log(each.prompt_tokens / USUAL_PROMPT)))
    prefill, decode = long.prompt_tokens / (long.first_s - long.sent_s), pace.tokens_per_step / pace.step_s(1)
    return (
        f"For one user it prefills {figure(prefill)} tokens/s, with a prompt of {long.prompt_tokens:,}, and "
        f"decodes {figure(decode)} tokens/s. After a short prompt, the first token takes "
        f"{figure(1000 * pace.wait_s(0))} ms."
    )


def speed_by_users(seen: Observations) -> Table:
    pace = Pace(seen)
    tokens_s = {users: step_s / pace.tokens_per_step for users, step_s in pace.steps_s.items()}
    rows = [
        [f"{n:,}", figure(n / each_s), figure(1 / each_s), figure(1000 * each_s)]
        for n, each_s in tokens_s.items()
    ]
    header = ["users", "tokens/s together", "tokens/s each", "ms a token"]
    return Table(
        header, rows, range(len(header)), ["These were measured while all only decoded, after short prompts."]
    )


def knee(profile: Profile) -> int:
    """The users at which throughput divided by latency is highest."""
    users = np.arange(1, max(1, profile.covered.sequences) + 1)
    steps_s = profile.costs.step_s(Work(decoded_tokens=users, context_tokens=SHORT_CONTEXT * users))
    return int(users[np.argmax(users / steps_s**2)])


def findings(profile: Profile, seen: Observations | None) -> Iterator[str]:
    yield _knee_sentence(profile)
    yield f"{_batching(profile)} {_kv_cache(profile)}"
    yield f"{_prefix_cache(profile, seen)} {_speculation(profile)}"
    if profile.refused_tokens:
        yield (
            f"It refused or cut a prompt of {profile.refused_tokens:,} tokens. If you know its context "
            "length, probe again with engine.max_model_len."
        )
    if not profile.ignores_eos:
        yield "It does not obey ignore_eos, so give a prediction the real lengths of its answers."
    means, tails = (
        max(error for name, error in profile.errors.items() if name.startswith("p") == is_tail)
        for is_tail in (False, True)
    )
    yield (
        f"On loads that were kept out of the fit, the profile predicted throughput and mean latencies within "
        f"{means:.1%}, and percentiles within {tails:.1%}."
    )


def _knee_sentence(profile: Profile) -> str:
    users, most = knee(profile), profile.covered.sequences
    if users == profile.limits.max_num_seqs:
        where = f"The knee is at {_count(users, 'user')}, as it runs no more at once and the others wait."
    elif users >= 0.9 * most:
        where = f"There was no knee up to {_count(most, 'user')}, the most that the probe had time for."
    else:
        where = (
            f"The knee is at about {_count(users, 'user')}: past it, latency grows faster than throughput."
        )
    return where + " Long prompts bring it sooner." * (users > 1)


def _batching(profile: Profile) -> str:
    limits = profile.limits
    if limits.max_num_seqs == 1:
        return "It serves one request at a time."
    seats = (
        f"up to {limits.max_num_seqs:,}" if limits.max_num_seqs else f"{profile.covered.sequences:,} or more"
    )
    longest = min(profile.covered.step_tokens, profile.covered.sequence_tokens)
    chunks = f"Prompts of up to {longest:,} tokens are not split"
    if limits.chunked_prefill and limits.max_num_batched_tokens:
        chunks = f"Prompts are split into steps of about {limits.max_num_batched_tokens:,} tokens"
    others = (
        "running answers wait for them" if limits.prefill_first else "share their steps with running answers"
    )
    return f"It runs {seats} sequences at once. {chunks}, and {others}."


def _kv_cache(profile: Profile) -> str:
    if tokens := profile.limits.kv_cache_tokens:
        return f"Its KV cache holds about {float(f'{tokens:.2g}'):,.0f} tokens."
    return f"Its KV cache holds {profile.covered.kv_cache_tokens:,} tokens or more."


def _prefix_cache(profile: Profile, seen: Observations | None) -> str:
    if seen and not seen.of("cache"):
        return "The probe had too little time to look for a prefix cache, so predictions assume none."
    if not profile.limits.prefix_caching:
        return "It has no prefix cache."
    kept = "answers too" if profile.limits.caches_answers else "only prompts"
    slots = " A prompt that shares only the start of a cached one overwrites the rest of it."
    return f"It has a prefix cache, which keeps {kept}.{slots * profile.limits.caches_in_slots}"


def _speculation(profile: Profile) -> str:
    if not (length := profile.accept_length):
        return "It does not speculate."
    if "speculation" in profile.identity:
        return f"It speculates, and a step gives {length:.2f} tokens after English prose."
    return f"It sends {length:.2f} tokens at a time, as a server that speculates does."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
