"""How a JSON object of a request is read."""

from pydantic import BaseModel, ConfigDict, model_validator


class Fields(BaseModel):
    """A JSON object in which null means the default, and 3.0 is 3."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("must be an object")
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in given.items()
            if value is not None
        }
