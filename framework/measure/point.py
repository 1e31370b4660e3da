"""One resolved config, as plain objects."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from inferlab.contracts.audits import Target
from inferlab.contracts.declarations import Secret, declared
from inferlab.contracts.engines import Handle, Launch
from inferlab.contracts.metrics import MetricPlugin
from inferlab.contracts.options import LoadOptions, RequestOptions
from inferlab.contracts.protocols import Client, Dataset, Engine, Metric
from inferlab.contracts.specs import SMALL_MODEL, ClientSpec, DatasetSpec, EngineSpec, spec_of


@dataclass(frozen=True)
class Question:
    """What a sweep asks of its loads, which decides how long they must be."""

    percent: float | None = None  # the most extreme percentile in a limit or the pick; p1 counts as 99
    limits: Mapping[str, float] = field(default_factory=dict)  # of a capacity search, whose points are trials
    settles_slowly: bool = False  # a shorter load has shown that its opening lasts


@dataclass(frozen=True)
class Point:
    """Everything that one measurement depends on."""

    dataset: Dataset
    client: Client
    engine: Engine
    metrics: Mapping[str, Metric]
    model: str | None = field(default=None, metadata={"unset_means": SMALL_MODEL})
    """The model's hub name or folder. Unset, it is a small model, or the one that a running server lists."""
    tokenizer: str | None = None
    """The tokenizer's hub name or folder, loaded only if something needs it. Null means the model's."""
    seed: int = 0
    """The seed for prompts, lengths and arrival times."""
    request: RequestOptions = field(default_factory=RequestOptions)
    load: LoadOptions = field(default_factory=LoadOptions)
    automatic_metrics: Mapping[str, Metric] = field(default_factory=dict)  # each joins loads that it suits
    question: Question = field(default_factory=Question)
    overridden: frozenset[str] = frozenset()  # keys that were set, perhaps to their defaults
    width_is_set: bool = True  # if false, `request.beam_width` is 1 only until the model's own is known

    @cached_property
    def dataset_spec(self) -> DatasetSpec:
        return spec_of(self.dataset, DatasetSpec)

    @cached_property
    def client_spec(self) -> ClientSpec:
        return spec_of(self.client, ClientSpec)

    @cached_property
    def engine_spec(self) -> EngineSpec:
        return spec_of(self.engine, EngineSpec)

    @cached_property
    def auditors(self) -> dict[str, MetricPlugin]:
        """The metrics that score answers once the engines have stopped."""
        plugins = {}
        for name, metric in self.metrics.items():
            with suppress(Exception):  # a plugin that is broken says so when it measures
                plugins[name] = spec_of(metric, MetricPlugin)
        return {name: plugin for name, plugin in plugins.items() if plugin.auditor}

    def target(self, handle: Handle | None) -> Target:
        return Target(self.requested_model or (handle.model if handle else ""), self.tokenizer, handle)

    def check_target(self, handle: Handle | None) -> None:
        """An auditor may refuse a model or a server. A simulation leaves it nothing to score."""
        for plugin in self.auditors.values():
            if plugin.check_target and not (handle and handle.simulation):
                plugin.check_target(self.target(handle))

    @property
    def requested_model(self) -> str:
        """Empty if the choice is left to a running server."""
        return self.model or self.engine_spec.default_model

    @property
    def model_name(self) -> str:
        """What a config shows until a server has named its own."""
        return self.requested_model or SMALL_MODEL

    @property
    def sizes_itself(self) -> bool:
        """Whether its dataset can make any number of prompts, and was told none."""
        return self.dataset_spec.with_num_prompts is not None and self.dataset_spec.num_prompts is None

    def prompts_for(self, size: int) -> int:
        """How many prompts make `size` sessions, as a client may send several prompts as one request."""
        return size * self.client_spec.batch_size

    def dataset_of(self, size: int) -> Dataset:
        resize = self.dataset_spec.with_num_prompts
        return resize(self.prompts_for(size)) if resize and self.sizes_itself else self.dataset

    def with_model_width(self, width: int) -> "Point":
        """With the model's own beam width, unless its requests set one or ask for what no search gives."""
        request = self.request
        if self.width_is_set or request.samples or request.has_own_search or not self.client_spec.generates:
            return self
        return replace(self, request=replace(request, beam_width=width))

    def for_speculation(self) -> "Point":
        """With prompts that suit a server that speculates. It is this point itself if its own do."""
        adapt = self.dataset_spec.for_speculation
        dataset = adapt() if adapt else self.dataset
        return self if dataset == self.dataset else replace(self, dataset=dataset)

    @property
    def in_process(self) -> bool:
        """Whether the client needs the engine in this process."""
        return self.client_spec.in_process

    @property
    def secret_keys(self) -> list[str]:
        """The options that its plugins declare as secrets."""
        plugins: dict[str, Any] = {"dataset": self.dataset, "client": self.client, "engine": self.engine}
        plugins |= {f"metric.{name}": metric for name, metric in self.metrics.items()}
        return [
            f"{group}.{name}" for group, each in plugins.items() for name in declared(each.__class__, Secret)
        ]

    def launch(self, log_path: Path) -> Launch:
        return Launch(self.requested_model, log_path, self.in_process, self.client_spec.headers)
