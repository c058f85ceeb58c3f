"""The sequential tests, as bets (see `__init__.py`). A bet wins when its wealth reaches a threshold."""

import functools
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping

from driftgate.core.evidence import SAMPLING_BETS

_HIGHER_RATES = 6
_LOWER_RATES = ((0.0, 0.45), (0.25, 0.25), (0.5, 0.2), (0.75, 0.1))
"""The rates that the test for a pass bets on: (fraction of the budget, share of the stake)."""

_MAX_PRACTICAL_AUDITS = 10_000_000


class OverBudget:
    """Bets that the violation rate exceeds the budget.

    The stake is split over rates from the budget up to 1, and over starting times: audit t opens a new bet
    with 1/(t(t+1)) of the stake. So a regression after a long clean stretch is found almost as fast as one at
    the start.
    """

    __slots__ = ("_factors", "_threshold", "_wealth", "audits", "budget", "checks", "shown_at", "violations")

    def __init__(self, budget: float, threshold: float) -> None:
        rates = [budget ** (step / _HIGHER_RATES) for step in range(_HIGHER_RATES)]
        self.budget = budget
        self._factors = [(1 - rate) / (1 - budget) for rate in rates], [rate / budget for rate in rates]
        self._threshold = threshold * _HIGHER_RATES
        self._wealth = [0.0] * _HIGHER_RATES
        self.audits = 0
        self.violations = 0
        self.checks: Counter[str] = Counter()
        self.shown_at: int | None = None
        """How many audits it took for the bet to win. Once set, it never changes."""

    def add(self, failed_check: str | None, outran: int = 0) -> bool:
        """Count one audit, and say whether the rate is shown to be over the budget.

        `outran` counts the older requests whose audits are still open. Wrong replies may finish sooner than
        right ones, so the bet wins only if it would still win with all of those audits clean.
        """
        self.audits = t = self.audits + 1
        if failed_check:
            self.violations += 1
            self.checks[failed_check] += 1
        if self.shown_at is None:
            stake = 1 / (t * (t + 1))
            factors = self._factors[failed_check is not None]
            self._wealth = [(held + stake) * factor for held, factor in zip(self._wealth, factors)]  # noqa: B905
            if failed_check and self._wealth_after(outran) >= self._threshold:
                self.shown_at = t
        return self.shown_at is not None

    def _wealth_after(self, clean: int) -> float:
        return sum(held * factor**clean for held, factor in zip(self._wealth, self._factors[0], strict=True))

    @property
    def progress(self) -> float:
        """The wealth, as a share of what the bet needs to win."""
        return sum(self._wealth) / self._threshold

    @property
    def rate(self) -> float:
        return self.violations / self.audits if self.audits else 0.0

    def audits_to_show(self) -> int | None:
        """About how many more audits the bet needs to win at the rate so far. None if it never would."""
        growth = [_log_growth(self.rate, *factors) for factors in zip(*self._factors, strict=True)]
        stake = 1 / (self.audits + 1) ** 2
        needs = [
            math.log(self._threshold / (held + stake)) / gain
            for held, gain in zip(self._wealth, growth, strict=True)
            if gain > 0
        ]
        return max(1, math.ceil(min(needs))) if needs else None


class WrongSampler:
    """Bets that the candidate does not sample tokens as the requests ask.

    There is a bet on each of the `SAMPLING_BETS`, and each reply adds a new stake, as in `OverBudget`.
    """

    MAX_NATS = 5.0
    """Caps one reply's log likelihood ratio, so that no single request can fail a run."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold * len(SAMPLING_BETS)
        self._wealth = dict.fromkeys(SAMPLING_BETS, 0.0)
        self._total = dict.fromkeys(SAMPLING_BETS, 0.0)
        self.replies = 0
        self.shown: str | None = None
        """Once the bets have won: the key of `SAMPLING_BETS` that fits best. It never changes again."""

    def add(self, log_ratios: Mapping[str, float]) -> bool:
        if self.shown is None:
            self.replies = t = self.replies + 1
            for name, held in self._wealth.items():
                factor = math.exp(min(log_ratios[name], self.MAX_NATS))
                self._wealth[name] = (held + 1 / (t * (t + 1))) * factor
                self._total[name] = max(0, self._total[name]) + log_ratios[name]
            if sum(self._wealth.values()) >= self._threshold:
                self.shown = max(self._total, key=self._total.__getitem__)
        return self.shown is not None

    @property
    def wealth(self) -> float:
        return sum(self._wealth.values()) / len(SAMPLING_BETS)


def under_budget(audits: float, violations: float, budget: float, alpha: float) -> bool:
    """Whether these counts show that the rate is under the budget, with confidence 1 - `alpha`."""
    return wealth_under_budget(audits, violations, budget) >= 1 / alpha


def wealth_under_budget(audits: float, violations: float, budget: float) -> float:
    clean = audits - violations
    wealth = 0.0
    for fraction, stake in _LOWER_RATES:
        if fraction or not violations:  # the stake on a rate of 0 is lost at the first violation
            per_clean = math.log((1 - fraction * budget) / (1 - budget))
            gain = clean * per_clean + violations * math.log(fraction or 1)
            wealth += stake * math.exp(min(gain, 700))
    return wealth


def audits_until(enough: Callable[[int], bool]) -> int | None:
    """The smallest number of further audits for which `enough` is true. None if it is impractical."""
    most = _MAX_PRACTICAL_AUDITS
    return bisect_left(range(most), True, key=enough) if enough(most) else None


@functools.cache
def fewest_to_pass(budget: float, alpha: float) -> int:
    """How many audits show that the rate is under the budget, if all of them are clean."""
    return audits_until(lambda clean: under_budget(clean, 0, budget, alpha)) or _MAX_PRACTICAL_AUDITS


def _log_growth(rate: float, if_clean: float, if_violation: float) -> float:
    if not if_clean:
        return math.log(if_violation) if rate == 1 else -math.inf
    return rate * math.log(if_violation) + (1 - rate) * math.log(if_clean)
