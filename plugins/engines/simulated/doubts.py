"""How far a prediction can be trusted: the profile's errors, and where a load went past the probe."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from inferlab import Finding, Run
from inferlab.simulation.profile import Coverage, Limits, Profile

MARGIN = 1.5  # a load may ask this many times as much as the probe did
LEAST_MEAN_ERROR, LEAST_TAIL_ERROR = 0.04, 0.12
WORDS = {
    "sequence_tokens": "tokens in a request",
    "requests_a_minute": "requests to a replica in a minute",
    "sequences": "sequences in a step",
    "step_tokens": "prompt tokens in a step",
    "kv_cache_tokens": "tokens in the KV cache",
    "prefix_cache_tokens": "tokens cached between two uses of a prefix",
}
TIME = re.compile(r"(mean|median|std|p\d+(?:\.\d+)?)_(e2el|ttft|ttfo|tpot|itl)_ms")
KIN = {"ttfo": "ttft", "itl": "tpot"}
PERCENT = {"mean": 50.0, "median": 50.0, "std": 90.0}  # a spread is made by the tail
RATE = re.compile(r"throughput|goodput|_per_s|usd|duration")
CACHE = re.compile(r"cache|preempt")


@dataclass(frozen=True)
class Excess:
    """Something of which a load asked far more than the probe did."""

    what: str
    asked: int
    probed: int

    @property
    def factor(self) -> float:
        return self.asked / self.probed

    def __str__(self) -> str:
        return f"{self.asked:,} {self.what} ({self.factor:.1f} times the probe's {self.probed:,})"


def excesses(peaks: Sequence[Coverage], probed: Profile, limits: Limits) -> list[Excess]:
    """`peaks` has one for each replica, and `limits` are those that were simulated."""
    covered = asdict(probed.covered)
    covered["kv_cache_tokens"] = max(covered["kv_cache_tokens"], probed.limits.kv_cache_tokens or 0)
    if limits.prefix_cache_tokens or limits.kv_cache_tokens:  # its size then says how long it remembers
        del covered["prefix_cache_tokens"]
    found = (
        Excess(WORDS[name], max(getattr(each, name) for each in peaks), most)
        for name, most in covered.items()
    )
    margins = (
        {WORDS["sequence_tokens"]: 1.0} if probed.refused_tokens else {}
    )  # it failed at some such length
    return [each for each in found if each.probed and each.factor > margins.get(each.what, MARGIN)]


def outside_profile(found: Sequence[Excess], run: Run, probed: Profile, limits: Limits) -> Iterator[Finding]:
    """One warning for all, as a table shows only one of each code for a point."""
    if sentences := list(_doubts(found, run, probed, limits)):
        yield Finding("outside_profile", ". Also, ".join(sentences), "warning")


def _doubts(found: Sequence[Excess], run: Run, probed: Profile, limits: Limits) -> Iterator[str]:
    gains_a_cache = limits.prefix_caching and not probed.limits.prefix_caching
    if found:
        yield (
            f"the load reached {' and '.join(map(str, found))}. The server may have a limit or a cost there "
            "that the probe never met, so the stated errors were widened. Measure such a load on the server, "
            "and give its results to `inferlab probe --add`"
        )
    options, records = run.options, run.completed
    changes_detokenizing = options.detokenize_candidates or not options.detokenize
    unprobed = {
        "no beam search, so each beam costs what a sequence does": options.beam_width > 1,
        "no request.n, so each sample costs what a sequence does": options.n > 1,
        "no images, so they cost nothing": any(record.request.has_images for record in records),
        "no logprobs, so they cost nothing": options.logprobs is not None,
        "no other way to detokenize, so that changes nothing": changes_detokenizing,
        "no prefix cache, so the one that is simulated is an ideal one": gains_a_cache,
    }
    if assumed := [what for what, is_asked in unprobed.items() if is_asked]:
        yield f"the probe measured {', and '.join(assumed)}. Only the server itself can show the real cost"
    if not (options.ignore_eos and probed.ignores_eos):
        remedy = (
            ", and request.ignore_eos=true" if probed.ignores_eos else ", as this server ends them at will"
        )
        mean = sum(record.output_len for record in records) / len(records)
        yield (
            f"every answer ran to its full length, {mean:,.0f} tokens on average, and the model may end "
            f"it sooner. Set dataset.output_len to the real length of answers{remedy}"
        )


def held_out_error(metric: str, profile: Profile, found: Sequence[Excess]) -> float | None:
    """That of the metric or its nearest kin. It grows by as much again with each doubling past the probe."""
    if not profile.errors or (CACHE.search(metric) and any(CACHE.search(each.what) for each in found)):
        return None
    widening = 1 + math.log2(max((each.factor for each in found), default=1))
    return widening * max(_error_of_kin(metric, profile.errors), _least_error(metric))


def _least_error(metric: str) -> float:
    """Which requests meet in a step is chance, so even one server differs by so much from run to run."""
    if not (time := TIME.search(metric)):
        return 0.0
    return LEAST_MEAN_ERROR if time[1] in ("mean", "median") else LEAST_TAIL_ERROR


def _error_of_kin(metric: str, errors: dict[str, float]) -> float:
    if metric in errors:
        return errors[metric]
    worst = max(errors.values())
    if own := TIME.search(metric):
        kin = [
            each for name in errors if (each := TIME.fullmatch(name)) and each[2] == KIN.get(own[2], own[2])
        ]
        nearest = min(kin, key=lambda each: abs(_rarity(each[1]) - _rarity(own[1])), default=None)
        return errors[nearest[0]] if nearest else worst
    if CACHE.search(metric) and "ideal" not in metric:  # its hits show in the time to the first token
        return errors.get("mean_ttft_ms", worst)
    if RATE.search(metric):
        return errors.get("output_throughput", worst)
    if metric.endswith(("_ms", "_s")):
        return errors.get("mean_e2el_ms", worst)
    return 0.0  # a count or a share, which the costs move only through the load's times


def _rarity(statistic: str) -> float:
    """p99 is as far from p90 as p99.9 is from p99."""
    return math.log(max(100 - (PERCENT.get(statistic) or float(statistic[1:])), 1e-6))
