"""What a metric plugin declares: each metric that it gives, and its optional members."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, replace
from importlib.resources import files
from typing import ClassVar, Literal, get_args

import yaml
from numpy.typing import ArrayLike

from inferlab.contracts.audits import Auditor, Target
from inferlab.contracts.engines import Handle
from inferlab.contracts.findings import Finding
from inferlab.contracts.records import Record
from inferlab.contracts.requests import Request
from inferlab.contracts.run import Run

Direction = Literal["higher", "lower", "neither"]


@dataclass(frozen=True)
class MetricSpec:
    """One metric that a plugin gives. Results store it, so they read the same without the plugin.

    What is left at `auto` follows from the name: `slowest_ms` is "slowest", in ms, and lower is better.
    """

    SHARE: ClassVar[str] = "0 to 1"  # as a unit, a range stands on axes and not after numbers

    name: str
    unit: str = "auto"
    better: Direction | Literal["auto"] = "auto"
    title: str = "auto"  # as it stands in a sentence, such as "mean latency"
    _: KW_ONLY
    needs: str = ""  # what a load must have for it, as an error says it: "It needs a stream"
    number_in: str = ""  # the plugin's option that lists the number in its name, such as the 99 of p99
    shown_with: tuple[str, ...] = ()  # codes of findings. Where there is one, the table shows this metric
    ranks_answers: bool = False  # true keeps it out of the table unless requests have several answers
    per_request: str = ""  # the fairer metric where requests have several answers, whose tokens all count
    needs_capacity: str = ""  # "cost" or the like, if at a set arrival rate it shows only that rate
    # The framework works this one out: the share of the best answers that equal the baseline point's.
    is_agreement: bool = False
    # For a judgement, which is 0, 1 or absent if it is undecided: the words for 0 and for 1.
    outcomes: tuple[str, ...] = ()
    is_gated: bool = True  # false keeps a bare `--fail-if-worse` off it, as a percentage of it says little

    def __post_init__(self) -> None:
        for member, default in CONVENTIONS.defaults(self.name).items():
            if getattr(self, member) == getattr(MetricSpec, member):
                object.__setattr__(self, member, default)
        if self.better not in get_args(Direction):
            raise ValueError(f"{self.name}: better must be higher, lower or neither, not {self.better!r}")

    @property
    def sign(self) -> int:
        """1 if more is better, -1 if less is, and otherwise 0."""
        return {"higher": 1, "lower": -1}.get(self.better, 0)

    def is_like(self, name: str) -> bool:
        """Whether another number in the option `number_in` would give a metric of that name."""
        return bool(self.number_in and re.fullmatch(re.sub(r"[\d.]+", r"[\\d.]+", self.name, count=1), name))


@dataclass(frozen=True)
class Series:
    """Values over the time of a load. The report draws those of one title together, below the latencies."""

    title: str  # as it stands in a sentence, such as "running requests"
    times_s: Sequence[float]  # from the start of the load, as a record's are
    values: Sequence[float]
    unit: str = ""
    replica: int | None = None  # if they are of one server of a fleet


@dataclass(frozen=True)
class CorpusScore:
    """The bootstrap of a metric that scores all answers together, and so is no mean over prompts.

    For one `corpus`, each resample must draw the same prompts in every load. That pairs any two points.
    """

    resamples: Sequence[float]  # the score of each
    size: int  # how many prompts were scored
    corpus: str  # a digest of what the answers were held against, in order
    signature: str  # how it was scored. Scores with different ones are not compared


@dataclass(frozen=True)
class MetricPlugin:
    """A metric plugin's members. Only `measure` is required."""

    measure: Callable[[Run], Mapping[str, float]]
    metric_specs: Sequence[MetricSpec] = ()  # one for each metric that it may give
    # Adds to the verdict. It gets the load, and what `measure` gave for it.
    check_run: Callable[[Run, Mapping[str, float]], Iterable[Finding]] | None = None
    # Whether it joins a load of these requests unasked, with its default options.
    suits_load: Callable[[Sequence[Request]], bool] | None = None
    suits_engine: Callable[[Handle], bool] | None = None  # the same, for any load of this engine
    # Surrounds the load, without the warm-ups. What it yields is `run.watched`.
    watch: Callable[[Handle], AbstractContextManager[object]] | None = None
    samples: bool = False  # true makes its watch the last to start and the first to end
    headline: Sequence[str] | None = None  # the metrics that tables show, in place of the first
    headline_for: Callable[[Run], Sequence[str]] | None = None  # the same, if they depend on the load
    better: Mapping[str, Direction] = field(default_factory=dict)  # directions alone, in place of specs
    # Before any load: the metrics that it may give, if not all of its specs. It raises ConfigError for
    # requests that it cannot judge. There are no requests yet if the dataset needs the engine's tokenizer.
    expected_names: Callable[[Sequence[Request]], Iterable[str]] | None = None
    # The scores whose means `measure` gives. Their intervals are then over prompts, and not repeats.
    score_request: Callable[[Record], Mapping[str, float]] | None = None
    # For those of its metrics that score all answers together. Their intervals are then the bootstrap's.
    score_corpus: Callable[[Run], Mapping[str, CorpusScore]] | None = None
    # The samples behind `mean_NAME` and `p99_NAME`, by NAME and in the order sent. They give the bounds.
    distributions: Callable[[Run], Mapping[str, ArrayLike]] | None = None
    series: Callable[[Run], Iterable[Series]] | None = None  # what it saw over time, for the report
    # For scoring that must not disturb the load. `keep` gives what is stored of a load for it, and `auditor`
    # surrounds the scoring of all that was kept, after the sweep's engines have stopped.
    keep: Callable[[Run, Target], bytes] | None = None
    auditor: Callable[[], AbstractContextManager[Auditor]] | None = None
    check_target: Callable[[Target], None] | None = None  # before any load; it raises ConfigError

    @property
    def is_automatic(self) -> bool:
        return bool(self.suits_load or self.suits_engine)

    def suits(self, requests: Sequence[Request], handle: Handle | None) -> bool:
        """Whether it joins unasked. Before the engine has started, whether it may."""
        if self.suits_load and self.suits_load(requests):
            return True
        return self.suits_engine is not None and (handle is None or self.suits_engine(handle))

    def specs(self, given: Iterable[str] = ()) -> dict[str, MetricSpec]:
        """Those that it declares, and the default ones of the other metrics that it has given."""
        specs = {name: MetricSpec(name) for name in given} | {spec.name: spec for spec in self.metric_specs}
        return {
            name: replace(spec, better=self.better.get(name, spec.better)) for name, spec in specs.items()
        }

    def foresee(self, requests: Sequence[Request]) -> list[str] | None:
        """The metrics that may come of these requests, or None if it does not say."""
        if self.expected_names:
            return list(self.expected_names(requests))
        return [spec.name for spec in self.metric_specs if not spec.is_agreement] or None


@dataclass(frozen=True)
class Conventions:
    """conf/metrics.yaml, which explains each field."""

    unit_of_suffix: dict[str, str]
    better: dict[str, str]
    needs_capacity: dict[str, str]
    latency: str
    token_time: str
    request_rate: str
    token_rate: str
    request_cost: str
    tails: list[str]
    gated: list[str]
    completed_requests: str
    measured_requests: str
    completed_sessions: str
    input_tokens: str
    labels: dict[str, list[str]]
    synthetic_before_0_3: list[str]

    def defaults(self, name: str) -> dict[str, str]:
        """What a name alone says of a metric, or of a config key on a chart's axis."""
        words = [word.upper() if word in ("cpu", "gpu") else word for word in name.split(".")[-1].split("_")]
        unit = MetricSpec.SHARE if words[-1] == "share" else ""
        if len(words) > 1 and words[-1] in self.unit_of_suffix and words[-2] != "per":
            unit = self.unit_of_suffix[words.pop()]
        title, unit = self.labels.get(name, (" ".join(words), unit))
        better, needs_capacity = (
            next((value for value, pattern in patterns.items() if re.search(pattern, name)), "")
            for patterns in (self.better, self.needs_capacity)
        )
        return {"title": title, "unit": unit, "better": better or "neither", "needs_capacity": needs_capacity}


CONVENTIONS = Conventions(**yaml.safe_load(files("inferlab.conf").joinpath("metrics.yaml").read_bytes()))
