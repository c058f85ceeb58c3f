"""The shape of a policy. The values, and what each means, are in `policies/default.toml`."""

import hashlib
from collections.abc import Collection, Mapping
from datetime import UTC, date, datetime
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from driftgate.policy.hashed import unhashed_keys
from driftgate.policy.shipped import default_tables
from driftgate.policy.traffic import known_kind

CheckName = Literal[
    "agreement",
    "drift",
    "kl",
    "prompt",
    "sampling",
    "text",
    "stop",
    "structure",
    "health",
    "equality",
    "divergence",
]
CHECKS: tuple[str, ...] = get_args(CheckName)

Action = Literal["block", "log", "off"]
Limit = Annotated[float, Field(ge=0)]
"""`inf` lifts it."""
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Slack = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Chance = Annotated[float, Field(gt=0, le=0.5)]
Text = Annotated[str, Field(min_length=1)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, ser_json_inf_nan="constants")


class CheckLimits(Table):
    action: Action


class MeanLimits(CheckLimits):
    slack_tokens: Slack
    spare_fraction: Annotated[float, Field(ge=0, le=0.5)]


class AgreementLimits(MeanLimits):
    tie_nats: Limit
    max_rank: Annotated[int, Field(ge=1, le=20)]
    min_prefix_agreement: Fraction
    max_mean_gap: Limit


class DriftLimits(MeanLimits):
    max_mean_abs_logprob_diff: Limit
    max_window_abs_logprob_diff: Limit
    window_tokens: Count
    max_abs_logprob_diff: Limit
    logprob_floor: Annotated[float, Field(lt=0)]


class KlLimits(MeanLimits):
    max_mean_kl: Limit


class EqualityLimits(CheckLimits):
    atol: Slack
    rtol: Slack


class DivergenceLimits(CheckLimits):
    top_k: Count
    min_common_mass: Fraction
    max_kl: Slack | None = None

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.action != "off" and self.max_kl is None:
            raise ValueError("max_kl has no default. State it in a policy file, or give compare --max-kl.")
        return self


class ReferenceRules(Table):
    max_self_diff: Limit
    confirming_probes: Count
    screening_probes: Count
    spot_check_rate: Fraction
    recovery_audits: Count


class VerdictRules(Table):
    budget: Chance
    gross_budget: Chance
    gross_factor: Annotated[float, Field(ge=1)]
    gross_nats: Annotated[float, Field(gt=0)]
    alpha: Chance
    min_audits: Annotated[int, Field(ge=0)]
    min_coverage: Fraction
    max_candidate_error_rate: Fraction
    recent_audits: Annotated[int, Field(ge=1, le=1_000_000)]
    max_age_seconds: Annotated[float, Field(gt=0)]
    unjudged_budget: Fraction
    waived_traffic: list[Annotated[str, AfterValidator(known_kind)]]
    stall_seconds: Annotated[float, Field(gt=0)]

    @property
    def coverage_lowered(self) -> bool:
        """Whether the operator accepts wide gaps, in which case no single kind of traffic needs a waiver."""
        return bool(self.min_coverage < default_tables()["verdict"]["min_coverage"])

    @property
    def needed_coverage(self) -> float:
        return (
            self.min_coverage if self.coverage_lowered else max(self.min_coverage, 1 - self.unjudged_budget)
        )

    @property
    def failures_tolerated(self) -> bool:
        """Whether the operator allows the candidate more failures than the budget would."""
        usual = default_tables()["verdict"]["max_candidate_error_rate"]
        return bool(self.max_candidate_error_rate > max(usual, self.budget))

    def is_gross(self, value: float, limit: float) -> bool:
        return value >= self.gross_nats or value >= self.gross_factor * limit > 0


class Waiver(Table):
    """Lifts one check for one build, through the end of the day `expires` in UTC."""

    check: CheckName
    build: Text
    reason: Text
    expires: Annotated[date, Field(strict=False)]

    def state(self, build: Collection[str], now: float) -> Literal["active", "expired", "for another build"]:
        if datetime.fromtimestamp(now, UTC).date() > self.expires:
            return "expired"
        return "active" if self.build in build else "for another build"


class Spread(Table):
    """One measure over a sample of replies, in nats."""

    mean: Slack
    median: Slack
    p99: Slack
    largest: Slack


class MeasuredNoise(Table):
    """What `calibrate` saw on a known-good server. Reports show it, and no rule reads it."""

    replies: Count
    mean_kl: Spread | None = None
    largest_kl: Spread | None = None
    mean_drift: Spread | None = None
    worst_window_drift: Spread | None = None
    largest_drift: Spread | None = None
    mean_greedy_gap: Spread | None = None
    largest_greedy_gap: Spread | None = None


class Policy(Table):
    version: Literal[1]
    description: str
    agreement: AgreementLimits
    drift: DriftLimits
    kl: KlLimits
    prompt: CheckLimits
    sampling: CheckLimits
    text: CheckLimits
    stop: CheckLimits
    structure: CheckLimits
    health: CheckLimits
    equality: EqualityLimits
    divergence: DivergenceLimits
    reference: ReferenceRules
    verdict: VerdictRules
    waivers: list[Waiver] = []
    noise: MeasuredNoise | None = None

    def action(self, check: str) -> Action:
        limits: CheckLimits = getattr(self, check)
        return limits.action

    def waived(self, build: Collection[str], now: float) -> tuple[str, ...]:
        """The checks that are lifted just now, for a build that goes by any of these names."""
        return tuple(sorted({each.check for each in self.waivers if each.state(build, now) == "active"}))

    def waiver_states(self, build: Collection[str], now: float) -> list[dict[str, str]]:
        return [each.model_dump(mode="json") | {"state": each.state(build, now)} for each in self.waivers]

    def without(self, checks: Collection[str]) -> Self:
        return self.changed(**{check: {"action": "off"} for check in checks})

    def changed(self, **tables: Mapping[str, object]) -> Self:
        """A copy with other values for some keys of some tables."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=values) for name, values in tables.items()}
        )

    @property
    def hash(self) -> str:
        """Changes with the rules, and not with comments, layout, the description or the measured noise."""
        rules = self.model_dump_json(exclude=unhashed_keys(self.model_dump()))
        return hashlib.sha256(rules.encode()).hexdigest()[:16]
