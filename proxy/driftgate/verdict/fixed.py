"""The verdict on a fixed set of items. No statistics are needed, and nothing is claimed beyond the set."""

from collections import Counter
from typing import Any

from driftgate.evidence import OUTCOMES, Record
from driftgate.verdict.situation import reason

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
        """`left_out` counts the requests that are not in the set, and `unrecorded` those that a
        server failed."""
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
            self._failed[record.findings[0].check] += 1
            self._examples.setdefault(
                record.findings[0].check, f"{record.source}: {record.findings[0].message}"
            )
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
        of = f"of the {self.size:,} items"
        verdict = "fail" if self._failed else "undecided"
        reasons = [
            reason(
                "violations",
                f"{count:,} {of} fail the {check} check. The first is {self._examples[check]}.",
                check,
            )
            for check, count in self._failed.most_common()
        ]
        reasons += [
            reason(
                why, f"{count:,} {of} could not be judged. The first is {self._examples[why].rstrip('.')}."
            )
            for why, count in self._unaudited.most_common()
        ]
        if self._unrecorded:
            reasons.append(
                reason(
                    "unrecorded",
                    f"A server failed {self._unrecorded:,} requests while it was being recorded.",
                )
            )
        left_out = [
            reason("left_out", f"{self._left_out:,} more requests were left out of the recording.")
        ] * bool(self._left_out)
        if not reasons and self._covered and self.outcomes["clean"] == self.size > 0:
            verdict = "pass"
            reasons = [
                reason("all_clean", f"All {of} were checked, and are clean. This claim covers that set only.")
            ]
        return {
            "verdict": verdict,
            "reasons": reasons + left_out + [reason("provenance", caveat) for caveat in caveats],
            "audits": dict(self.outcomes),
            "items": self.size,
            "unaudited": dict(self._unaudited),
            "largest": self._largest,
        }
