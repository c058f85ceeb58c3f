"""The verdict of `compare` on a fixed set of recorded requests (items). It claims nothing beyond the set."""

from collections import Counter
from typing import Any

from driftgate.core.evidence import OUTCOMES, Record
from driftgate.core.verdict.situation import reason

LARGEST = {
    "abs_logprob_diff": ("equality", "max_abs"),
    "rel_logprob_diff": ("equality", "max_rel"),
    "mean_kl": ("kl", "mean"),
    "drift": ("drift", "max"),
    "greedy_gap": ("agreement", "max_gap"),
    "divergence_kl": ("control", "divergence_kl"),
    "control_against_itself_kl": ("control", "noise_kl"),
}


class FixedSet:
    def __init__(self, size: int, unrecorded: int, left_out: int, min_coverage: float) -> None:
        """`left_out` counts the logged requests that the recording lacks.

        `unrecorded` counts the requests that a server failed while it was being recorded.
        """
        self.size = size
        self.outcomes: dict[str, int] = dict.fromkeys(OUTCOMES, 0)
        self._unrecorded = unrecorded
        self._left_out = left_out
        self._covered = size >= min_coverage * (size + left_out)
        self._failed: Counter[str] = Counter()
        self._unaudited: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._largest: dict[str, dict[str, Any]] = {}

    def add(self, record: Record) -> None:
        self.outcomes[record.outcome] += 1
        if record.findings:
            finding = record.findings[0]
            self._failed[finding.check] += 1
            self._examples.setdefault(finding.check, f"{record.source}: {finding.message}")
        elif record.outcome != "clean":
            why = record.reason or record.outcome
            self._unaudited[why] += 1
            self._examples.setdefault(why, f"{record.source}: {record.detail or why}")
        for name, (check, measure) in LARGEST.items():
            for choice in record.choices:
                value = choice.measures.get(check, {}).get(measure)
                if value is not None and value > self._largest.get(name, {"value": -1})["value"]:
                    self._largest[name] = {"value": value, "source": record.source}

    def statement(self, caveats: list[str]) -> dict[str, Any]:
        """The verdict object. A pass needs every item to be clean."""
        of, reasons = f"of the {self.size:,} items", []
        verdict = "fail" if self._failed else "undecided"
        for check, count in self._failed.most_common():
            message = f"{count:,} {of} fail the {check} check. The first is {self._examples[check]}."
            reasons.append(reason("violations", message, check))
        for why, count in self._unaudited.most_common():
            example = self._examples[why].rstrip(".")
            reasons.append(reason(why, f"{count:,} {of} could not be judged. The first is {example}."))
        if self._unrecorded:
            message = f"A server failed {self._unrecorded:,} requests while it was being recorded."
            reasons.append(reason("unrecorded", message))
        if not reasons and self._covered and self.outcomes["clean"] == self.size > 0:
            verdict = "pass"
            message = f"All {of} were checked, and are clean. This claim covers that set only."
            reasons.append(reason("all_clean", message))
        if self._left_out:
            message = f"{self._left_out:,} more requests were left out of the recording."
            reasons.append(reason("left_out", message))
        return {
            "verdict": verdict,
            "reasons": reasons + [reason("provenance", caveat) for caveat in caveats],
            "audits": dict(self.outcomes),
            "items": self.size,
            "unaudited": dict(self._unaudited),
            "largest": self._largest,
        }
