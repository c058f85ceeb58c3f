"""A reference that is asked for one position at a time, by generating one token after that prefix."""

from contextlib import suppress

import numpy as np

from driftgate.audit.judge import Judge, Rows, findings_in
from driftgate.core.evidence import AuditError, Finding, Floats


class ProbingReference:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._screened: Rows = {}

    async def screen(self) -> list[Finding]:
        """Probe a random sample of the reply's positions."""
        judge = self._judge
        everywhere = range(len(judge.served.rows))
        known = [at for at in everywhere if judge.served.rows[at]] or list(everywhere)
        positions = judge.rng.sample(known, min(len(known), judge.policy.reference.screening_probes))
        self._screened = await judge.session.probe(judge.served, positions, {})
        return await judge.adopt("probes", self._screened)

    async def confirm(self, findings: list[Finding]) -> None:
        judge = self._judge
        if findings:
            probed = await judge.session.probe(judge.served, judge.suspects(findings), self._screened)
            if judge.contradiction(self._screened, probed):
                judge.judgement.reference_fault = "it gave two answers to the same probe"
            else:
                await self.keep_borne_out(findings, probed)
        if judge.session.scorer:
            await self._try_scoring_again()

    async def keep_borne_out(self, findings: list[Finding], probed: Rows) -> None:
        """Confirm the findings that also show in `probed`, the probes of their worst positions.

        A finding about a mean is lowered by as much as the screen overstated those positions. If that leaves
        nothing confirmed, new probes decide.
        """
        judge = self._judge
        screened = judge.check_unspared({at: judge.judgement.rows[at] for at in probed})
        confirmed = await self._findings_at_single_positions(probed)
        again = judge.check_unspared(probed)
        means = [finding for finding in findings if finding.pooled]
        for finding in (each for each in means if not again[each.check].left_out):
            at_worst = np.isin(sorted(probed), list(judge.suspects([finding])))
            claimed, found = (results[finding.check].scores[at_worst] for results in (screened, again))
            if (least := _discounted(finding.value, claimed, found)) > finding.limit:
                confirmed.append(judge.graded(finding, least))
        if means and not confirmed:
            await self.decide_alone(probed)
        else:
            await judge.settle(confirmed)

    async def decide_alone(self, worst: Rows) -> None:
        """Judge without the earlier screen. Means come from new random positions, as `worst` is biased."""
        judge = self._judge
        judge.judgement.flagged = True
        means = [judge.graded(each, each.value) for each in await self.screen() if each.pooled]
        await judge.settle(means + await self._findings_at_single_positions({**worst, **self._screened}))

    async def _findings_at_single_positions(self, probed: Rows) -> list[Finding]:
        judge = self._judge
        certain = {at: row for at, row in probed.items() if at < judge.served.certain}
        findings = findings_in(await judge.results(certain, judge.judgement.rows))
        return [judge.graded(each, each.value) for each in findings if not each.pooled]

    async def _try_scoring_again(self) -> None:
        """Let scoring that lost its trust earn it back by matching these probes. The audit is unaffected."""
        judge = self._judge
        probed = dict(judge.judgement.rows)
        with suppress(AuditError):
            if 0 not in probed:  # scoring has been seen to break at the first positions alone
                probed |= await judge.session.probe(judge.served, [0], {})
            judge.review_trust(await judge.session.score(judge.served), probed)


def _discounted(mean: float, claimed: Floats, found: Floats) -> float:
    """The screen's mean, less its excess at the probed positions. The excess may be additive or a factor."""
    if not claimed.any():  # the probes showed a penalty that explains every position
        return 0
    excess = np.maximum(claimed - np.nan_to_num(found), 0)
    return float(min(mean - excess.mean(), mean * (1 - excess.sum() / claimed.sum())))
