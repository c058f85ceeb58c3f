"""A snapshot of a run. It copies what it needs, so a thread can render it while audits go on."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from driftgate.core.evidence import SAMPLING_BETS, Binding
from driftgate.core.policy import Policy
from driftgate.core.verdict import Fold
from driftgate.core.verdict.overview import Moment, Overview, WorstAudit
from driftgate.core.verdict.slices import DESCRIPTIONS
from driftgate.runs.ledger import StoredRun
from driftgate.runs.report import notices
from driftgate.runs.report.audits import Audit
from driftgate.runs.report.wording import figure

SHOWN_AUDITS = 10
SHOWN_KINDS = 5
SHOWN_SLICES = 60


@dataclass(slots=True)
class View:
    verdict: dict[str, Any]
    """The verdict object. A running proxy adds keys, such as `breaker` and `queue`."""
    policy: Policy
    overview: Overview
    """A copy of the fold's overview, with the run's present state added as the last of its `moments`."""
    applied: dict[str, int]
    """For each check, how many choices it applied to."""
    time: float
    """The page's "as of" time."""
    examples: list[tuple[str, str]]
    """If a test over many replies failed the run: the ids of the most telling audits, and what each shows."""
    live: bool = False
    traffic_url: str = ""
    note: str | None = None
    """A caveat to show under the verdict."""
    expired: bool = False
    """The run passed, but the pass is now too old for a rollout gate, or another run has replaced it."""
    started: float = 0
    previous: StoredRun | None = None
    successor: str | None = None
    audits: dict[str, Audit] = field(default_factory=dict)
    """The details of the `worst` audits, by id. An audit is missing if the ledger no longer has it."""
    ledger: str = ""
    ledger_answered: bool = True
    show_content: bool = False

    @classmethod
    def of(cls, fold: Fold, verdict: dict[str, Any], time: float) -> Self:
        source = fold.overview
        overview = copy.deepcopy(replace(source, moments=[]))
        overview.moments = [each for each in source.moments if each.audits < source.audits]
        if source.audits:
            overview.moments.append(Moment(source.audits, source.latest, *fold.tally.wealth))
        applied = dict(fold.tally.applied.most_common())
        return cls(verdict, fold.tally.policy, overview, applied, time, list(_examples(fold)))

    @property
    def headline(self) -> str:
        if self.unchecked:
            return "Pass, but no longer checked"
        return "Passed" if self.expired else str(self.verdict["verdict"]).capitalize()

    @property
    def unchecked(self) -> bool:
        """Whether a live run shows a pass while its reference is down, so a new fault would go unseen."""
        return self.live and self.verdict["verdict"] == "pass" and bool(self.reference_trouble)

    @property
    def reference_trouble(self) -> str | None:
        return notices.reference_trouble(self.verdict)

    @property
    def warnings(self) -> list[tuple[str, str]]:
        return notices.warnings(self.verdict) if self.live else []

    @property
    def only_stale(self) -> bool:
        return [each["code"] for each in self.verdict["reasons"]] == ["stale"]

    @property
    def failed_over_many_replies(self) -> bool:
        return any(each["code"] in ("sampler", "surprise") for each in self.verdict["reasons"])

    @property
    def change(self) -> str | None:
        return notices.what_changed(self.previous, self.verdict["run"]) if self.previous else None

    @property
    def changed_at(self) -> float:
        """When this run took over from `previous`.

        A rollback resumes an older run. Then the time is that of the last write to `previous`.
        """
        before = self.previous
        return before.resumed if before and before.started > self.started else self.started

    @property
    def fleet(self) -> str | None:
        return Binding.of(self.verdict["run"]).fleet

    @property
    def worst(self) -> list[WorstAudit]:
        return self.overview.worst[:SHOWN_AUDITS]

    @property
    def slices(self) -> dict[str, dict[str, Any]]:
        """The slices to show, failed ones first.

        If there are too many, the replicas and models with the fewest violations are left out.
        """
        rows = self.verdict["slices"]
        worst = sorted(
            rows,
            key=lambda name: (not rows[name]["failed"], name not in DESCRIPTIONS, -rows[name]["violations"]),
        )
        kept = set(worst[:SHOWN_SLICES])
        return {
            name: rows[name]
            for name in sorted(rows, key=lambda name: not rows[name]["failed"])
            if name in kept
        }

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


def _examples(fold: Fold) -> Iterator[tuple[str, str]]:
    kept = fold.overview.examples
    if way := fold.tally.sampler.shown:
        for each in kept.get(way, ()):
            odds = f"{figure(math.exp(each.nats))} times" if each.nats < 13 else "over 100,000 times"
            yield each.id, f"the tokens are {odds} as likely if drawn {SAMPLING_BETS[way]}"
    for way in {
        "lower" if test.shown == "lower" else "higher" for test in fold.tally.surprise.values() if test.shown
    }:
        for each in kept.get(way, ()):
            size = f"{figure(each.nats / max(each.tokens, 1))} nats {way} than expected"
            yield each.id, f"the surprise of {each.tokens:,} tokens is on average {size}"
