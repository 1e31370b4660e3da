"""One resolved config, as plain objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from inferlab.contracts import Client, Dataset, Engine, Metric
from inferlab.options import LoadOptions, RequestOptions
from inferlab.records import DEFAULT_MODEL, Launch


@dataclass(frozen=True)
class Point:
    """Everything that one measurement depends on."""

    dataset: Dataset
    client: Client
    engine: Engine
    metrics: Mapping[str, Metric]
    model: str | None = field(default=None, metadata={"unset_means": DEFAULT_MODEL})
    tokenizer: str | None = None  # None: the model's
    seed: int = 0
    request: RequestOptions = field(default_factory=RequestOptions)
    load: LoadOptions = field(default_factory=LoadOptions)

    @property
    def in_process(self) -> bool:
        """Whether the client needs the engine in this process."""
        return getattr(self.client, "in_process", False)

    def launch(self, log_path: Path) -> Launch:
        headers = getattr(self.client, "headers", {})
        return Launch(self.model or DEFAULT_MODEL, log_path, self.in_process, headers, self.model is not None)
