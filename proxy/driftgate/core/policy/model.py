"""The shape of a policy. The values, and what each means, are in `policies/default.toml`."""

import functools
import hashlib
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, create_model

from driftgate.core.checks import CHECKS, Check, CheckResult, Fact, Limits
from driftgate.core.checks.base import OwnLimits
from driftgate.core.checks.limits import Action, Count, Finite, Fraction, Limit, Table
from driftgate.core.policy.hashed import in_hash_order, unhashed_keys
from driftgate.core.policy.shipped import default_tables
from driftgate.core.policy.traffic import known_kind

CHECK_NAMES = in_hash_order(CHECKS)

Chance = Annotated[float, Field(gt=0, le=0.5)]
Text = Annotated[str, Field(min_length=1)]
Subject = TypeVar("Subject")


class _Header(Table):
    version: Literal[1]
    description: str


if TYPE_CHECKING:  # mypy cannot follow types that are built from the table of checks
    CheckName = str
    _WithChecks = _Header
else:
    CheckName = Literal[CHECK_NAMES]
    _WithChecks = create_model(
        "_WithChecks", __base__=_Header, **{name: (CHECKS[name].limits, ...) for name in CHECK_NAMES}
    )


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

    mean: Finite
    median: Finite
    p99: Finite
    largest: Finite


class MeasuredNoise(Table):
    """What `calibrate` saw on a known-good server. Reports show it, and no rule reads it."""

    replies: Count
    mean_kl: Spread | None = None
    largest_kl: Spread | None = None
    capped_kl: Spread | None = None
    mean_drift: Spread | None = None
    worst_window_drift: Spread | None = None
    largest_drift: Spread | None = None
    mean_greedy_gap: Spread | None = None
    largest_greedy_gap: Spread | None = None


class Policy(_WithChecks):
    """A whole policy. Besides the fields below, it has one for each check's limits, named after the check."""

    reference: ReferenceRules
    verdict: VerdictRules
    waivers: list[Waiver] = Field(default_factory=list)
    noise: MeasuredNoise | None = None

    def limits(self, check: Check[OwnLimits]) -> OwnLimits:
        limits: OwnLimits = getattr(self, check.name)
        return limits

    def action(self, check: str) -> Action:
        limits: Limits = getattr(self, check)
        return limits.action

    def runs(self, check: Check[Any]) -> bool:
        return self.action(check.name) != "off"

    def wants(self, fact: Fact) -> bool:
        """Whether any check that is on needs or uses this fact."""
        return any(map(self.runs, _checks_that_want(fact)))

    def waived(self, build: Collection[str], now: float) -> tuple[str, ...]:
        """The checks that are waived at this time, for a build that goes by any of these names."""
        return tuple(sorted({each.check for each in self.waivers if each.state(build, now) == "active"}))

    def waiver_states(self, build: Collection[str], now: float) -> list[dict[str, str]]:
        return [each.model_dump(mode="json") | {"state": each.state(build, now)} for each in self.waivers]

    def without(self, checks: Collection[str]) -> Self:
        return self.changed(**{check: {"action": "off"} for check in checks}) if checks else self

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


@functools.cache
def _checks_that_want(fact: Fact) -> list[Check[Any]]:
    return [check for check in CHECKS.values() if fact in check.needs | check.uses]


def run_checks(
    checks: Mapping[str, Callable[[Subject, Any], CheckResult]], subject: Subject, policy: Policy
) -> dict[str, CheckResult]:
    """Run those of `checks` that the policy has on, each with its own limits."""
    return {
        name: check(subject, getattr(policy, name))
        for name, check in checks.items()
        if policy.action(name) != "off"
    }
