"""The ranges of datasets' options."""

from typing import Annotated

from pydantic import Field, FiniteFloat

MAX_COUNT = 10_000_000

Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Length = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Factor = Annotated[FiniteFloat, Field(ge=0)]
Shrinking = Annotated[float, Field(gt=0, le=1)]
