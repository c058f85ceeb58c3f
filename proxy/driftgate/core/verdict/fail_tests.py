"""The tests of the violation rate that can fail a run, and how they share `alpha`."""

from collections.abc import Sequence

from driftgate.core.evidence import Finding, Record
from driftgate.core.policy import Policy
from driftgate.core.policy.traffic import REPLICA
from driftgate.core.verdict.bets import OverBudget
from driftgate.core.verdict.slices import DESCRIPTIONS

_NAMED_SHARES = 8
"""The shares of `alpha` for the slices of models and replicas, however many of those there are."""

TESTS = len(DESCRIPTIONS) + _NAMED_SHARES + 3
"""`alpha` has this many equal shares. The last three are for gross violations, the sampler and surprise."""


def named_share(earlier: int) -> float:
    """How much of one share of `alpha` a model or replica gets, if `earlier` others were seen before it.

    Over any number of models and replicas, the total is at most `_NAMED_SHARES`.
    """
    return _NAMED_SHARES**2 / ((earlier + _NAMED_SHARES) * (earlier + _NAMED_SHARES + 1))


class FailTests:
    """One test for each slice, and one for gross violations."""

    def __init__(self, policy: Policy) -> None:
        self._rules = policy.verdict
        self._threshold = TESTS / self._rules.alpha
        self.gross = OverBudget(self._rules.gross_budget, self._threshold)
        self.slices = {name: OverBudget(self._rules.budget, self._threshold) for name in DESCRIPTIONS}
        self.failed = False

    def add(self, names: list[str], findings: Sequence[Finding], at_base_rate: bool, record: Record) -> None:
        check = findings[0].check if findings else None
        in_replica = record.outran if record.outran_in_replica is None else record.outran_in_replica
        for name in names:
            if self.test_for(name).add(check, in_replica if name.startswith(REPLICA) else record.outran):
                self.failed = True
        gross = next((each.check for each in findings if each.gross), None) if check else None
        if at_base_rate and self.gross.add(gross, record.outran):
            self.failed = True

    def test_for(self, name: str) -> OverBudget:
        if name not in self.slices:
            share = named_share(len(self.slices) - len(DESCRIPTIONS))
            self.slices[name] = OverBudget(self._rules.budget, self._threshold / share)
        return self.slices[name]

    @property
    def wealth(self) -> float:
        """The wealth of the bet that is nearest to winning, scaled so that each wins at TESTS / alpha."""
        return self._threshold * max(test.progress for test in (*self.slices.values(), self.gross))
