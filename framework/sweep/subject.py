"""What a point measures that its config does not say: the served model, the versions, and files' contents."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from inferlab.config.schema import flatten
from inferlab.contracts.engines import Handle
from inferlab.measure.point import Point
from inferlab.results.files import Result
from inferlab.sweep.file_digests import joined, model_digest, named_files
from inferlab.sweep.stored_results import STORED

# A name that is absent is not known. None says that there is no such thing.
Facts = dict[str, str | None]


@dataclass(frozen=True)
class Subject:
    served: Facts  # the engine's Identity
    versions: Facts  # by package
    inputs: Facts  # a digest or a revision, by the key that names the files

    @classmethod
    def of(cls, result: Result) -> "Subject":
        engine = Handle(result.config.get("model", ""), facts=result.environment.get("engine", {})).identity
        served = asdict(engine)
        if result.inputs is None:  # releases before 0.3.0 asked an engine less
            served = {name: value for name, value in served.items() if value is not None}
            if engine.server in STORED.servers_with_another_context:
                served.pop("context_len", None)
        return cls(served, result.environment.get("versions", {}), result.inputs or {})

    def changes_to(self, now: "Subject") -> Iterator[str]:
        """In words, among the things that are known of both."""
        for name, old, new in _differences(self.served, now.served):
            yield f"the engine's {name} was {old or 'not stated'} and is now {new or 'not stated'}"
        for package, old, new in _differences(self.versions, now.versions):
            yield f"the engine ran on {package} {old} and now runs on {new}"
        for key, _, _ in _differences(self.inputs, now.inputs):
            yield f"the files of {key} have changed"


def input_files(point: Point) -> Facts:
    """The digests of the files on this machine that the point's options name."""
    plugins = {"dataset": point.dataset, "client": point.client, "engine": point.engine}
    plugins |= {f"metric.{name}": metric for name, metric in point.metrics.items()}
    inputs = {
        f"{group}.{key}": joined(digests)
        for group, plugin in plugins.items()
        for key, digests in named_files(plugin).items()
    }
    models = {"model": point.model, "tokenizer": point.tokenizer}
    return inputs | {key: digest for key, name in models.items() if name and (digest := model_digest(name))}


def model_files(point: Point, served: Facts, started_with: Mapping[str, Any] | None) -> Facts:
    """Those of the served model, and of any that the options name of an engine that the run starts."""
    names = filter(None, (point.model, served.get("root"), served.get("model")))
    digests = (_known_by(name, is_started_here=started_with is not None) for name in names)
    found: Facts = {"model": next(filter(None, digests), None)}
    # A server need not state its weights, and never states a draft model's.
    for key, value in flatten(started_with or {}, "engine.").items():
        texts = (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str))
        words = filter(None, (re.sub(r"^--?[\w-]+=", "", text) for text in texts))
        models = filter(None, (_known_by(word, is_started_here=True) for word in words))
        found[key] = joined({str(place): digest for place, digest in enumerate(models)})
    return {key: digest for key, digest in found.items() if digest}


def _known_by(name: str, *, is_started_here: bool) -> str | None:
    """If it names a model: the digest of its files, or the revision that this machine last fetched."""
    with suppress(OSError, RuntimeError, ValueError):  # it may be any text
        if (path := Path(name).expanduser()).suffix == ".gguf" or (path / "config.json").is_file():
            return model_digest(name)
        if is_started_here:
            from huggingface_hub import try_to_load_from_cache

            if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
                return Path(config).parent.name  # a snapshot's folder is named after its commit
    return None


def _differences(old: Facts, new: Facts) -> Iterator[tuple[str, str | None, str | None]]:
    return ((name, old[name], value) for name, value in new.items() if old.get(name, value) != value)
