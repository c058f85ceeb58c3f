"""Which replicas, or which models, a failure rests on. Each of them is a *member* here.

One bad member can fail a test of all the traffic before it fails its own slice. So a second copy of the tests
(`_rest`) runs on the audits of the members that are not yet blamed. When one of its tests wins, the members
that gave that test most of its violations are blamed, and the copy starts again without them. If those
violations are spread over many members, every member is blamed.

A member is blamed only once some test has won. Blame can narrow a tripped breaker, and never widens one.
"""

import math
from collections import Counter
from collections.abc import Sequence

from driftgate.core.evidence import Finding, Record
from driftgate.core.policy import Policy
from driftgate.core.verdict.fail_tests import FailTests

_TELLING_SHARE = 1 / 3
"""To be blamed when a test wins, a member must have this share of the violations, and at least two."""
_BY_CHANCE = 0.005
"""A member within the budget must also have less than this chance of having that many violations."""
_SPREAD = 8
"""If no member stands out, and this many members or most of them are over the budget, all are blamed."""


class Culprits:
    def __init__(self, policy: Policy, prefix: str) -> None:
        """`prefix` starts the names of the members' slices."""
        self._policy, self._prefix = policy, prefix
        self.named: list[str] = []
        """The slices of the blamed members."""
        self.everybody = False
        self._rest = FailTests(policy)
        self._violations: Counter[str] = Counter()
        """Each member's violations since the evidence in `_rest` began to rise. An unknown member is ""."""
        self._audits: Counter[str] = Counter()
        self._gross: Counter[str] = Counter()
        """Each member's audits and gross violations, over the same period as `_violations`."""

    def blames(self, member: str) -> bool:
        return self.everybody or self._prefix + member in self.named

    def add(
        self,
        member: str | None,
        names: list[str],
        findings: Sequence[Finding],
        at_base_rate: bool,
        record: Record,
        whole: FailTests,
    ) -> None:
        """Count one audit. Call this after adding the audit to `whole`, the tests of the whole run."""
        name = "" if member is None else self._prefix + member
        if self.everybody or name in self.named:
            return
        self._rest.add([each for each in names if each != name], findings, at_base_rate, record)
        self._audits[name] += 1
        if not findings:
            return
        if name in whole.slices and whole.slices[name].shown_at is not None:
            self._blame([name])
        elif self._rest.failed or self._rest.wealth >= 1:
            self._violations[name] += 1
            self._gross[name] += any(each.gross for each in findings)
            if self._rest.failed and whole.failed:
                self._attribute(sum(each.startswith(self._prefix) for each in whole.slices) - len(self.named))
        else:
            self._forget()

    def _attribute(self, members: int) -> None:
        """Blame the members that stand out, or all if the violations are widespread. Otherwise wait."""
        least = max(2, _TELLING_SHARE * self._violations.total())
        if telling := [
            name for name, count in self._violations.items() if count >= least and self._stands_out(name)
        ]:
            self._blame(telling)
        elif sum(map(self._over_budget, self._violations)) >= min(_SPREAD, members // 2 + 1):
            self.everybody = True

    def _counts(self, name: str) -> list[tuple[int, float]]:
        """Pairs of (count, count that the budget allows), for a member's violations and its gross ones."""
        rules, audits = self._policy.verdict, self._audits[name]
        return [
            (self._violations[name], rules.budget * audits),
            (self._gross[name], rules.gross_budget * audits),
        ]

    def _over_budget(self, name: str) -> bool:
        return any(count > allowed for count, allowed in self._counts(name))

    def _stands_out(self, name: str) -> bool:
        """Whether a member has too many violations to be within the budget, by a Chernoff bound.

        A count alone would not do, since a busy member has many violations even if it is honest.
        """
        return any(
            count > allowed and count - allowed - count * math.log(count / allowed) < math.log(_BY_CHANCE)
            for count, allowed in self._counts(name)
        )

    def _forget(self) -> None:
        for counts in (self._violations, self._audits, self._gross):
            counts.clear()

    def _blame(self, names: list[str]) -> None:
        self.everybody = "" in names
        self.named += filter(None, names)
        self._rest = FailTests(self._policy)
        self._forget()
