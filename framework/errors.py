"""The two faults that end in a message and an exit status, never in a traceback."""


class ConfigError(ValueError):
    """The config or an input file is wrong (exit status 2). The message says where, and what to do."""


class EngineError(RuntimeError):
    """An engine did not start or is no longer there (exit status 1)."""
