"""Finds the files that options and models name, and hashes their contents."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from inferlab.contracts.declarations import InputFile, declared, keywords

LARGEST_READ = 2**29  # bytes; reading all of a large model would take minutes on every run

Digests = dict[str, str]  # by each file's path inside a folder, or under "." for a single file


def named_files(plugin: Any, names: Iterable[str] | None = None) -> dict[str, Digests | None]:
    """The input files of a plugin's options, or of those in `names`, by their dotted keys."""
    found: dict[str, Digests | None] = {}
    for name in [option.name for option in fields(plugin) if option.init] if names is None else names:
        is_declared = name in declared(plugin.__class__, InputFile)
        for key, value in _leaves(getattr(plugin, name), name):
            if is_dataclass(value):
                found |= {f"{key}.{inner}": digests for inner, digests in named_files(value).items()}
            elif is_declared and value in keywords(plugin.__class__, name):
                continue  # even if a file has that name
            elif value and isinstance(value, str | Path) and (is_declared or name.endswith("path")):
                found[key] = digests_at(value, inside="**/*" if is_declared else None)
    return found


def model_digest(name: str) -> str | None:
    """Of a model's file, or of those at the top of its folder, as loaders look no deeper."""

    def digest(file: Path) -> str:
        state = file.stat()
        return _digest(file) if state.st_size <= LARGEST_READ else f"{state.st_size} {int(state.st_mtime)}"

    with suppress(OSError, RuntimeError):  # the engine may run as another user, and "~a/b" be a hosted model
        return joined(digests_at(name, inside="[!.]*", digest=digest))
    return None


def _digest(file: Path) -> str:
    state = file.stat()
    return _cached_digest(file.resolve(), state.st_size, state.st_mtime_ns, state.st_ctime_ns)


def digests_at(
    name: str | Path, inside: str | None = None, digest: Callable[[Path], str] = _digest
) -> Digests | None:
    """Of a file, or of a folder's files that match the pattern `inside`. None if it is neither."""
    path = Path(name).expanduser()
    if inside and path.is_dir():
        files = filter(Path.is_file, sorted(path.glob(inside)))
        return {str(file.relative_to(path)): digest(file) for file in files}
    return {".": digest(path)} if path.is_file() else None


def joined(digests: Digests | None) -> str | None:
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:16] if digests else None


@lru_cache(maxsize=4096)  # a trace may have gigabytes, and a sweep a thousand points
def _cached_digest(path: Path, *state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for place, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(inner, f"{key}.{place}")
    else:
        yield key, value
