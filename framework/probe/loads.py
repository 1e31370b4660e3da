"""The shapes of the probe's loads. Each fills the allowance that it is given, at the pace seen so far."""

import math
from dataclasses import replace

import numpy as np

from inferlab.probe.observations import Load, Stage
from inferlab.probe.pace import Pace
from inferlab.probe.prober import Allowance, Prober
from inferlab.probe.prompts import Ask

SHORT, TINY = 24, 8  # tokens of a prompt that is only there to start an answer
LONGEST_PROMPT = 131_072
STAGGERED = 0.8  # of a burst's answers end one after another, and the rest together
CLOSEST_ENDS, MOST_STAGGERED_STEPS = 0.25, 260
MOST_CHUNKS_PER_S = 40_000  # past this, the times would be those of one client process
CROWDED_STEPS = 4  # for which a prompt has no room
UTILIZATION = 0.55  # of the loads with random arrivals


def burst(prober: Prober, count: int, prompt_tokens: int, apart: float) -> bool:
    """So many requests at once, whose answers end so many steps apart."""
    places = np.minimum(np.random.default_rng(0).permutation(count), STAGGERED * count)
    pace = Pace(prober.seen)
    steps = _together(count, pace) + apart * places
    return bool(
        prober.send("users", [[Ask(prompt_tokens, answer_tokens(prober, pace, each))] for each in steps])
    )


def affords_burst(count: int, allowance: Allowance, pace: Pace) -> bool:
    seconds = count * pace.prefill_s(TINY) + _together(count, pace) * pace.step_s(count)
    tokens = count * (TINY + _together(count, pace) * pace.tokens_per_step)
    is_readable = count / pace.step_s(count) <= MOST_CHUNKS_PER_S
    return is_readable and seconds <= allowance.seconds and tokens <= allowance.tokens


def steps_apart(count: int, allowance: Allowance, pace: Pace) -> float:
    """The most steps between the ends of a burst's answers that the allowance has room for."""
    fixed_s = count * pace.prefill_s(SHORT) + _together(count, pace) * pace.step_s(count)
    by_time = (allowance.seconds - fixed_s) / pace.step_s(0.6 * count)
    by_tokens = ((allowance.tokens / count - SHORT) / pace.tokens_per_step - _together(count, pace)) / 0.6
    return min(min(by_time, by_tokens, MOST_STAGGERED_STEPS) / (STAGGERED * count), 12)


def _together(count: int, pace: Pace) -> float:
    """The steps that the shortest answer takes, so that all have begun before one ends."""
    return 14 + count * (1 if pace.takes_one_prompt else 1 / 24)


def long_prompts(prober: Prober, allowance: Allowance) -> Load | None:
    pace = Pace(prober.seen)
    tokens = min(0.6 * allowance.seconds * prompt_rate(pace, 4096), 0.8 * allowance.tokens)
    wanted = max(clamped(3, tokens / 512, 32), int(tokens / pace.longest_prompt))
    count = min(wanted, pace.most_users)
    chunks = min(tokens, count * pace.longest_prompt) * (pace.steps_per_prompt_token or 0)
    held = (
        12 + count * pace.takes_one_prompt + min(chunks, 0.5 * allowance.seconds / pace.step_s(count))
    )  # until the last prompt is in
    apart = min(0.25 * allowance.seconds / pace.step_s(count) / count, 6)
    outputs = [answer_tokens(prober, pace, held + place * apart) for place in range(count)]
    length = int(min(tokens / count, pace.longest_prompt, room_for_prompt(prober, outputs[-1])))
    return prober.send("context", [[Ask(max(SHORT, length), output)] for output in outputs])


def crowd(prober: Prober, held_tokens: int, chunk: int, length: int, allowance: Allowance) -> None:
    """Some requests hold so many tokens for a few steps, while a prompt of this length waits behind them."""
    pace, count = Pace(prober.seen), math.ceil(held_tokens / chunk)
    if not 0 < count < pace.most_users:
        return
    each = held_tokens // count
    seconds = count * pace.wait_s(each) + CROWDED_STEPS / 2 * pace.wait_s(chunk) + pace.wait_s(length)
    if seconds <= allowance.seconds:
        output = answer_tokens(prober, pace, count + CROWDED_STEPS)
        holders = [[Ask(each, output)] for _ in range(count)]
        prober.send("crowded", [*holders, [Ask(length, 1, pace.wait_s(each) / 2)]])


def one_by_one(prober: Prober, others: int, allowance: Allowance) -> None:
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
    with_others(prober, "beside", others, [asks], allowance, steps=7 * len(asks))


def with_others(
    prober: Prober, stage: Stage, others: int, sessions: list[list[Ask]], allowance: Allowance, steps: float
) -> None:
    """The others begin first, and should last for so many steps besides those that the prompts add."""
    tokens = sum(ask.prompt_tokens - ask.shared_tokens for each in sessions for ask in each)
    step_s = (pace := Pace(prober.seen)).step_s(others)
    unknown = min(tokens / 256, 0.25 * allowance.seconds / step_s)
    chunks = unknown if pace.steps_per_prompt_token is None else 1.2 * tokens * pace.steps_per_prompt_token
    begin_s = pace.wait_s(SHORT) + 1.5 * others * pace.prefill_s(SHORT) + 0.002 * others + 6 * step_s
    output = answer_tokens(prober, pace, begin_s / step_s + min(steps + chunks, allowance.seconds / step_s))
    lasting = [[Ask(SHORT, output)] for _ in range(others)]
    later = [[replace(first, wait_s=begin_s + first.wait_s), *rest] for first, *rest in sessions]
    prober.send(stage, lasting + later)


def random_arrivals(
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
    steps = clamped(4, answer_share * allowance.seconds / pace.step_s(1), 160)
    batch = min(pace.most_users, 64)
    rate = UTILIZATION / (pace.prefill_s(prompt) + steps * pace.step_s(batch) / batch)
    sending_s = (0.9 - 2.5 * answer_share) * allowance.seconds
    count = clamped(4, min(rate * sending_s, allowance.tokens / (prompt + steps * pace.tokens_per_step)), 600)
    gaps_s = draw.gamma(burstiness, 1, count)
    times_s = (gaps_s.cumsum() - gaps_s[0]) / gaps_s.mean() / rate
    prompts, answers = (np.clip(draw.lognormal(-0.2, 0.7, count), 0.1, most) for most in (3, 2))
    sessions = []
    for time_s, asked, answer in zip(
        times_s, prompts / prompts.mean(), answers / answers.mean(), strict=True
    ):
        output = answer_tokens(prober, pace, 2 + answer * steps)
        sessions.append(
            [Ask(clamped(8, asked * prompt, room_for_prompt(prober, output)), output, float(time_s))]
        )
    prober.send(stage, sessions)


def answer_tokens(prober: Prober, pace: Pace, steps: float) -> int:
    """The length of an answer that takes so many steps, as far as half the context allows."""
    return int(min(steps * pace.tokens_per_step, prober.context_len / 2))


def room_for_prompt(prober: Prober, output_tokens: int) -> int:
    """The longest prompt to plan. A template, and text that encodes longer than planned, must still fit."""
    room = (prober.context_len - output_tokens - 64) / max(1.0, prober.seen.tokens_per_word) * 0.97
    return int(min(max(room, SHORT), LONGEST_PROMPT))


def prompt_rate(pace: Pace, length: int) -> float:
    return (length := min(length, pace.longest_prompt)) / pace.prefill_s(length)


def clamped(least: float, value: float, most: float) -> int:
    return int(max(least, min(value, most)))
