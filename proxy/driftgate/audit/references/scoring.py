"""A reference that scores the whole reply in one call. Scoring can be wrong, so probes confirm it."""

from driftgate.audit.judge import Judge, Rows, largest_difference
from driftgate.audit.references.probing import ProbingReference
from driftgate.core.evidence import Finding


class ScoringReference:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._probing = ProbingReference(judge)
        self._scored: Rows = {}
        self._fault: str | None = None

    async def screen(self) -> list[Finding]:
        scoring = await self._judge.session.score(self._judge.served)
        self._scored, self._fault = dict(enumerate(scoring.rows)), scoring.fault
        return [] if self._fault else await self._judge.adopt("scoring", self._scored)

    async def confirm(self, findings: list[Finding]) -> None:
        judge, fault = self._judge, self._fault
        probed: Rows = {}
        if not fault:
            if not (findings or judge.spot_check_is_due()):
                return
            positions = judge.suspects(findings) or {0, judge.rng.choice(list(judge.judgement.rows))}
            probed = await judge.session.probe(judge.served, positions, self._scored)
            judge.judgement.self_diff = largest_difference(self._scored, probed)[0]
            fault = judge.contradiction(self._scored, probed)
        if fault:
            judge.distrust_scoring(fault)
            await self._probing.decide_alone(probed)
        else:
            await self._probing.keep_borne_out(findings, probed)
