"""Checks the counts and lengths that datasets take."""

from inferlab import ConfigError

MAX_COUNT = 10_000_000


def check_counts(dataset: object, **least: int) -> None:
    """Each named option is unset, or from its least value to MAX_COUNT."""
    for name, low in least.items():
        value = getattr(dataset, name)
        if isinstance(value, int) and not low <= value <= MAX_COUNT:
            raise ConfigError(f"dataset.{name} must be from {low} to {MAX_COUNT:,}, not {value}")
