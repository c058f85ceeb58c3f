"""The numbers that a report shows beside the verdict. They take bounded memory, however long the run."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from driftgate.core.evidence import SAMPLING_BETS, Cost, Record
from driftgate.core.verdict.tally import Tally

MAX_MOMENTS = 400
MAX_WORST = 20
MAX_EXAMPLES = 3
PACE_AUDITS = 100
BINS_PER_DECADE = 4
LEAST_BIN = -9 * BINS_PER_DECADE
"""The histogram bin for every value under 1e-9."""

MEASURES = {"kl": ("kl", "mean"), "drift": ("drift", "mean"), "peak": ("drift", "max")}


class Moment(NamedTuple):
    """One point of the evidence chart: `Tally.wealth` after some number of audits."""

    audits: int
    time: float
    toward_fail: float
    toward_pass: float


class WorstAudit(NamedTuple):
    severity: float
    """The worst finding's value divided by its limit. A limit of 0 counts as 0.001."""
    id: str
    time: float
    message: str
    has_content: bool
    has_limit: bool = True
    """False if the finding's limit is 0, so that `severity` cannot be shown as a multiple of the limit."""


class Example(NamedTuple):
    """A reply that gave strong evidence to the sampler or surprise test, which each add up many replies."""

    nats: float
    """For the sampler test, the reply's log-likelihood ratio. For surprise, the size of its excess."""
    id: str
    tokens: int


@dataclass(slots=True)
class Totals:
    """The exact count, sum and maximum of a measure, which its histogram can only approximate."""

    count: int = 0
    total: float = 0
    largest: float = 0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        if value > self.largest:
            self.largest = value


@dataclass(slots=True)
class Overview:
    audits: int = 0
    moments: list[Moment] = field(default_factory=list)
    """One point for every `stride` audits. When the list is full, it is halved and `stride` doubles."""
    stride: int = 1
    latest: float = 0
    """When the last audited request arrived."""
    pace: list[tuple[float, int]] = field(default_factory=list)
    """For each of the latest audits that added evidence: `latest`, and `Tally.evidence` after it."""
    bins: dict[str, Counter[int]] = field(default_factory=lambda: {name: Counter() for name in MEASURES})
    """A histogram of each of `MEASURES`, counting choices. Bin b starts at 10 ** (b / BINS_PER_DECADE)."""
    totals: dict[str, Totals] = field(default_factory=lambda: {name: Totals() for name in MEASURES})
    drift_by_position: list[tuple[float, int]] = field(default_factory=list)
    """For each span of `ChoiceResult.drift_by_position`: the sum of the choices' means, and their count."""
    largest_by_position: dict[int, float] = field(default_factory=dict)
    """For each of those spans, the largest of the choices' means."""
    worst: list[WorstAudit] = field(default_factory=list)
    examples: dict[str, list[Example]] = field(default_factory=dict)
    """The replies with most evidence for each of `SAMPLING_BETS`, and for `higher` or `lower` surprise."""
    failed_at: float | None = None
    """The arrival time of the request whose audit failed the run."""
    details: dict[str, str] = field(default_factory=dict)
    """For each reason code of a skip or an error, the latest record's `detail`."""
    cost: Cost = field(default_factory=Cost)
    self_checks: int = 0
    """How many choices the reference both scored and probed, so that the two could be compared."""
    largest_self_diff: float = 0
    failures_in_a_row: int = 0
    """How many of the latest audits could not finish. A replay gives up after many."""

    def __post_init__(self) -> None:
        self.bins = {name: self.bins.get(name, Counter()) for name in MEASURES}

    def add(self, record: Record, tally: Tally) -> None:
        """Call this after `tally.add(record)`."""
        self.audits += 1
        self.latest = max(self.latest, record.time)
        if not self.pace or self.pace[-1][1] != tally.evidence:
            self.pace.append((self.latest, tally.evidence))
            del self.pace[:-PACE_AUDITS]
        if self.audits % self.stride == 0:
            self.moments.append(Moment(self.audits, self.latest, *tally.wealth))
        if len(self.moments) == MAX_MOMENTS:
            self.moments, self.stride = self.moments[1::2], 2 * self.stride
        if tally.fail.failed and self.failed_at is None:
            self.failed_at = record.time
        work = record.work_done
        self.cost.scoring_calls += work.scoring_calls
        self.cost.probes += work.probes
        self.cost.tokens += work.tokens
        self.cost.cached_tokens += work.cached_tokens
        self.failures_in_a_row = self.failures_in_a_row + 1 if record.could_not_finish else 0
        if record.detail:
            self.details[record.reason or record.outcome] = record.detail
        if not record.build_changed:
            self._add_measures(record)
            self._keep_if_worst(record)
            self._keep_if_telling(record)

    def _add_measures(self, record: Record) -> None:
        for choice in record.choices:
            for name, (check, measure) in MEASURES.items():
                if (value := choice.measures.get(check, {}).get(measure)) is not None:
                    self.bins[name][_bin(value)] += 1
                    self.totals[name].add(min(value, 1e9) if value > 0 else 0)
            spans = self.drift_by_position
            spans += [(0.0, 0)] * (len(choice.drift_by_position) - len(spans))
            for at, mean in enumerate(choice.drift_by_position):
                if mean is not None:
                    spans[at] = spans[at][0] + mean, spans[at][1] + 1
                    if mean > self.largest_by_position.get(at, 0):
                        self.largest_by_position[at] = mean
            if choice.self_diff is not None:
                self.self_checks += 1
                self.largest_self_diff = max(self.largest_self_diff, choice.self_diff)

    def _keep_if_worst(self, record: Record) -> None:
        if record.findings:
            finding = max(record.findings, key=lambda each: each.severity)
            entry = WorstAudit(
                finding.severity,
                record.id,
                record.time,
                finding.message,
                bool(record.content),
                bool(finding.limit),
            )
            self.worst = sorted([*self.worst, entry], reverse=True)[:MAX_WORST]

    def _keep_if_telling(self, record: Record) -> None:
        measures = record.choices[0].measures if record.choices else {}
        drawn, surprise = measures.get("sampling", {}), measures.get("surprise", {})
        told = [(way, drawn[way], drawn) for way in SAMPLING_BETS if way in drawn]
        if excess := surprise.get("excess"):
            told.append(("higher" if excess > 0 else "lower", abs(excess), surprise))
        for way, nats, of in told:
            kept = self.examples.get(way, [])
            if 0 < nats < math.inf and (len(kept) < MAX_EXAMPLES or nats > kept[-1].nats):
                example = Example(nats, record.id, int(of.get("positions", 0)))
                self.examples[way] = sorted([*kept, example], reverse=True)[:MAX_EXAMPLES]


def _bin(value: float) -> int:
    return math.floor(BINS_PER_DECADE * math.log10(min(value, 1e9))) if value > 1e-9 else LEAST_BIN
