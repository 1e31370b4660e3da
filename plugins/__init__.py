"""The built-in plugins, which register as any other package's do."""

from inferlab import hookimpl
from inferlab.plugins.clients.direct import Direct
from inferlab.plugins.engines.builtin import Builtin, Transformers


@hookimpl
def inferlab_datasets() -> dict[str, type]:
    return {}


@hookimpl
def inferlab_clients() -> dict[str, type]:
    return {
        "direct": Direct,
    }


@hookimpl
def inferlab_engines() -> dict[str, type]:
    return {
        "builtin": Builtin,
        "transformers": Transformers,
    }


@hookimpl
def inferlab_metrics() -> dict[str, type]:
    return {}
