"""What a point measures that its config does not say: the served model, the versions, and files' contents."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from inferlab.config.schema import flatten
from inferlab.contracts.declarations import InputFile, declared
from inferlab.measure.point import Point
from inferlab.results.files import Result
from inferlab.sweep.identity import file_digest

# What an engine says of itself that makes it another. Its threads, say, may vary from start to start.
TELLING = ["server", "version", "root", "context_len", "device_name", "backend"]
TELLING += ["dtype", "weights", "quantization", "cache_dtype"]
# The packages that are the engine, where it is inferlab's own.
PACKAGES_OF_ENGINE = {"builtin": ("inferlab", "torch"), "transformers": ("inferlab", "torch", "transformers")}
LARGEST_READ = 2**29  # bytes; reading all of a large model would take minutes on every run

# A name that is absent is not known. None says that there is no such thing.
Facts = dict[str, str | None]


@dataclass(frozen=True)
class Subject:
    served: Facts  # the model's name, and TELLING
    versions: Facts  # by package
    inputs: Facts  # a digest or a revision, by the key that names the files

    @classmethod
    def of(cls, result: Result) -> "Subject":
        served = served_by(result.config.get("model"), result.environment.get("engine", {}))
        if result.inputs is None:  # releases before 0.3.0 asked an engine less
            served = {name: value for name, value in served.items() if value is not None}
            if served.get("server") == "sglang":  # and did not take off the tokens that it cannot use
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


def served_by(model: str | None, facts: Mapping[str, Any]) -> Facts:
    return {"model": model} | {
        name: None if facts.get(name) is None else str(facts[name]) for name in TELLING
    }


def input_files(point: Point) -> Facts:
    """The digests of the files on this machine that the point's options name."""
    inputs: Facts = {}
    plugins: dict[str, Any] = {"dataset": point.dataset, "client": point.client, "engine": point.engine}
    for group, plugin in (plugins | {f"metric.{name}": each for name, each in point.metrics.items()}).items():
        inputs |= _named_files(plugin, group, is_declared=False, may_be_path=False)
    for key, name in (("model", point.model), ("tokenizer", point.tokenizer)):
        if name and (digest := _model_digest(name)):
            inputs[key] = digest
    return inputs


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
        found[key] = _joined({str(place): digest for place, digest in enumerate(models)})
    return {key: digest for key, digest in found.items() if digest}


def _known_by(name: str, *, is_started_here: bool) -> str | None:
    """If it is a model's name: the digest of its files, or the revision that it stands for here."""
    with suppress(OSError, RuntimeError, ValueError):  # it may be any text
        if (path := Path(name).expanduser()).suffix == ".gguf" or (path / "config.json").is_file():
            return _model_digest(name)
        return _hub_revision(name) if is_started_here else None
    return None


def _hub_revision(name: str) -> str | None:
    """The one that was last fetched. The hub itself is not asked."""
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, "config.json")
    return Path(found).parent.name if isinstance(found, str) else None  # a snapshot is named by its commit


def _differences(old: Facts, new: Facts) -> Iterator[tuple[str, str | None, str | None]]:
    return ((name, old[name], value) for name, value in new.items() if old.get(name, value) != value)


def _named_files(value: Any, key: str, *, is_declared: bool, may_be_path: bool) -> Facts:
    """Files may be named in lists, mappings and groups of options too."""
    found: Facts = {}
    if is_dataclass(value):
        for name in (option.name for option in fields(value) if option.init):
            found |= _named_files(
                getattr(value, name),
                f"{key}.{name}",
                is_declared=name in declared(value.__class__, InputFile),
                may_be_path=name.endswith("path"),
            )
    elif isinstance(value, Mapping | list | tuple):
        for place, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            found |= _named_files(inner, f"{key}.{place}", is_declared=is_declared, may_be_path=may_be_path)
    elif value and isinstance(value, str | Path) and (is_declared or may_be_path):
        path = Path(value).expanduser()
        inside = sorted(path.rglob("*")) if is_declared and path.is_dir() else [path]
        found[key] = _joined({str(f.relative_to(path)): file_digest(f) for f in inside if f.is_file()})
    return found


def _model_digest(name: str) -> str | None:
    """Of a file, or of those at the top of a folder: loaders look no deeper."""

    def digest(file: Path) -> str:
        state = file.stat()
        return (
            file_digest(file) if state.st_size <= LARGEST_READ else f"{state.st_size} {int(state.st_mtime)}"
        )

    with suppress(OSError, RuntimeError):  # the engine may run as another user, and "~a/b" be a hosted model
        path = Path(name).expanduser()
        inside = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
        return _joined({str(file.relative_to(path)): digest(file) for file in inside if file.is_file()})
    return None


def _joined(digests: dict[str, str]) -> str | None:
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:16] if digests else None
