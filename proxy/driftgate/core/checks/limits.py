"""What a check's table in a policy is made of. `policies/default.toml` explains each shipped key."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Action = Literal["block", "log", "off"]
Limit = Annotated[float, Field(ge=0)]
"""A limit. `inf` means that there is none."""
Finite = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, ser_json_inf_nan="constants")


class Limits(Table):
    """A check's table. Give each field a default, unless `policies/default.toml` has one for it."""

    action: Action = "block"


class MeanLimits(Limits):
    slack_tokens: Finite
    spare_fraction: Annotated[float, Field(ge=0, le=0.5)]
