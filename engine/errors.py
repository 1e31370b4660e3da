"""The two faults that are the caller's to fix."""


class SetupError(ValueError):
    """The model or the options cannot be served. The message says what to change."""


class RequestError(ValueError):
    """One request cannot be answered. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
