"""One resolved config, as plain objects."""

import hashlib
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
    model: str = DEFAULT_MODEL
    tokenizer: str | None = None  # None: the model's
    seed: int = 0
    request: RequestOptions = field(default_factory=RequestOptions)
    load: LoadOptions = field(default_factory=LoadOptions)

    @property
    def in_process(self) -> bool:
        """Whether the client needs the engine in this process."""
        return getattr(self.client, "in_process", False)

    def launch(self, log_path: Path) -> Launch:
        return Launch(self.model, log_path, self.in_process, getattr(self.client, "headers", {}))

    def dataset_digest(self) -> str:
        """A hash of the seed and the dataset's options, with a file's contents in place of its path."""
        digest = hashlib.sha256(f"{type(self.dataset).__name__} {self.seed}".encode())
        for name, value in vars(self.dataset).items():
            if name.endswith("path") and value and (path := Path(value).expanduser()).is_file():
                with path.open("rb") as file:
                    value = hashlib.file_digest(file, "sha256").hexdigest()
            digest.update(f"{name}={value!r}".encode())
        return digest.hexdigest()
