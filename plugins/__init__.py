"""The built-in plugins, which register as any other package's do."""

from inferlab import hookimpl


@hookimpl
def inferlab_datasets() -> dict[str, type]:
    return {}


@hookimpl
def inferlab_clients() -> dict[str, type]:
    return {}


@hookimpl
def inferlab_engines() -> dict[str, type]:
    return {}


@hookimpl
def inferlab_metrics() -> dict[str, type]:
    return {}
