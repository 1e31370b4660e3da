"""The hooks by which a package offers plugins. Each maps the name that users type to a dataclass."""

import pluggy

hookspec = pluggy.HookspecMarker("inferlab")
hookimpl = pluggy.HookimplMarker("inferlab")


@hookspec
def inferlab_datasets() -> dict[str, type]:
    """Choices for `dataset=`."""
    raise NotImplementedError


@hookspec
def inferlab_clients() -> dict[str, type]:
    """Choices for `client=`."""
    raise NotImplementedError


@hookspec
def inferlab_engines() -> dict[str, type]:
    """Choices for `engine=`."""
    raise NotImplementedError


@hookspec
def inferlab_metrics() -> dict[str, type]:
    """Choices for `metric=`."""
    raise NotImplementedError
