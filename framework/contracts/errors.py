"""The two faults that end in a message and an exit status, never in a traceback."""

import traceback


class ConfigError(ValueError):
    """The config or an input file is wrong (exit status 2). The message says where, and what to do."""


class EngineError(RuntimeError):
    """An engine did not start or is no longer there (exit status 1)."""


def describe(error: Exception) -> str:
    """One line. An error that nobody foresaw says where it came from."""
    if isinstance(error, ConfigError | EngineError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
