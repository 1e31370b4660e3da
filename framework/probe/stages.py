"""The probe's loads. Each stage isolates a part of the model, and is sized by the earlier ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from inferlab.probe.observations import Load, Stage
from inferlab.probe.pace import Pace
from inferlab.probe.prober import Allowance, Prober
from inferlab.probe.prompts import CHUNK_TOKENS, Ask

SHORT, TINY = 24, 8  # tokens of a prompt that is only there to start an answer
LONGEST_PROMPT = 131_072
# Each is a little above a power of two, so that a limit at that power shows.
USERS = (5, 20, 80, 320, 1100)
STAGGERED = 0.8  # of a burst's answers end one after another, and the rest together
CLOSEST_ENDS, MOST_STAGGERED_STEPS = 0.25, 260
IN_SUCCESSION_S = 0.002  # apart, so that they keep their order
MOST_CHUNKS_PER_S = 40_000  # past this, the times would be those of one client process
UTILIZATION = 0.55  # of the loads with random arrivals


def alone(prober: Prober, allowance: Allowance) -> None:
    prober.send("alone", [[Ask(SHORT, 24)]])
    length = 70  # no round number, which a server that pads would favour
    while prober.seen.loads:
        if not prober.send("alone", [[Ask(length, 12)]]):  # perhaps past a context that it does not state
            prober.context_len = min(prober.context_len, max(512, Pace(prober.seen).longest_prompt))
            break
        pace = Pace(prober.seen)
        affordable = length * (0.5 * allowance.seconds / pace.wait_s(length)) ** 0.75
        longer = int(min(4 * length, affordable, allowance.tokens / 2, LONGEST_PROMPT, _room(prober, 12)))
        if longer < 1.3 * length:
            break
        length = longer
    if prober.seen.loads:
        pace, lengths = Pace(prober.seen), [9, 20, 45, 90, 150]
        rounds = _between(1, 0.15 * allowance.seconds / sum(map(pace.wait_s, lengths)), 4)
        prober.send("alone", [[Ask(min(n, pace.longest_prompt), 2) for n in lengths * rounds]])


def users(prober: Prober, allowance: Allowance) -> None:
    """Short bursts show how many run at once. Longer ones, whose answers end one after another, then show
    every size of batch up to that."""
    end = _after(prober, allowance)
    for wanted in USERS:
        pace, left = Pace(prober.seen), _after(prober, end)
        sizes = (n for n in (wanted, wanted // 2) if _is_affordable(n, left * 0.45, pace))
        count = next(sizes, wanted if wanted == USERS[0] else 0)
        if not (count and _burst(prober, count, TINY, 0)) or count < wanted or Pace(prober.seen).max_num_seqs:
            break
    pace, left = Pace(prober.seen), _after(prober, end)
    sizes = (n for n in range(pace.most_users, 1, -1) if _apart(n, left * 0.6, pace) >= CLOSEST_ENDS)
    most = next(sizes, 1)
    for count, share in ((most // 12, 0.1), (most // 3, 0.25), (most, 0.6)):
        if count > 1:
            _burst(prober, count, SHORT, max(_apart(count, left * share, pace), CLOSEST_ENDS))


def beside(prober: Prober, allowance: Allowance) -> None:
    """The others' streams show whether a prompt is split, in what chunks, and whether they must wait."""
    if (most := Pace(prober.seen).most_users) > 1:
        _one_by_one(prober, 1, allowance * 0.62)
        _one_by_one(prober, min(most - 1, 48), allowance * 0.38)


def packed(prober: Prober, allowance: Allowance) -> None:
    """Many prompts in quick succession. A few long ones among them show whether a prompt is ever split."""
    pace, draw = Pace(prober.seen), np.random.default_rng(0)
    tokens = min(0.8 * allowance.seconds * _prompt_rate(pace, 2048), allowance.tokens)
    long = min(tokens / 5, pace.longest_prompt)
    short = _between(32, (tokens - 2 * long) / 36, min(1024, pace.longest_prompt / 1.5))
    lengths = (short * draw.uniform(0.5, 1.5, _between(6, (tokens - 2 * long) / short, 96))).tolist()
    lengths.insert(len(lengths) // 6 + 1, long)
    lengths.insert(2 * len(lengths) // 3, 0.8 * long)
    sessions = [[Ask(int(length), 1, IN_SUCCESSION_S * place)] for place, length in enumerate(lengths)]
    if pace.most_users > 1:
        _with_others(prober, "packed", 1, sessions, allowance, steps=8 + len(sessions) / 3)


def context(prober: Prober, allowance: Allowance) -> None:
    """Shows what it costs to attend to long prompts, and whether they all fit the KV cache.

    A small load comes first, as one that is many times the cache would take too long.
    """
    for share in (0.22, 0.78):
        load = _long_prompts(prober, allowance * share)
        if load is None or prober.seen.timeline(load).plateau():
            return


def cache(prober: Prober, allowance: Allowance) -> None:
    pace = Pace(prober.seen)
    length = min(pace.prompt_for(allowance.seconds / 4), int(allowance.tokens / 8), _room(prober, 600))
    shared = max(CHUNK_TOKENS, length // CHUNK_TOKENS * CHUNK_TOKENS)
    first = Ask(shared + 16, 4)
    again = [Ask(shared + new, 1, repeats=first, shared_tokens=shared) for new in (16, 48, 256, 32) * 2]
    load = prober.send("cache", [[first, again[0]]])
    if load and load.served[1].first_s - load.served[1].sent_s < pace.wait_s(shared) / 2:
        # Beside another stream, it shows whether a long cached prompt holds up the server, or only itself.
        prober.send("cache", [again[1:4]])
        if pace.most_users > 1:
            later = [replace(ask, wait_s=3 * pace.step_s(1)) for ask in again[4:]]
            _with_others(
                prober, "cache", 1, [later], allowance, steps=40 + 0.3 * pace.wait_s(shared) / pace.step_s(1)
            )
        answer = _tokens(prober, pace, _between(64, 0.3 * allowance.seconds / pace.step_s(1), 192))
        # With few new tokens, computing the answer again might hide in the time to read the weights.
        prober.send("cache", [[Ask(CHUNK_TOKENS, answer), Ask(2 * answer, 2, continues=True)]])


def traffic(prober: Prober, allowance: Allowance) -> None:
    _random_arrivals(prober, "traffic", allowance, prompt_steps=8, answer_share=0.06, burstiness=1.0)


def check(prober: Prober, allowance: Allowance) -> None:
    """Two loads that are unlike the others: bursts of long prompts, and a steady flow of long answers."""
    _random_arrivals(prober, "check", allowance * 0.5, prompt_steps=20, answer_share=0.025, burstiness=0.5)
    _random_arrivals(prober, "check", allowance * 0.5, prompt_steps=4, answer_share=0.12, burstiness=2.0)


def recall(prober: Prober, allowance: Allowance) -> None:
    """From the latest to the earliest, as a prompt that is computed again drives out the oldest."""
    if len(prober.seen.of("cache")) < 2:
        return
    pace, ages = Pace(prober.seen), np.geomspace(0.02, 1, 20) * prober.cached_tokens
    head = max(
        CHUNK_TOKENS, min(pace.prompt_for(allowance.seconds / 30), 1024) // CHUNK_TOKENS * CHUNK_TOKENS
    )
    earlier = [(ask, prober.cached_tokens - at) for ask, at in prober.history if ask.prompt_tokens >= head]
    nearest = (min(earlier, key=lambda pair: abs(pair[1] - age))[0] for age in ages if earlier)
    if asks := [Ask(head + 8, 1, repeats=ask, shared_tokens=head) for ask in dict.fromkeys(nearest)]:
        prober.send("recall", [asks])


@dataclass(frozen=True)
class Part:
    stage: Stage
    send: Callable[[Prober, Allowance], None]
    weight: float  # its share of what is left of the budget is in proportion to this
    title: str


PARTS = (
    Part("alone", alone, 9, "one request at a time"),
    Part("users", users, 19, "more and more users"),
    Part("beside", beside, 16, "prompts beside running answers"),
    Part("packed", packed, 7, "many prompts at once"),
    Part("context", context, 13, "long contexts"),
    Part("cache", cache, 7, "the prefix cache"),
    Part("traffic", traffic, 9, "random traffic"),
    Part("check", check, 19, "checking the fit"),
    Part("recall", recall, 5, "how much the cache holds"),
)


def _burst(prober: Prober, count: int, prompt_tokens: int, apart: float) -> bool:
    """So many requests at once, whose answers end so many steps apart."""
    places = np.minimum(np.random.default_rng(0).permutation(count), STAGGERED * count)
    pace, steps = Pace(prober.seen), _together(count) + apart * places
    return bool(prober.send("users", [[Ask(prompt_tokens, _tokens(prober, pace, each))] for each in steps]))


def _is_affordable(count: int, allowance: Allowance, pace: Pace) -> bool:
    seconds = count * pace.prefill_s(TINY) + _together(count) * pace.step_s(count)
    tokens = count * (TINY + _together(count) * pace.tokens_per_step)
    is_readable = count / pace.step_s(count) <= MOST_CHUNKS_PER_S
    return is_readable and seconds <= allowance.seconds and tokens <= allowance.tokens


def _apart(count: int, allowance: Allowance, pace: Pace) -> float:
    """The most steps between the ends of a burst's answers that the allowance has room for."""
    fixed_s = count * pace.prefill_s(SHORT) + _together(count) * pace.step_s(count)
    by_time = (allowance.seconds - fixed_s) / pace.step_s(0.6 * count)
    by_tokens = ((allowance.tokens / count - SHORT) / pace.tokens_per_step - _together(count)) / 0.6
    return min(min(by_time, by_tokens, MOST_STAGGERED_STEPS) / (STAGGERED * count), 12)


def _together(count: int) -> float:
    """The steps that the shortest answer takes, so that all have begun before one ends."""
    return 14 + count / 24


def _long_prompts(prober: Prober, allowance: Allowance) -> Load | None:
    pace = Pace(prober.seen)
    tokens = min(0.6 * allowance.seconds * _prompt_rate(pace, 4096), 0.8 * allowance.tokens)
    wanted = max(_between(3, tokens / 512, 32), int(tokens / pace.longest_prompt))
    count = min(wanted, pace.most_users)
    chunks = min(tokens, count * pace.longest_prompt) * (pace.steps_per_prompt_token or 0)
    held = 12 + min(chunks, 0.5 * allowance.seconds / pace.step_s(count))  # until the last prompt is in
    apart = min(0.25 * allowance.seconds / pace.step_s(count) / count, 6)
    outputs = [_tokens(prober, pace, held + place * apart) for place in range(count)]
    length = int(min(tokens / count, pace.longest_prompt, _room(prober, outputs[-1])))
    return prober.send("context", [[Ask(max(SHORT, length), output)] for output in outputs])


def _one_by_one(prober: Prober, others: int, allowance: Allowance) -> None:
    pace = Pace(prober.seen)
    step_s, seconds = pace.step_s(others), 0.7 * allowance.seconds - others * pace.prefill_s(SHORT)
    longest = max(32, min(pace.prompt_for(seconds / 4), int(allowance.tokens / 5)))
    ladder = np.geomspace(longest, 16, 14).astype(int).tolist()
    pauses_s = step_s * np.random.default_rng(0).uniform(2.5, 4.5, 64)
    asks, tokens = list[Ask](), 0.0
    for length, pause_s in zip(ladder * 4, pauses_s, strict=False):
        seconds, tokens = seconds - pace.wait_s(length) - pause_s, tokens + length
        if len(asks) > 4 and (seconds < 0 or tokens > 0.7 * allowance.tokens):
            break
        asks.append(Ask(length, 1, float(pause_s)))
    _with_others(prober, "beside", others, [asks], allowance, steps=7 * len(asks))


def _with_others(
    prober: Prober, stage: Stage, others: int, sessions: list[list[Ask]], allowance: Allowance, steps: float
) -> None:
    """The others begin first, and should last for so many steps besides those that the prompts add."""
    pace, tokens = (
        Pace(prober.seen),
        sum(ask.prompt_tokens - ask.shared_tokens for each in sessions for ask in each),
    )
    step_s = pace.step_s(others)
    unknown = min(tokens / 256, 0.25 * allowance.seconds / step_s)
    chunks = unknown if pace.steps_per_prompt_token is None else 1.2 * tokens * pace.steps_per_prompt_token
    begin_s = pace.wait_s(SHORT) + 1.5 * others * pace.prefill_s(SHORT) + 0.002 * others + 6 * step_s
    output = _tokens(prober, pace, begin_s / step_s + min(steps + chunks, allowance.seconds / step_s))
    lasting = [[Ask(SHORT, output)] for _ in range(others)]
    later = [[replace(first, wait_s=begin_s + first.wait_s), *rest] for first, *rest in sessions]
    prober.send(stage, lasting + later)


def _random_arrivals(
    prober: Prober,
    stage: Stage,
    allowance: Allowance,
    prompt_steps: float,
    answer_share: float,
    burstiness: float,
) -> None:
    """A mean prompt takes as long as `prompt_steps`, and a mean answer `answer_share` of the load's time."""
    pace, draw = Pace(prober.seen), np.random.default_rng(len(prober.seen.loads))
    prompt = max(SHORT, pace.prompt_for(min(prompt_steps * pace.step_s(1), allowance.seconds / 25)))
    prompt = min(prompt, max(SHORT, pace.longest_prompt // 3))
    steps, batch = (
        _between(4, answer_share * allowance.seconds / pace.step_s(1), 160),
        min(pace.most_users, 64),
    )
    rate = UTILIZATION / (pace.prefill_s(prompt) + steps * pace.step_s(batch) / batch)
    sending_s = (0.9 - 2.5 * answer_share) * allowance.seconds
    count = _between(
        4, min(rate * sending_s, allowance.tokens / (prompt + steps * pace.tokens_per_step)), 600
    )
    gaps_s = draw.gamma(burstiness, 1, count)
    times_s = (gaps_s.cumsum() - gaps_s[0]) / gaps_s.mean() / rate
    prompts, answers = (np.clip(draw.lognormal(-0.2, 0.7, count), 0.1, most) for most in (3, 2))
    sessions = []
    for time_s, asked, answer in zip(
        times_s, prompts / prompts.mean(), answers / answers.mean(), strict=True
    ):
        output = _tokens(prober, pace, 2 + answer * steps)
        sessions.append([Ask(_between(8, asked * prompt, _room(prober, output)), output, float(time_s))])
    prober.send(stage, sessions)


def _tokens(prober: Prober, pace: Pace, steps: float) -> int:
    """The length of an answer that takes so many steps, as far as half the context allows."""
    return int(min(steps * pace.tokens_per_step, prober.context_len / 2))


def _room(prober: Prober, output_tokens: int) -> int:
    """The longest prompt to plan. A template, and text that encodes longer than planned, must still fit."""
    room = (prober.context_len - output_tokens - 64) / max(1.0, prober.seen.tokens_per_word) * 0.97
    return int(min(max(room, SHORT), LONGEST_PROMPT))


def _prompt_rate(pace: Pace, length: int) -> float:
    return (length := min(length, pace.longest_prompt)) / pace.prefill_s(length)


def _after(prober: Prober, allowance: Allowance) -> Allowance:
    return Allowance(prober.left.seconds - allowance.seconds, prober.left.tokens - allowance.tokens)


def _between(least: float, value: float, most: float) -> int:
    return int(max(least, min(value, most)))
