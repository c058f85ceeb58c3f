"""What all request bodies share: how they are read, and how they are refused."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator


class ApiError(Exception):
    """The client's request is refused."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


class Addressed(Body):
    model: str | None = None

    @classmethod
    def read(cls, raw: bytes, names: Sequence[str]) -> Self:
        try:
            body = cls.model_validate(msgspec.json.decode(raw))
        except (msgspec.DecodeError, RecursionError) as error:
            raise ApiError(f"The body is not valid JSON: {error}") from None
        except ValidationError as error:
            first = error.errors()[0]
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(f"Invalid {param or 'body'}: {first['msg']}.", param) from None
        if body.model and body.model not in names:
            raise ApiError(f"The model `{body.model}` does not exist. Try `{names[0]}`.", "model", 404)
        return body
