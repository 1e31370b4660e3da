"""The types and defaults of the options that several datasets have."""

from typing import Annotated, Literal

from pydantic import Field, FiniteFloat

MAX_COUNT = 10_000_000
USUAL_SESSION_LABEL = "session_id"

Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Length = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Factor = Annotated[FiniteFloat, Field(ge=0)]
Shrinking = Annotated[float, Field(gt=0, le=1)]
Overflow = Literal["error", "skip", "truncate"]
