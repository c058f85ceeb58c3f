"""Counting a run's outcomes."""

from collections import Counter
from typing import Any

from driftgate.evidence import OUTCOMES, Record
from driftgate.policy import Policy


class Tally:
    def __init__(self, policy: Policy) -> None:
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.unaudited: Counter[str] = Counter()

    def add(self, record: Record) -> None:
        self.outcomes[record.outcome] += 1
        if record.outcome in ("skipped", "error") and record.reason:
            self.unaudited[record.reason] += 1

    def verdict(self) -> dict[str, Any]:
        return {"verdict": "undecided", "reasons": [], "audits": self.outcomes, "unaudited": self.unaudited}
