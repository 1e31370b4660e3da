"""What the engine raises."""


class SetupError(ValueError):
    """The model or the options cannot be served. The message says what to change."""


class RequestError(ValueError):
    """One request cannot be answered. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class EngineStopped(RuntimeError):
    """The engine was closed, or its step loop failed."""


class OutOfMemory(EngineStopped, MemoryError):
    """The engine gave up a request, as its step ran out of memory. It goes on with the others."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a type for this only where its own CUDA allocator fails."""
    signs = ("out of memory", "can't allocate memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def unsupported(what: str) -> SetupError:
    return SetupError(f"the built-in engine lacks {what}. Use engine=transformers for this model.")
