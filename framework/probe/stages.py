"""The probe's stages. Each isolates a part of the model, and is sized by the earlier ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from inferlab.contracts.simulations import ChatTemplate
from inferlab.probe import loads
from inferlab.probe.fit_batching import fit_batching
from inferlab.probe.fit_caches import kv_cache_tokens, longest_prompt_in
from inferlab.probe.loads import CLOSEST_ENDS, LONGEST_PROMPT, SHORT, TINY, clamped
from inferlab.probe.observations import Stage
from inferlab.probe.pace import Pace
from inferlab.probe.prober import SHORTEST_LOAD_S, Allowance, Prober
from inferlab.probe.prompts import CHUNK_TOKENS, Ask
from inferlab.simulation.replay import Served

# Each is a little above a power of two, so that a limit at that power shows.
USERS = (5, 20, 80, 320, 1100)
OVERFILL = 1.2
MOST_FOR_CROWDING = 0.3  # of what is left. Few servers need that stage, so it has no share of its own
HALVINGS = 4  # of the longest prompt, for the lengths that are repeated
IN_SUCCESSION_S = 0.002  # apart, so that they keep their order


def alone(prober: Prober, allowance: Allowance) -> None:
    prober.send("alone", [[Ask(SHORT, 24)]])
    length = 70  # no round number, which a server that pads would favour
    while prober.seen.loads:
        # A server may keep a prompt waiting that it has no room for. That must not take the others' time.
        pace = Pace(prober.seen)
        within_s = max(SHORTEST_LOAD_S, allowance.seconds + 2 * (pace.wait_s(length) + 12 * pace.step_s(1)))
        if not prober.send("alone", [[Ask(length, 12)]], within_s):  # perhaps past an unstated context
            if prober.was_too_long:
                prober.seen.refused_tokens = round(length * prober.seen.tokens_per_word)
                prober.context_len = min(prober.context_len, max(256, Pace(prober.seen).longest_prompt))
            break
        pace = Pace(prober.seen)
        affordable = length * (0.5 * allowance.seconds / pace.wait_s(length)) ** 0.75
        longer = int(
            min(
                4 * length,
                affordable,
                allowance.tokens / 2,
                LONGEST_PROMPT,
                loads.room_for_prompt(prober, 12),
            )
        )
        if longer < 1.3 * length:
            break
        length = longer
    if prober.seen.loads:
        pace, lengths = Pace(prober.seen), [9, 20, 45, 90, 150]
        rounds = clamped(1, 0.15 * allowance.seconds / sum(map(pace.wait_s, lengths)), 4)
        prober.send("alone", [[Ask(min(n, pace.longest_prompt), 2) for n in lengths * rounds]])


def template(prober: Prober, allowance: Allowance) -> None:
    """With short messages, a chat template may be most of a prompt. A tokenizer would bring its own."""
    asks = [Ask(messages, 1, messages=messages) for messages in (1, 3)]
    if prober.seen.tokenizer is None and (counts := prober.counted_as_chats(asks)):
        one, three = (count - ask.messages for count, ask in zip(counts, asks, strict=True))
        each = max(0, math.ceil((three - one) / 2))
        prober.seen.chat_template = ChatTemplate(max(0, one - each), each)


def users(prober: Prober, allowance: Allowance) -> None:
    """Short bursts show how many run at once. Longer ones, whose answers end one after another, then show
    every size of batch up to that."""
    end = _after(prober, allowance)
    for wanted in USERS:
        pace, left = Pace(prober.seen), _after(prober, end)
        sizes = (n for n in (wanted, wanted // 2) if loads.affords_burst(n, left * 0.45, pace))
        count = next(sizes, wanted if wanted == USERS[0] else 0)
        if (
            not (count and loads.burst(prober, count, TINY, 0))
            or count < wanted
            or Pace(prober.seen).max_num_seqs
        ):
            break
    pace, left = Pace(prober.seen), _after(prober, end)
    sizes = (
        n for n in range(pace.most_users, 1, -1) if loads.steps_apart(n, left * 0.6, pace) >= CLOSEST_ENDS
    )
    most = next(sizes, 1)
    for count, share in ((most // 12, 0.1), (most // 3, 0.25), (most, 0.6)):
        if count > 1:
            loads.burst(prober, count, SHORT, max(loads.steps_apart(count, left * share, pace), CLOSEST_ENDS))


def beside(prober: Prober, allowance: Allowance) -> None:
    """The others' streams show whether a prompt is split, in what chunks, and whether they must wait."""
    if (most := Pace(prober.seen).most_users) > 1:
        loads.one_by_one(prober, 1, allowance * 0.62)
        loads.one_by_one(prober, min(most - 1, 48), allowance * 0.38)


def packed(prober: Prober, allowance: Allowance) -> None:
    """Many prompts in quick succession. A few long ones among them show whether a prompt is ever split."""
    pace, draw = Pace(prober.seen), np.random.default_rng(0)
    tokens = min(0.8 * allowance.seconds * loads.prompt_rate(pace, 2048), allowance.tokens)
    long = min(tokens / 5, pace.longest_prompt)
    short = clamped(32, (tokens - 2 * long) / 36, min(1024, pace.longest_prompt / 1.5))
    lengths = (short * draw.uniform(0.5, 1.5, clamped(6, (tokens - 2 * long) / short, 96))).tolist()
    lengths.insert(len(lengths) // 6 + 1, long)
    lengths.insert(2 * len(lengths) // 3, 0.8 * long)
    # The prompt after a long one is sent in the same instant, to see whether it overtakes.
    places = np.cumsum([0, *(length < 0.8 * long for length in lengths[:-1])]).tolist()
    sessions = [
        [Ask(int(length), 1, IN_SUCCESSION_S * place)] for place, length in zip(places, lengths, strict=True)
    ]
    if pace.most_users > 1:
        loads.with_others(prober, "packed", 1, sessions, allowance, steps=8 + len(sessions) / 3)


def context(prober: Prober, allowance: Allowance) -> None:
    """Shows what it costs to attend to long prompts, and whether they all fit the KV cache.

    A small load comes first, as one that is many times the cache would take too long.
    """
    for share in (0.22, 0.78):
        load = loads.long_prompts(prober, allowance * share)
        if load is None or prober.seen.timeline(load).plateau():
            return


def crowded(prober: Prober, allowance: Allowance) -> None:
    """A server may begin a prompt that it has no room to end, and then begin it again and again.

    Only a prompt of several chunks shows that, and those of the last stage may have had one each.
    """
    seen, pace = prober.seen, Pace(prober.seen)
    if not (seen.queued_contexts and (tokens := kv_cache_tokens(seen, pace.max_num_seqs))):
        return
    limits, length = fit_batching(seen), min(pace.longest_prompt, loads.room_for_prompt(prober, 64))
    chunk = (limits.chunked_prefill and limits.max_num_batched_tokens) or length
    if longest_prompt_in(seen.queued_contexts) <= chunk < length:
        loads.crowd(prober, tokens - (chunk + length) // 2, chunk, length, prober.left * MOST_FOR_CROWDING)


def cache(prober: Prober, allowance: Allowance) -> None:
    pace = Pace(prober.seen)
    length = min(
        pace.prompt_for(allowance.seconds / 4), int(allowance.tokens / 8), loads.room_for_prompt(prober, 260)
    )
    shared = max(CHUNK_TOKENS, length // CHUNK_TOKENS * CHUNK_TOKENS)
    first = Ask(shared + 16, 4)
    again = [Ask(shared + new, 1, repeats=first, shared_tokens=shared) for new in (16, 48, 256, 32) * 2]
    load = prober.send("cache", [[first, again[0]]])
    if load and _may_have_hit(load.served[1], pace):
        # Beside another stream, it shows whether a long cached prompt holds up the server, or only itself.
        prober.send("cache", [again[1:4]])
        if pace.most_users > 1:
            later = [replace(ask, wait_s=3 * pace.step_s(1)) for ask in again[4:]]
            loads.with_others(
                prober, "cache", 1, [later], allowance, steps=40 + 0.3 * pace.wait_s(shared) / pace.step_s(1)
            )
        answer = loads.answer_tokens(prober, pace, clamped(64, 0.3 * allowance.seconds / pace.step_s(1), 192))
        # With few new tokens, computing the answer again might hide in the time to read the weights.
        prober.send("cache", [[Ask(CHUNK_TOKENS, answer), Ask(2 * answer, 2, continues=True)]])


def branch(prober: Prober, allowance: Allowance) -> None:
    """A prompt, its first quarter with another ending, and then all of it again."""
    if _has_hit(prober):
        length = min(Pace(prober.seen).prompt_for(allowance.seconds / 2), allowance.tokens / 3)
        start = CHUNK_TOKENS * max(1, int(length / 4 / CHUNK_TOKENS))
        first = Ask(4 * start + 16, 1)
        again = [Ask(shared + 16, 1, repeats=first, shared_tokens=shared) for shared in (start, 4 * start)]
        if first.prompt_tokens <= loads.room_for_prompt(prober, 1):
            prober.send("branch", [[first, *again]])


def traffic(prober: Prober, allowance: Allowance) -> None:
    loads.random_arrivals(prober, "traffic", allowance, prompt_steps=8, answer_share=0.06, burstiness=1.0)


def check(prober: Prober, allowance: Allowance) -> None:
    """Two loads that are unlike the others: bursts of long prompts, and a steady flow of long answers."""
    prober.send(None, [[Ask(TINY, 1)]])  # a server may put the long contexts away when the next request comes
    loads.random_arrivals(
        prober, "check", allowance * 0.5, prompt_steps=20, answer_share=0.025, burstiness=0.5
    )
    loads.random_arrivals(prober, "check", allowance * 0.5, prompt_steps=4, answer_share=0.12, burstiness=2.0)


def recall(prober: Prober, allowance: Allowance) -> None:
    """From the latest to the earliest, as a prompt that is computed again drives out the oldest."""
    if not _has_hit(prober):
        return
    pace, ledger = Pace(prober.seen), prober.ledger
    head = CHUNK_TOKENS * clamped(1, pace.prompt_for(allowance.seconds / 30) / CHUNK_TOKENS, 16)
    earlier = {ask: ledger.since(ask).tokens for ask in ledger.history if ask.prompt_tokens >= head}
    ages = np.geomspace(0.02, 1, 12) * ledger.cached.tokens
    for _ in range(2):  # the second time, between the last hit and the first miss
        nearest = (min(earlier, key=lambda ask: abs(earlier[ask] - age)) for age in ages if earlier)
        asked = {ask: earlier.pop(ask) for ask in dict.fromkeys(list(nearest))}
        asks = [Ask(head + 8, 1, repeats=ask, shared_tokens=head) for ask in asked]
        if not (asks and (load := prober.send("recall", [asks]))):
            return
        hits = sum(_may_have_hit(request, pace) for request in load.served)
        if not 0 < hits < len(asks):
            return
        last_hit, first_miss = list(asked.values())[hits - 1 : hits + 1]
        ages = np.linspace(last_hit, first_miss, 10)[1:-1]


def repeated(prober: Prober, allowance: Allowance) -> None:
    """Prompts are most of a server's work, and take so few steps that chance weighs on them.

    Each length gets the same time. Another stream tells their steps from the time that reading them takes.
    """
    pace, end, draw = Pace(prober.seen), _after(prober, allowance), np.random.default_rng(0)
    for halvings in range(HALVINGS + 1):
        # One share is left over, as a session's last turn must begin in the first half of its time.
        length, share = pace.longest_prompt >> halvings, _after(prober, end) * (1 / (HALVINGS + 2 - halvings))
        if length < SHORT:
            break
        each_s = pace.wait_s(length) + 4 * pace.step_s(1)
        count = clamped(0, min(share.seconds / each_s, 0.8 * share.tokens / length), 32)
        lengths = np.linspace(length, 0.7 * length, count).astype(int).tolist()
        asks = [Ask(each, 1, pace.step_s(1) * draw.uniform(1.5, 2.5)) for each in lengths]
        if asks and pace.most_users > 1:
            loads.with_others(prober, "repeated", 1, [asks], share, steps=5 * len(asks))
        elif asks:
            prober.send("repeated", [asks])


def reserving(prober: Prober, allowance: Allowance) -> None:
    """Asks for answers that together would overfill the KV cache, and sees whether one more request gets in.

    They are broken off long before they have filled it.
    """
    pace = Pace(prober.seen)
    if (tokens := kv_cache_tokens(prober.seen, pace.max_num_seqs)) and pace.most_users > 2:
        output = min(loads.room_for_prompt(prober, SHORT), max(pace.longest_prompt, 1024))
        count = min(pace.most_users - 1, math.ceil(OVERFILL * tokens / output) + 1)
        if count * output > tokens:
            begin_s = pace.wait_s(SHORT) + count * (
                pace.prefill_s(SHORT) + pace.takes_one_prompt * pace.step_s(count)
            )
            others, last = [Ask(SHORT, output) for _ in range(count)], Ask(SHORT, 1, 2 * begin_s)
            patience_s = 3 * begin_s + 12 * pace.step_s(count)
            prober.seen.reserves_answers = prober.is_kept_waiting(last, others, patience_s)


@dataclass(frozen=True)
class Part:
    stage: Stage
    send: Callable[[Prober, Allowance], None]
    weight: float  # its share of what is left of the budget is in proportion to this
    title: str


PARTS = (
    Part("alone", alone, 9, "one request at a time"),
    Part("template", template, 0, "the chat template"),
    Part("users", users, 19, "more and more users"),
    Part("beside", beside, 16, "prompts beside running answers"),
    Part("packed", packed, 7, "many prompts at once"),
    Part("cache", cache, 6, "the prefix cache"),
    Part("branch", branch, 1.5, "prompts that branch"),
    Part("context", context, 13, "long contexts"),  # it overruns if the KV cache is small
    Part("crowded", crowded, 0, "a full KV cache"),
    Part("check", check, 19, "checking the fit"),
    Part("traffic", traffic, 9, "random traffic"),
    Part("recall", recall, 5, "how much the cache holds"),
    Part("repeated", repeated, 4, "prompts again"),
    Part("reserving", reserving, 1, "how it admits requests"),
)


def _has_hit(prober: Prober) -> bool:
    return len(prober.seen.of("cache")) > 1  # that stage goes on only after a hit


def _may_have_hit(request: Served, pace: Pace) -> bool:
    length = request.prompt_tokens
    is_quick = request.first_s - request.sent_s < pace.wait_s(length) - pace.prefill_s(length) / 2
    return bool(request.cached_tokens) or is_quick


def _after(prober: Prober, allowance: Allowance) -> Allowance:
    return Allowance(prober.left.seconds - allowance.seconds, prober.left.tokens - allowance.tokens)
