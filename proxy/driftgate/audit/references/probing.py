"""A reference that is asked for one position at a time. Also the cold probes that every conviction needs.

A screen's probes read the cache, which may be corrupt. So each finding's worst positions are probed again,
each under a salt that nothing has used, and only what those cold probes bear out is confirmed.
"""

from contextlib import suppress

import numpy as np

from driftgate.audit.calls import probes
from driftgate.audit.references.judge import Judge, Rows, findings_in
from driftgate.core.checks.health import loop_start
from driftgate.core.evidence import AuditError, Finding, Floats, Row, Served
from driftgate.engines.base import fresh_salt
from driftgate.engines.rows import LOGIT

_ALL_PROBES_FROM_TOKENS = 8192
"""A warm screen of fewer tokens than this gets fewer probes, in proportion. A cached probe recomputes up to
one cache block (128 tokens on a CPU), so the default 32 probes then cost at most half a cold prefill."""

_LOOP_POSITIONS, _ODD_PICKS = 8, 4

_BORNE_OUT = 0.75
"""A cold probe confirms a cached one if it finds at least this share of the difference from the candidate."""

_OVERSTATED = "twice, its cached answers were further from the candidate's than its cold ones"
_READ_CACHE = "it read its cache despite a fresh salt, so it cannot confirm a finding"


class ProbingReference:
    def __init__(self, judge: Judge, salt: str | None = None) -> None:
        """`salt` is one under which the reference may have cached this reply already."""
        self._judge = judge
        self._window_checks = None if judge.session.server.cache.trust.fault else judge.window_checks
        self._salt = (
            judge.shared_salt or salt or (self._window_checks.salt if self._window_checks else fresh_salt())
        )
        self._screened: Rows = {}
        self._fault: str | None = None

    async def screen(self) -> list[Finding]:
        return await self._screen(self._salt, warm=bool(self._judge.shared_salt))

    async def confirm(self, findings: list[Finding]) -> None:
        judge, fault = self._judge, self._fault or self._judge.stale_warmth
        probed: Rows = {}
        if not fault and (
            positions := judge.suspects(judge.worth_confirming(findings)) or self._spot_check()
        ):
            probed = await judge.probe_cold(positions, self._screened)
            fault = judge.cache_contradiction(self._screened, probed)
        if fault:
            judge.distrust_cache(fault)
        if fault and judge.shared_salt:
            await self.judge_by_fresh_screen(probed)
        elif probed and not fault:
            await self.keep_borne_out(findings, probed)
        if judge.session.scorer and judge.session.server.trust.fault:
            await self._try_scoring_again()

    def _spot_check(self) -> set[int]:
        judge = self._judge
        due = judge.shared_salt and judge.spot_check_is_due()
        return judge.most_surprising() or ({judge.rng.choice(list(judge.judgement.rows))} if due else set())

    async def keep_borne_out(self, findings: list[Finding], probed: Rows) -> None:
        """Confirm the findings that also show in `probed`, the cold probes of their worst positions.

        A finding about a mean is lowered by as much as the screen overstated those positions. If that leaves
        nothing confirmed, new probes decide.
        """
        judge, chosen = self._judge, self._judge.worth_confirming(findings)
        confirmed = await self._findings_at_single_positions(probed)
        for finding, claimed, found in self._at_worst(chosen, probed):
            # The screen's error may be an offset or a factor, so allow for both.
            excess = float(np.maximum(claimed - found, 0).mean())
            least = min(finding.value - excess, finding.value * self._share(finding, claimed, found))
            if least > finding.limit:
                confirmed.append(judge.graded(finding, least))
        if not confirmed and (chosen != findings or any(each.pooled for each in findings)):
            await self.judge_by_fresh_screen(probed)
        else:
            await self._settle(confirmed)

    async def judge_by_fresh_screen(self, worst: Rows) -> None:
        """Discard the earlier screen, and judge by a new one under a fresh salt.

        `worst` has the cold probes of the earlier screen's worst positions. They would bias a mean, so means
        come from new random positions.
        """
        judge = self._judge
        findings = await self._screen(fresh_salt(), warm=False)
        chosen = judge.worth_confirming(findings)
        suspects = judge.suspects(chosen)
        probed = {**worst, **await judge.probe_cold(suspects - worst.keys(), self._screened)}
        at_suspects = {at: _comparable(probed[at], self._screened.get(at, {})) for at in suspects}
        if fault := self._fault or judge.cache_contradiction(self._screened, at_suspects):
            judge.distrust_cache(fault)
            return
        confirmed, overstated = await self._findings_at_single_positions(probed), len(chosen) < len(findings)
        for finding, claimed, found in self._at_worst(chosen, probed):
            share = self._share(finding, claimed, found)
            overstated |= share < _BORNE_OUT and bool(claimed.any())
            if share >= _BORNE_OUT and finding.value * share > finding.limit:
                confirmed.append(judge.graded(finding, finding.value * share))
        if overstated and not confirmed:
            judge.distrust_cache(_OVERSTATED)
        else:
            await self._settle(confirmed)

    async def _screen(self, salt: str, warm: bool) -> list[Finding]:
        """Probe positions from all over the reply. If the cache then fails `try_cache`, no row is used."""
        judge, served = self._judge, self._judge.served
        count = judge.policy.reference.screening_probes
        if warm:
            share = (served.prompt_tokens + len(served.token_ids)) / _ALL_PROBES_FROM_TOKENS
            count = max(1, int(count * min(1, share)))
        everywhere = [at for at in range(len(served.rows)) if at not in served.unjudged]
        known = [at for at in everywhere if served.rows[at]] or everywhere
        positions = probes.spread(known, count, judge.rng) + _suspicious_positions(
            served, judge.decoding.greedy
        )
        if judge.session.is_long(served):
            positions.append(known[0])  # a fault of the candidate's cache shows most at the start
        earlier = self._window_checks.rows_for(served) if self._window_checks and salt == self._salt else {}
        if judge.window_checks:
            positions = [at for at in everywhere if at not in earlier] or everywhere[-1:]
        probed = await probes.in_series(judge.session, served, positions, salt)
        self._screened = earlier | probed
        self._fault = await judge.try_cache(self._screened, next(iter(probed)), salt)
        if self._window_checks and not self._fault:
            self._window_checks.keep(served, earlier | probed)
        return [] if self._fault else await judge.adopt("probes", self._screened)

    def _at_worst(self, findings: list[Finding], probed: Rows) -> list[tuple[Finding, Floats, Floats]]:
        """Each finding about a mean, with its worst positions' values: by the screen, and by `probed`."""
        judge, compared = self._judge, []
        for finding in (each for each in findings if each.pooled):
            screened, again = (
                judge.check_unspared({at: rows[at] for at in judge.suspects([finding])})[finding.check]
                for rows in (judge.judgement.rows, probed)
            )
            if not again.left_out:
                compared.append((finding, np.nan_to_num(screened.scores), np.nan_to_num(again.scores)))
        return compared

    def _share(self, finding: Finding, claimed: Floats, found: Floats) -> float:
        """How much of a mean the cold probes bear out. 0 if a penalty has since explained it all.

        An honest reply may have one real outlier. So confirming the worst position counts for that position
        alone, and the other probes decide how much of the rest of the reply is confirmed.
        """
        if not claimed.any():
            return 0
        borne, worst = np.minimum(claimed, found), int(claimed.argmax())
        overall = borne.sum() / claimed.sum()
        if (others := claimed.sum() - claimed[worst]) <= 0:
            return float(overall)
        of_rest = (borne.sum() - borne[worst]) / others
        total = finding.value * len(self._judge.judgement.rows)
        return float(min(overall, of_rest + (borne[worst] - of_rest * claimed[worst]) / total))

    async def _findings_at_single_positions(self, probed: Rows) -> list[Finding]:
        judge = self._judge
        certain = {at: row for at, row in probed.items() if at < judge.served.certain}
        certain = {
            at: row
            for at, row in certain.items()
            if at in judge.judgement.rows or not judge.served.in_strings
        }
        findings = findings_in(await judge.results(certain, judge.judgement.rows)) if certain else []
        return [judge.graded(each, each.value) for each in findings if not each.pooled]

    async def _settle(self, confirmed: list[Finding]) -> None:
        judge = self._judge
        if confirmed and judge.salt_ignored:
            judge.judgement.flagged = True
            judge.distrust_cache(_READ_CACHE)
        else:
            await judge.settle(confirmed)

    async def _try_scoring_again(self) -> None:
        """Test distrusted scoring against these probes, so that it can regain trust. No finding changes."""
        judge = self._judge
        if self._fault or (judge.session.is_long(judge.served) and not judge.spot_check_is_due()):
            return
        probed = dict(judge.judgement.rows)
        with suppress(AuditError):
            if scoring := await judge.session.score(judge.served, None):
                if 0 not in probed:  # scoring has been seen to break at the first positions alone
                    probed |= await probes.cold(judge.session, judge.served, [0], {})
                judge.review_trust(scoring, probed)


def _comparable(probed: Row, screened: Row) -> Row:
    """Keep `probed`'s best token and those in `screened`. An earlier screen may have asked for others."""
    best = max(probed.values(), default=0)
    return {token: value for token, value in probed.items() if token in screened or value == best}


def _suspicious_positions(served: Served, greedy: bool) -> list[int]:
    """Suspicious positions, judging by the reply alone, that a random sample would probably miss.

    They are the start of a final loop, and the greedy picks that were not the candidate's own best.
    """
    start = loop_start(served.token_ids)
    looping = [] if start is None or greedy else list(range(start, start + _LOOP_POSITIONS))
    pairs = enumerate(zip(served.token_ids, served.rows, strict=True)) if greedy else ()
    gaps = {at: max(row.values()) - row[token] for at, (token, row) in pairs if token in row}
    odd = sorted((at for at, gap in gaps.items() if gap > LOGIT), key=lambda at: -gaps[at])
    return looping + odd[:_ODD_PICKS]
