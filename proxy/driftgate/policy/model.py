"""The shape of a policy. The values, and what each means, are in `policies/default.toml`."""

import hashlib
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Action = Literal["block", "log", "off"]
Limit = Annotated[float, Field(ge=0)]
"""`inf` lifts it."""
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Slack = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, ser_json_inf_nan="constants")


class CheckLimits(Table):
    action: Action


class AgreementLimits(CheckLimits):
    tie_nats: Limit
    max_rank: Annotated[int, Field(ge=1, le=20)]
    min_prefix_agreement: Fraction


class DriftLimits(CheckLimits):
    max_mean_abs_logprob_diff: Limit
    slack_tokens: Slack
    max_window_abs_logprob_diff: Limit
    window_tokens: Count
    max_abs_logprob_diff: Limit
    logprob_floor: Annotated[float, Field(lt=0)]


class KlLimits(CheckLimits):
    max_mean_kl: Limit
    slack_tokens: Slack


class ReferenceRules(Table):
    max_self_diff: Limit
    confirming_probes: Count
    screening_probes: Count
    spot_check_rate: Fraction


class Policy(Table):
    version: Literal[1]
    description: str
    agreement: AgreementLimits
    drift: DriftLimits
    kl: KlLimits
    health: CheckLimits
    reference: ReferenceRules

    def action(self, check: str) -> Action:
        limits: CheckLimits = getattr(self, check)
        return limits.action

    @property
    def hash(self) -> str:
        """Changes with the rules, and not with comments, layout or the description."""
        return hashlib.sha256(self.model_dump_json(exclude={"description"}).encode()).hexdigest()[:16]
