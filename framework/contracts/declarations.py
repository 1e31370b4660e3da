"""What a plugin may declare of an option, by its type."""

from dataclasses import fields
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

InputFile = Annotated[str, "input file"]  # or a folder. Results belong to its contents, not to its path
Secret = Annotated[str, "secret"]  # it is stored nowhere, and a new one is no reason to measure again


@cache
def declared(cls: Any, kind: Any) -> list[str]:
    """The options whose type holds `kind`, as `InputFile | None` does."""

    def holds(annotation: Any) -> bool:
        return annotation == kind or any(map(holds, get_args(annotation)))

    return [name for name, hint in _hints(cls).items() if holds(hint)]


def keywords(cls: Any, name: str) -> list[Any]:
    """The values that an option's type lists, as `Literal["auto"] | InputFile` does."""
    kinds = get_args(_hints(cls)[name])
    return [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]


@cache
def _hints(cls: Any) -> dict[str, Any]:
    # Of the fields alone: the type of a ClassVar may be imported only for type checkers.
    hints = {option.name: option.type for option in fields(cls)}
    options = type("Options", (), {"__annotations__": hints, "__module__": cls.__module__})
    return get_type_hints(options, include_extras=True)
