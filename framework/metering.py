"""Runs a point's metrics around a load and after it. One that fails takes nothing from the others."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from inferlab.contracts import Metric
from inferlab.errors import ConfigError, describe
from inferlab.machine import CoreUse, CoreWatch
from inferlab.records import Handle, Run
from inferlab.verdict.findings import Finding


class Meters:
    """The metrics of one measurement."""

    def __init__(
        self, metrics: Mapping[str, Metric], handle: Handle, found: Callable[[Finding], None]
    ) -> None:
        self.cores: CoreUse | None = None
        self._metrics, self._handle, self._found = metrics, handle, found
        self._watched: dict[str, object] = {}
        self._failed: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Those that sample the machine go last, so that what the others do first is not in their figures."""
        order = sorted(self._metrics, key=lambda name: (getattr(self._metrics[name], "samples", False), name))
        with ExitStack() as stack:
            for name in order:
                stack.enter_context(self._watch(name))
            cores = CoreWatch(self._handle) if self._handle.pid else None
            yield
            self.cores = cores.use() if cores else None

    def measure(self, run: Run) -> dict[str, dict[str, float]]:
        """The numbers of each metric."""
        numbers = {}
        for name, metric in self._metrics.items():
            if name not in self._failed:
                with self._noting_failure(name):
                    given = metric.measure(replace(run, watched=self._watched.get(name)))
                    numbers[name] = self._finite({key: float(value) for key, value in given.items()})
        return numbers

    @contextmanager
    def _watch(self, name: str) -> Iterator[None]:
        entered = ExitStack()
        if watch := getattr(self._metrics[name], "watch", None):
            with self._noting_failure(name, unless=ConfigError):  # nothing is measured yet, so none is lost
                self._watched[name] = entered.enter_context(watch(self._handle))
        try:
            yield
        finally:
            with self._noting_failure(name):
                entered.close()

    @contextmanager
    def _noting_failure(self, name: str, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except Exception as error:
            self._failed.add(name)
            self._found(Finding("metric_failed", f"the metric {name} gave no figures: {describe(error)}"))

    def _finite(self, numbers: dict[str, float]) -> dict[str, float]:
        finite = {key: value for key, value in numbers.items() if math.isfinite(value)}
        if lost := [key for key in numbers if key not in finite]:
            self._found(Finding("metric_failed", f"left out, as no finite number: {', '.join(lost)}"))
        return finite
