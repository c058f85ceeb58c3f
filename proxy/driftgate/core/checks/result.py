"""What a check returns, and the arithmetic that the checks share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from driftgate.core.evidence import Evidence, Finding, Floats

ROUNDING = 1e-9
"""Keeps floating-point error from pushing a value that equals its limit over it."""

MAX_SUSPECTS = 32


def first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    """The first index at which the two differ, or the shorter one's length."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def shared_positions(one: Sequence[object], other: Sequence[object]) -> int:
    """How many positions of two replies had the same prefix: up to and including the first that differs."""
    return min(first_difference(one, other) + 1, len(one), len(other))


@dataclass(frozen=True, slots=True)
class CheckResult:
    measures: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    scores: Floats = field(default_factory=lambda: np.empty(0))
    """The check's value at each position of the evidence, or NaN."""
    left_out: str | None = None
    """Why the check did not apply. A check that was left out does not count as passed."""
    doubted: bool = False
    """The check saw something wrong that an honest engine might also do. The reply is then not clean."""
    unverified: bool = False
    """Part of the delivery could not be checked. The reply can be clean, and the verdict names the gap."""

    @classmethod
    def in_doubt(cls, why: str) -> Self:
        return cls(left_out=why, doubted=True)

    @property
    def passed(self) -> bool:
        return not (self.findings or self.left_out)


@dataclass(frozen=True, slots=True)
class Series:
    """One check's values, at the positions that have one."""

    check: str
    positions: NDArray[np.int64]
    values: Floats

    @classmethod
    def of(cls, check: str, evidence: Evidence, scores: Floats, spare_fraction: float) -> Self:
        """The scores that are not NaN, without the worst `spare_fraction` of them, rounded up."""
        known = ~np.isnan(scores)
        spared = math.ceil(spare_fraction * int(known.sum()))
        known[np.argsort(-scores)[:spared]] = False  # NaN sorts last
        return cls(check, evidence.positions[known], scores[known])

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: slice | NDArray[np.bool_]) -> "Series":
        return Series(self.check, self.positions[which], self.values[which])

    def mean_over(self, measure: str, limit: float, slack_tokens: float = 0) -> list[Finding]:
        """A finding if the mean is over the limit. The limit is wider for few tokens, whose mean is noisy."""
        allowed = limit * (1 + slack_tokens / len(self))
        mean = float(self.values.mean())
        return [self._finding(measure, mean, allowed, pooled=True)] if mean > allowed + ROUNDING else []

    def any_over(self, measure: str, limit: float) -> list[Finding]:
        over = self[self.values > limit + ROUNDING]
        return [over._finding(measure, float(over.values.max()), limit, pooled=False)] if len(over) else []

    def _finding(self, measure: str, value: float, limit: float, pooled: bool) -> Finding:
        worst = self.positions[np.argsort(-self.values, kind="stable")[:MAX_SUSPECTS]].tolist()
        return Finding(self.check, measure, worst[0], value, limit, tuple(worst), pooled)
