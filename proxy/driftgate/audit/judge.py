"""Judging one choice: screen, probe, blame.

The screen is cheap and may be wrong. Nothing that rests on the reference's numbers convicts until the
reference's generation path, on a cold cache, has said the same.
"""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from driftgate.audit.reference import Session
from driftgate.checks import REFERENCE_CHECKS, CheckResult, run_checks
from driftgate.evidence import Decoding, Evidence, Finding, Method, Row, Served, Unauditable
from driftgate.policy import Policy

Rows = Mapping[int, Row]
Results = dict[str, CheckResult]

TAIL = -10.0
"""Below this, scoring and probes are not compared: the far tail is noisy on honest servers."""


@dataclass(slots=True)
class Judgement:
    """Filled in step by step, so that it still tells the truth if the reference stops answering midway."""

    method: Method | None = None
    rows: Rows = field(default_factory=dict)
    results: Results = field(default_factory=dict)
    confirmed: list[Finding] = field(default_factory=list)
    flagged: bool = False
    reference_fault: str | None = None


class Judge:
    def __init__(
        self, session: Session, served: Served, decoding: Decoding, policy: Policy, rng: random.Random
    ) -> None:
        self.judgement = Judgement()
        self._session = session
        self._served = served
        self._decoding = decoding
        self._policy = policy
        self._rng = rng

    async def run(self) -> None:
        self._served = self._session.fit(self._served)
        if self._session.engine.scores:
            await self._by_scoring()
        else:
            await self._by_probes()

    async def _by_scoring(self) -> None:
        scoring = await self._session.score(self._served)
        if scoring.fault:
            await self._despite_scoring(scoring.fault, {})
            return
        screen = dict(enumerate(scoring.rows))
        findings = self._adopt("scoring", screen)
        if not findings and self._rng.random() >= self._policy.reference.spot_check_rate:
            return
        positions = self._suspects(findings) or {0, self._rng.choice(list(self.judgement.rows))}
        probed = await self._session.probe(self._served, positions, screen)
        if fault := self._contradiction(screen, probed):
            await self._despite_scoring(fault, probed)
        elif not self._confirm(findings, probed) and any(finding.pooled for finding in findings):
            # The probes neither contradict the screen nor bear it out, so they decide on their own.
            await self._on_probes_alone(probed)

    async def _by_probes(self) -> None:
        screen = await self._session.probe(self._served, self._random_positions(), {})
        if findings := self._adopt("probes", screen):
            probed = await self._session.probe(self._served, self._suspects(findings), screen)
            if self._contradiction(screen, probed):
                self.judgement.reference_fault = "it gave two answers to the same probe"
            else:
                self._confirm(findings, probed)

    async def _despite_scoring(self, fault: str, probed: Rows) -> None:
        self.judgement.reference_fault = fault
        await self._on_probes_alone(probed)

    async def _on_probes_alone(self, worst: Rows) -> None:
        """Means come from fresh random positions, since those that the screen found worst are biased."""
        self.judgement.flagged = True
        drawn = await self._session.probe(self._served, self._random_positions(), {})
        means = [finding for finding in self._adopt("probes", drawn) if finding.pooled]
        self._settle(means + self._single_findings({**worst, **drawn}))

    def _adopt(self, method: Method, rows: Rows) -> list[Finding]:
        """Make `rows` the evidence, and return the findings that may convict if probes confirm them."""
        judgement = self.judgement
        judgement.method, judgement.rows, judgement.results = method, rows, self._check(rows)
        findings = _findings(judgement.results)
        judgement.flagged = bool(findings)
        if not findings or self._served.guessed_from is None:
            return findings
        self._served = self._served.first(self._served.certain)
        certain = {at: row for at, row in rows.items() if at < self._served.certain}
        if certain and (findings := self._adopt(method, certain)):
            return findings
        judgement.flagged = True
        raise Unauditable(
            "tokens_uncertain", "a limit was passed only after token ids that had to be guessed"
        )

    def _confirm(self, findings: list[Finding], probed: Rows) -> bool:
        """Keep the findings that the probes bear out, and say whether there are any.

        A mean is scaled by how much of the screen's value the probes found at its worst positions. So an
        error in the screen that is too small to count as a contradiction still cannot convict.
        """
        screened = self._check({at: self.judgement.rows[at] for at in probed})
        again = self._check(probed)
        confirmed = self._single_findings(probed)
        for finding in findings:
            if finding.pooled and not again[finding.check].left_out:
                at_worst = np.isin(sorted(probed), self._worst(finding))
                found = np.nansum(again[finding.check].scores[at_worst])
                claimed = np.nansum(screened[finding.check].scores[at_worst])
                value = finding.value * min(1.0, float(found / claimed))
                if value > finding.limit:
                    confirmed.append(replace(finding, value=value))
        self._settle(confirmed)
        return bool(confirmed)

    def _single_findings(self, probed: Rows) -> list[Finding]:
        certain = {at: row for at, row in probed.items() if at < self._served.certain}
        return [finding for finding in _findings(self._check(certain)) if not finding.pooled]

    def _settle(self, confirmed: list[Finding]) -> None:
        order = list(REFERENCE_CHECKS)
        self.judgement.confirmed = sorted(confirmed, key=lambda finding: order.index(finding.check))
        self.judgement.results = self._check(self.judgement.rows)  # a probe may have shown default steering
        self.judgement.flagged = False

    def _contradiction(self, screen: Rows, probed: Rows) -> str | None:
        worst, at = max(
            (abs(max(logprob, TAIL) - max(screen[at].get(token, _bound(screen[at], logprob)), TAIL)), at)
            for at, row in probed.items()
            for token, logprob in row.items()
        )
        if worst <= self._policy.reference.max_self_diff:
            return None
        return f"its scoring and its generation differ by {worst:.3g} nats at position {at}"

    def _check(self, rows: Rows) -> Results:
        decoding = replace(self._decoding, steered=self._decoding.steered or self._session.engine.steers)
        return run_checks(REFERENCE_CHECKS, Evidence.of(self._served, rows, decoding), self._policy)

    def _worst(self, finding: Finding) -> tuple[int, ...]:
        return finding.suspects[: self._policy.reference.confirming_probes]

    def _suspects(self, findings: Iterable[Finding]) -> set[int]:
        return {at for finding in findings for at in self._worst(finding)}

    def _random_positions(self) -> list[int]:
        everywhere = range(len(self._served.rows))
        positions = [at for at in everywhere if self._served.rows[at]] or list(everywhere)
        return self._rng.sample(positions, min(len(positions), self._policy.reference.screening_probes))


def _findings(results: Results) -> list[Finding]:
    return [finding for result in results.values() for finding in result.findings]


def _bound(row: Row, logprob: float) -> float:
    """The nearest to `logprob` that a token missing from a top list can be.

    The list's lowest entry may be the served token, from anywhere in the tail, so the next one bounds it.
    """
    return min(logprob, sorted(row.values())[:2][-1])
