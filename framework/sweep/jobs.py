"""What Hydra's launchers for submitit and Ray do to a job that a measurement must not suffer."""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

THREADS = "OMP_NUM_THREADS"


class LostJob(Exception):
    """It was handed over, and gave nothing back."""


def wait_for_all(launch: Callable[[], Sequence[Any]], count: int) -> list[Any]:
    """What each job returned, or its exception. A launcher itself gives up at the first that is killed."""
    try:
        waits = [partial(lambda done: done, each) for each in launch()]
    except Exception as error:  # each launcher has its own
        if len(waits := _waits_left_in(error)) != count:
            return [error] * count
    return list(map(_outcome, waits))


@contextmanager
def thread_limit(limit: str | None) -> Iterator[None]:
    """For the engines that start within the block. None lets them have all the cores."""

    def set_to(value: str | None) -> None:
        os.environ.pop(THREADS, None)
        os.environ.update({THREADS: value} if value else {})

    before = os.environ.get(THREADS)
    set_to(limit)
    try:
        yield
    finally:
        set_to(before)


def _outcome(wait: Callable[[], Any]) -> Any:
    try:
        done = wait()
    except Exception as error:
        return LostJob(f"{type(error).__name__}: {error}")
    try:
        return done.return_value
    except Exception as error:
        return error


def _waits_left_in(error: Exception) -> list[Any]:
    """The launchers keep their jobs in a local variable, and offer no other way to them."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, names = frame.f_globals.get("__name__", ""), frame.f_locals
        if module.startswith("hydra_plugins.hydra_submitit_launcher") and "jobs" in names:
            return [partial(lambda job: job.results()[0], job) for job in names["jobs"]]
        if module.startswith("hydra_plugins.hydra_ray_launcher") and "runs" in names:
            return [partial(frame.f_globals["ray"].get, run) for run in names["runs"]]
    return []
