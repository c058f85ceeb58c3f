"""A reference that scores the whole reply in one call. Scoring can be wrong, so cold probes confirm it."""

from driftgate.audit.calls import probes
from driftgate.audit.references.judge import Judge, Rows, largest_difference
from driftgate.audit.references.probing import ProbingReference
from driftgate.core.evidence import Finding, Row, mass
from driftgate.engines import Scoring
from driftgate.engines.base import fresh_salt


class ScoringReference:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._salt = judge.shared_salt or fresh_salt()
        self._probing = ProbingReference(judge, self._salt)
        self._scoring: Scoring | None = None
        self._scored: Rows = {}

    async def screen(self) -> list[Finding]:
        """Score the reply. If the server cannot, as may happen after a long prompt, probe it instead."""
        judge = self._judge
        self._scoring = scoring = await judge.session.score(judge.served, self._salt)
        if scoring is None:
            return await self._probing.screen()
        if scoring.fault:
            return []
        self._scored = dict(enumerate(scoring.rows))
        if judge.decoding.greedy and not scoring.lists_best:
            self._scored = await self._with_best(self._scored)
        return await judge.adopt("scoring", self._scored)

    async def confirm(self, findings: list[Finding]) -> None:
        judge, scoring = self._judge, self._scoring
        if scoring is None:
            await self._probing.confirm(findings)
        elif fault := scoring.fault or judge.stale_warmth:
            (judge.distrust_scoring if scoring.fault else judge.distrust_cache)(fault)
            await self._probing.judge_by_fresh_screen({})
        else:
            await self._confirm_by_probes(findings, scoring)

    async def _confirm_by_probes(self, findings: list[Finding], scoring: Scoring) -> None:
        judge = self._judge
        last = max(judge.judgement.rows)
        cache_fault = None
        if judge.session.server.cache.enabled and judge.session.is_long(judge.served):
            cache_fault = await judge.try_cache(self._scored, last, self._salt, scoring.lists_best)
        positions = judge.suspects(judge.worth_confirming(findings)) | ({last} if cache_fault else set())
        if not positions and not (positions := judge.most_surprising() or self._spot_check()):
            return
        probed = await judge.probe_cold(positions, self._scored)
        judge.judgement.self_diff = largest_difference(self._scored, probed, scoring.lists_best)[0]
        fault = judge.contradiction(self._scored, probed, scoring.lists_best)
        if judge.shared_salt and (fault := cache_fault or fault):
            judge.distrust_cache(fault)  # if scoring is to blame instead, the cold audits will show that
        elif fault:
            judge.distrust_scoring(fault)
        elif cache_fault:  # this audit's scores and probes read no cache, so its result stands
            judge.session.server.cache.doubt(cache_fault)
        await (
            self._probing.judge_by_fresh_screen(probed)
            if fault
            else self._probing.keep_borne_out(findings, probed)
        )

    def _spot_check(self) -> set[int]:
        """The positions to spot-check, if any. One is the first, since scoring can break there alone."""
        judge = self._judge
        scored = list(judge.judgement.rows)
        positions = [min(scored), judge.rng.choice(scored)] if judge.spot_check_is_due() else []
        if positions and judge.session.is_long(judge.served):
            return {judge.rng.choice(positions)}
        return set(positions)

    async def _with_best(self, scored: Rows) -> Rows:
        """Probe the rows that may omit the likeliest token. Any beyond `screening_probes` are dropped."""
        judge = self._judge
        unsure = sorted((at for at in scored if _room(scored[at]) > 0), key=lambda at: -_room(scored[at]))
        asked = unsure[: judge.policy.reference.screening_probes]
        probed = await probes.in_series(judge.session, judge.served, asked, self._salt) if asked else {}
        left_over = set(unsure) - probed.keys()
        return {at: probed.get(at, {}) | row for at, row in scored.items() if at not in left_over}


def _room(row: Row) -> float:
    """By how much the unlisted tokens' probability exceeds that of the best listed one."""
    return 1 - mass(row) - mass({0: max(row.values())})
