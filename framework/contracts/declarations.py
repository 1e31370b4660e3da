"""What a plugin may declare of an option, by its type."""

from dataclasses import fields
from functools import cache
from typing import Annotated, Any, get_args, get_type_hints

InputFile = Annotated[str, "input file"]  # or a folder. Results belong to its contents, not to its path
Secret = Annotated[str, "secret"]  # it is stored nowhere, and a new one is no reason to measure again


@cache
def declared(cls: Any, kind: Any) -> list[str]:
    """The options whose type holds `kind`, as `InputFile | None` does."""

    def holds(annotation: Any) -> bool:
        return annotation == kind or any(map(holds, get_args(annotation)))

    # Of the fields alone: the type of a ClassVar may be imported only for type checkers.
    hints = {option.name: option.type for option in fields(cls)}
    options = type("Options", (), {"__annotations__": hints, "__module__": cls.__module__})
    return [name for name, hint in get_type_hints(options, include_extras=True).items() if holds(hint)]
