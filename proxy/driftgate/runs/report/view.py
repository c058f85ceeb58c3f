"""A snapshot of a run. It copies what it needs, so a thread can render it while audits go on."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

from driftgate.core.policy import Policy
from driftgate.core.verdict import Fold
from driftgate.core.verdict.overview import Moment, Overview, WorstAudit
from driftgate.runs.report.audits import Audit

SHOWN_AUDITS = 10
SHOWN_KINDS = 5


@dataclass(slots=True)
class View:
    verdict: dict[str, Any]
    """The verdict object. A running proxy adds keys, such as `breaker` and `queue`."""
    policy: Policy
    overview: Overview
    """A copy, with the present point added to its `moments`."""
    applied: dict[str, int]
    """For each check, how many choices it applied to."""
    time: float
    """The page's "as of" time."""
    live: bool = False
    note: str | None = None
    """A caveat to show under the verdict."""
    audits: dict[str, Audit] = field(default_factory=dict)
    """The details of the `worst` audits, by id. An audit is missing if the ledger no longer has it."""
    ledger_answered: bool = True
    show_content: bool = False

    @classmethod
    def of(cls, fold: Fold, verdict: dict[str, Any], time: float) -> Self:
        source = fold.overview
        overview = copy.deepcopy(replace(source, moments=[]))
        overview.moments = [each for each in source.moments if each.audits < source.audits]
        if source.audits:
            overview.moments.append(Moment(source.audits, source.latest, *fold.tally.wealth))
        return cls(verdict, fold.tally.policy, overview, dict(fold.tally.applied.most_common()), time)

    @property
    def worst(self) -> list[WorstAudit]:
        return self.overview.worst[:SHOWN_AUDITS]

    @property
    def gaps(self) -> dict[str, dict[str, Any]]:
        """The kinds of traffic with the largest share of requests that were not checked."""
        kinds = self.verdict["traffic"]
        shares = {kind: (row["unjudged"] + row["failed"]) / row["requests"] for kind, row in kinds.items()}
        worst_first = sorted(filter(shares.get, shares), key=lambda kind: -shares[kind])
        return {kind: kinds[kind] for kind in worst_first[:SHOWN_KINDS]}

    @property
    def holds_content(self) -> bool:
        return self.show_content and any(audit.content for audit in self.audits.values())
