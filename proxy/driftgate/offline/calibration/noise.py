"""Gathers the measures of a run's distinct replies, such as KL and drift, into arrays."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from driftgate.core.evidence import BASELINE, CONTROL, Floats, Record
from driftgate.core.policy import MeasuredNoise, Spread

MEASURES = {
    "Mean KL": ("kl", "mean"),
    "Largest KL": ("kl", "max"),
    "Capped KL": ("kl", "capped"),
    "Mean drift": ("drift", "mean"),
    "Worst-window drift": ("drift", "window"),
    "Largest drift": ("drift", "max"),
    "Mean greedy gap": ("agreement", "mean_gap"),
    "Largest greedy gap": ("agreement", "max_gap"),
}


class Noise:
    def __init__(self, records: Iterable[Record]) -> None:
        self.replies = 0
        self.repeats = 0
        self.with_nan = 0
        self.unchecked: Counter[str] = Counter()
        self.self_diffs = array("d")
        self.excess = self.excess_tokens = 0.0
        """Sums of the `surprise` check's measures."""
        self._values: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        self._tokens: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        seen: set[str | None] = set()
        for record in records:
            if {CONTROL, BASELINE} & set(record.traits.drawn):  # audited unlike ordinary requests
                continue
            if any(finding.check == "health" and finding.gross for finding in record.findings):
                self.with_nan += 1
            elif record.outcome not in ("clean", "violation"):
                self.unchecked[record.reason or record.outcome] += 1
            elif (key := record.prompt_fingerprint if record.traits.greedy else record.fingerprint) in seen:
                self.repeats += 1
            else:
                seen.add(key)
                self._add(record)

    def values(self, check: str, measure: str) -> Floats:
        """The measure's value in each choice that has it."""
        return np.array(self._values[check, measure])

    def tokens(self, check: str, measure: str) -> Floats:
        """For each of `values`, the number of tokens that it was measured over."""
        return np.array(self._tokens[check, measure])

    def summary(self) -> dict[str, list[float]]:
        """For each measure that was taken: its mean, median, 99th percentile and largest value."""
        return {
            label: [*map(float, (values.mean(), np.median(values), np.quantile(values, 0.99), values.max()))]
            for label, key in MEASURES.items()
            if len(values := self.values(*key))
        }

    def table(self) -> MeasuredNoise:
        """The summary as a policy's `[noise]` table."""
        spreads = {
            label.lower().replace(" ", "_").replace("-", "_"): {
                name: float(f"{value:.3g}") for name, value in zip(Spread.model_fields, row, strict=True)
            }
            for label, row in self.summary().items()
        }
        return MeasuredNoise.model_validate({"replies": self.replies, **spreads})

    def _add(self, record: Record) -> None:
        self.replies += 1
        for choice in record.choices:
            if choice.self_diff is not None:
                self.self_diffs.append(choice.self_diff)
            if surprise := choice.measures.get("surprise"):
                self.excess += surprise["excess"]
                self.excess_tokens += surprise["positions"]
            for check, measure in MEASURES.values():
                if measure in (measures := choice.measures.get(check, {})):
                    self._values[check, measure].append(measures[measure])
                    self._tokens[check, measure].append(measures["positions"])
