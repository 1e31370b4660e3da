"""Makes one engine of several replicas: starts them side by side, and joins their handles."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePosixPath
from threading import Event
from typing import Annotated

from pydantic import Field

from inferlab import ConfigError, EngineError, Handle, Launch
from inferlab.plugins.engines.hardware import Share, shares
from inferlab.plugins.engines.router import RoutedEngine

MOST_REPLICAS = 256
HUB_SNAPSHOT = re.compile(r"models--(?:[^/]+--)?([^/]+)/snapshots/(\w+)/?$")  # its name and commit


@dataclass(frozen=True)
class Replica:
    """One that is about to start."""

    number: int = 0
    share: Share = field(default_factory=Share)
    given_up: Event = field(default_factory=Event)  # set if nobody waits for it any more


StartOne = Callable[[Launch, Replica], AbstractContextManager[Handle]]


@dataclass(frozen=True)
class ReplicatedEngine(RoutedEngine):
    """The options of an engine whose servers the run starts."""

    replicas: Annotated[int, Field(ge=1, le=MOST_REPLICAS)] = field(default=1, kw_only=True)
    """How many servers to start. They share this machine's GPUs, or else its cores, equally."""

    def __post_init__(self) -> None:
        if self.router.url:
            raise ConfigError(
                "engine.router.url needs engine=remote. Use engine.router.argv to start a router."
            )

    @contextmanager
    def _start_fleet(self, launch: Launch, start_one: StartOne, gpus: Sequence[str]) -> Iterator[Handle]:
        self.router.check_installed()
        if self.replicas == 1:
            starting = start_one(launch, Replica())
        else:
            starting = _started(launch, start_one, shares(self.replicas, gpus))
        with starting as fleet, self.router.before(fleet, launch) as handle:
            yield handle


def joined(replicas: Sequence[Handle]) -> Handle:
    """The handle of a fleet, which can do what all of its replicas can."""
    first = replicas[0]
    if len(replicas) == 1:
        return first
    _check_distinct(replicas)
    _check_one_model(replicas)
    stated: dict[str, dict[str, None]] = {}
    for name, value in (fact for each in replicas for fact in each.facts.items()):
        stated.setdefault(name, {})[value] = None
    facts = {name: " and ".join(values) for name, values in stated.items()}
    notes = [note for each in replicas for note in each.notes]
    notes += [f"the replicas differ in {name}: {facts[name]}" for name in stated if len(stated[name]) > 1]
    if 0 < len(speculating := [str(each.url) for each in replicas if each.speculates]) < len(replicas):
        notes.append(f"the replicas differ in speculation: it shows only at {' and '.join(speculating)}")
    caches = {each.cache for each in replicas}
    return replace(
        first,
        replicas=tuple(replicas),
        context_len=min(filter(None, (each.context_len for each in replicas)), default=None),
        extensions=frozenset.intersection(*(each.extensions for each in replicas)),
        reset_cache=partial(_reset_all, replicas),
        cache=first.cache if len(caches) == 1 else None,
        image_refusal=next(filter(None, (each.image_refusal for each in replicas)), None),
        may_have_gauges=any(each.may_have_gauges for each in replicas),
        speculates=bool(speculating),
        facts=facts,
        notes=tuple(dict.fromkeys(notes)),
    )


def _check_distinct(replicas: Sequence[Handle]) -> None:
    urls = Counter(str(each.url).replace("//localhost:", "//127.0.0.1:") for each in replicas)
    [(url, times)] = urls.most_common(1)
    if times > 1:
        raise ConfigError(f"engine.url names {url} {times} times. List each replica once.")


def _check_one_model(replicas: Sequence[Handle]) -> None:
    def served(replica: Handle) -> dict[str, str | None]:
        # Each machine may keep the files in a folder of its own, and Ollama adds when it pulled them.
        root, revision = replica.facts.get("root", "").partition(" as of ")[0], None
        if snapshot := HUB_SNAPSHOT.search(root):
            root, revision = snapshot.groups()
        stated = {name: replica.facts.get(name) for name in ("weights", "quantization")}
        return {
            "model": replica.model,
            "files": PurePosixPath(root).name.lower(),
            "revision": revision,
            **stated,
        }

    seen: dict[str, tuple[str, Handle]] = {}
    for replica in replicas:
        for name, value in served(replica).items():
            if value and (other := seen.setdefault(name, (value, replica)))[0] != value:
                raise ConfigError(
                    f"the replicas serve different models: {other[1].url} has the {name} '{other[0]}', and "
                    f"{replica.url} has '{value}'. List only replicas of one model in engine.url."
                )


def _reset_all(replicas: Sequence[Handle]) -> bool:
    emptied = [each.cache == "none" or bool(each.reset_cache and each.reset_cache()) for each in replicas]
    return all(emptied)


@contextmanager
def _started(launch: Launch, start_one: StartOne, parts: Sequence[Share]) -> Iterator[Handle]:
    """The first starts alone, so that weights are fetched and kernels compiled once."""
    stacks, given_up = [ExitStack() for _ in parts], Event()

    def start(number: int) -> Handle:
        if parts[number].cpus and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, parts[number].cpus)  # of this thread alone, whose children inherit it
        own = replace(launch, log_path=launch.log_path.with_name(f"replica-{number}.log"))
        try:
            return stacks[number].enter_context(start_one(own, Replica(number, parts[number], given_up)))
        except EngineError as error:
            raise EngineError(f"replica {number}: {error}") from error

    try:
        with ThreadPoolExecutor(len(parts)) as threads:
            try:
                first = threads.submit(start, 0).result()
                others = [threads.submit(start, number) for number in range(1, len(parts))]
                for other in as_completed(others):
                    other.result()
            finally:
                given_up.set()
        fleet = joined([first, *(other.result() for other in others)])
        if crowded := parts[0].crowded:
            note = f"there are more replicas than {crowded}s, so they slow each other down"
            fleet = replace(fleet, notes=(*fleet.notes, note))
        yield fleet
    finally:
        with ThreadPoolExecutor(len(parts)) as threads:
            list(threads.map(ExitStack.close, stacks))
