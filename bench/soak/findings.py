"""What was done, and which checks failed."""

from collections import Counter, defaultdict
from enum import Enum

SHOWN_PER_CHECK = 5


class Check(Enum):
    INTACT = "nothing is corrupted, misdelivered or leaked"
    ONCE = "no accepted request is sent twice"
    SERVED = "no client of a sound candidate fails"
    VISIBLE = "a broken reply never looks complete"
    COUNTED = "sampled replies equal the outcomes"
    DRAINED = "SIGTERM drains and exits with 0"
    EXERCISED = "the faults took effect"


class Findings:
    def __init__(self) -> None:
        self.done: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.checked: Counter[Check] = Counter()
        self.failed: defaultdict[Check, list[str]] = defaultdict(list)

    def expect(self, check: Check, holds: object, subject: str, otherwise: str) -> None:
        self.checked[check] += 1
        if not holds:
            self.failed[check].append(f"{subject}: {otherwise}")

    def lines(self) -> list[str]:
        lines = [
            f"{group}: " + ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
            for group, counts in self.done.items()
        ]
        lines += ["", f"{'Check':<46}{'made':>8}{'failed':>8}"]
        for check in Check:
            lines.append(f"{check.value:<46}{self.checked[check]:>8}{len(self.failed.get(check, ())):>8}")
        for check, failures in self.failed.items():
            lines += ["", f"FAILED: {check.value}", *(f"- {each}" for each in failures[:SHOWN_PER_CHECK])]
        return lines
