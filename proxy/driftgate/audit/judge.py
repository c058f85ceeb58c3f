"""Judging one choice: screen, probe, blame.

The screen is cheap and may be wrong. Nothing that rests on the reference's numbers convicts until the
reference's generation path, on a cold cache, has said the same.
"""

import math
import random
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from driftgate.audit.reference import Session
from driftgate.checks import REFERENCE_CHECKS, CheckResult, run_checks
from driftgate.checks.markup import SPECIAL
from driftgate.engines import Scoring
from driftgate.evidence import (
    STAND_IN,
    AuditError,
    Decoding,
    Evidence,
    Finding,
    Floats,
    Method,
    Reason,
    Row,
    Served,
    Unauditable,
)
from driftgate.policy import Policy
from driftgate.threads import MANY_TOKENS, run_in_thread

Rows = Mapping[int, Row]
Results = dict[str, CheckResult]

_PICK_CHECKS = {name: REFERENCE_CHECKS[name] for name in ("agreement", "health")}
"""These judge which token was picked, so they must allow for penalties."""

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
    self_diff: float | None = None


class Judge:
    def __init__(
        self,
        session: Session,
        served: Served,
        decoding: Decoding,
        policy: Policy,
        rng: random.Random,
        judgement: Judgement,
    ) -> None:
        self.judgement = judgement
        self._session = session
        self._served = served
        self._decoding = decoding
        self.policy = policy
        self._rng = rng
        self._trust = session.reference.trust
        self._penalties_unknown: AuditError | None = None

    async def run(self) -> None:
        self._served = self._session.fit(self._served)
        if not self._session.engine.scores:
            await self._by_probes()
        elif self._trust.fault is None:
            await self._by_scoring()
        else:
            await self._by_probes()
            await self._try_scoring_again()
        if self._penalties_unknown and not self.judgement.confirmed:
            self.judgement.flagged = True
            raise self._penalties_unknown

    async def _by_scoring(self) -> None:
        scoring = await self._session.score(self._served)
        if scoring.fault:
            await self._despite_scoring(scoring.fault, {})
            return
        screen = dict(enumerate(scoring.rows))
        findings = await self._adopt("scoring", screen)
        if not findings and self._rng.random() >= self.policy.reference.spot_check_rate:
            return
        positions = self._suspects(findings) or {0, self._rng.choice(list(self.judgement.rows))}
        probed = await self._session.probe(self._served, positions, screen)
        self.judgement.self_diff = _largest_difference(screen, probed)[0]
        if fault := self._contradiction(screen, probed):
            await self._despite_scoring(fault, probed)
        else:
            await self._confirm(findings, probed)

    async def _by_probes(self) -> None:
        screen = await self._session.probe(self._served, self._random_positions(), {})
        if findings := await self._adopt("probes", screen):
            probed = await self._session.probe(self._served, self._suspects(findings), screen)
            if self._contradiction(screen, probed):
                self.judgement.reference_fault = "it gave two answers to the same probe"
            else:
                await self._confirm(findings, probed)

    async def _despite_scoring(self, fault: str, probed: Rows) -> None:
        self.judgement.reference_fault = fault
        self._trust.contradicted(fault)
        await self._on_probes_alone(probed)

    async def _try_scoring_again(self) -> None:
        """Hold scoring against this audit's probes. The audit itself is already decided."""
        probed = dict(self.judgement.rows)
        with suppress(AuditError):
            if 0 not in probed:  # scoring has been seen to break at the first positions alone
                probed |= await self._session.probe(self._served, [0], {})
            self._review_trust(await self._session.score(self._served), probed)

    def _review_trust(self, scoring: Scoring, generated: Rows) -> None:
        if fault := scoring.fault or self._contradiction(dict(enumerate(scoring.rows)), generated):
            self._trust.contradicted(fault)
        else:
            self._trust.matched(self.policy.reference.recovery_audits)

    async def _on_probes_alone(self, worst: Rows) -> None:
        """Means come from fresh random positions, since those that the screen found worst are biased."""
        self.judgement.flagged = True
        drawn = await self._session.probe(self._served, self._random_positions(), {})
        means = [self._graded(each, each.value) for each in await self._adopt("probes", drawn) if each.pooled]
        await self._settle(means + await self._single_findings({**worst, **drawn}))

    async def _adopt(self, method: Method, rows: Rows, screen: Rows | None = None) -> list[Finding]:
        """Make `rows` the evidence, and return the findings that may convict if probes confirm them.

        `screen` is the larger part of the reply that `rows` are a second look at, if there is one.
        """
        judgement = self.judgement
        judgement.results = await self._results(rows, screen)
        judgement.method, judgement.rows = method, rows
        findings = _findings(judgement.results)
        judgement.flagged = bool(findings)
        if not findings or self._served.guessed_from is None:
            return findings
        self._served = self._served.first(self._served.certain)
        certain = {at: row for at, row in rows.items() if at < self._served.certain}
        if certain and (findings := await self._adopt(method, certain, screen)):
            return findings
        judgement.flagged = True
        raise Unauditable(
            Reason.TOKENS_UNCERTAIN, "a limit was passed only after token ids that had to be guessed"
        )

    async def _confirm(self, findings: list[Finding], probed: Rows) -> None:
        """Keep the findings that the probes bear out.

        If only a mean is left in doubt, probes alone decide.
        """
        unspared = _sparing_nothing(self.policy)
        screened = self._check({at: self.judgement.rows[at] for at in probed}, unspared)
        confirmed = await self._single_findings(probed)
        again = self._check(probed, unspared)
        means = [finding for finding in findings if finding.pooled]
        for finding in (each for each in means if not again[each.check].left_out):
            at_worst = np.isin(sorted(probed), self._worst(finding))
            claimed, found = (results[finding.check].scores[at_worst] for results in (screened, again))
            if (least := _discounted(finding.value, claimed, found)) > finding.limit:
                confirmed.append(self._graded(finding, least))
        if means and not confirmed:
            await self._on_probes_alone(probed)
        else:
            await self._settle(confirmed)

    def _graded(self, finding: Finding, value: float) -> Finding:
        return replace(finding, gross=self.policy.verdict.is_gross(value, finding.limit))

    async def _single_findings(self, probed: Rows) -> list[Finding]:
        certain = {at: row for at, row in probed.items() if at < self._served.certain}
        findings = _findings(await self._results(certain, self.judgement.rows))
        return [self._graded(each, each.value) for each in findings if not each.pooled]

    async def _settle(self, confirmed: list[Finding]) -> None:
        order = list(REFERENCE_CHECKS)
        judgement, rows = self.judgement, self.judgement.rows
        if self._session.engine.penalties:  # a probe may just have shown one
            judgement.results = await run_in_thread(len(rows) > MANY_TOKENS, self._check, rows)
        judgement.confirmed = sorted(confirmed, key=lambda finding: order.index(finding.check))
        judgement.flagged = False

    def _contradiction(self, screen: Rows, probed: Rows) -> str | None:
        worst, at = _largest_difference(screen, probed)
        if worst <= self.policy.reference.max_self_diff:
            return None
        return f"its scoring and its generation differ by {worst:.3g} nats at position {at}"

    async def _results(self, rows: Rows, screen: Rows | None) -> Results:
        """Check `rows`. Before a pick is blamed, find out whether a default penalty or a ban explains it."""
        long, engine = len(rows) + len(screen or ()) > MANY_TOKENS, self._session.engine
        known = engine.penalties
        results = await run_in_thread(long, self._check_within, rows, screen)
        if "agreement" in results and results["agreement"].findings:
            try:
                await engine.learn_penalties(self._session.model)
            except AuditError as error:  # the other checks can still convict
                self._penalties_unknown = error
            if self._penalties_unknown or engine.penalties != known:
                results = await run_in_thread(long, self._check_within, rows, screen)
        while await self._learn_end_tokens(rows, results):
            results = await run_in_thread(long, self._check_within, rows, screen)
        return results

    async def _learn_end_tokens(self, rows: Rows, results: Results) -> bool:
        """Ask whether the worst picks passed over banned end tokens. True if anything was learned."""
        penalties = self._served.penalties
        blamed = self._suspects(each for each in _findings(results) if each.check in _PICK_CHECKS)
        suspects = {at: rows[at] for at in blamed if penalties.bans_ends(at)}
        if not suspects or penalties.ends is None:
            return False
        rivals = {max(row, key=row.__getitem__) for row in self._allowed(self._served, suspects).values()}
        ends: frozenset[int] | None = None
        try:
            ends = penalties.ends | {token for token in sorted(rivals) if await self._may_end(token)}
        except AuditError as error:
            if error.reason != Reason.REFERENCE_LACKS:
                self._penalties_unknown = error
        self._served = replace(self._served, penalties=replace(penalties, ends=ends))
        return ends != penalties.ends

    async def _may_end(self, token: int) -> bool:
        """Any special token may, since engines differ on which of them end a reply."""
        engine, model = self._session.engine, self._session.model
        if token >= STAND_IN or not engine.tokenises:
            raise engine.connection.lacks("a way to tell an end token")
        (piece,) = await engine.pieces(model, [token])
        return not piece or bool(SPECIAL.fullmatch(piece)) or await engine.is_end_token(model, token)

    def _allowed(self, served: Served, rows: Rows) -> Rows:
        """`rows`, after the reference's default penalties and the request's own."""
        return served.penalties.allowed_for(served, self._session.engine.penalties.allowed_for(served, rows))

    def _check_within(self, rows: Rows, screen: Rows | None) -> Results:
        """The positions that a check spares are the worst of all that were seen, not of these few again."""
        results, shares = self._check(rows), _spared_shares(self.policy)
        if not (screen and shares):
            return results
        seen = {**screen, **rows}
        positions, unspared = np.array(sorted(seen)), _sparing_nothing(self.policy)
        for name, overall in self._check(seen, unspared).items():
            if name in shares and not overall.left_out:
                count = math.ceil(shares[name] * np.count_nonzero(~np.isnan(overall.scores)))
                spared = set(positions[np.argsort(-overall.scores)[:count]].tolist())
                kept = {at: row for at, row in rows.items() if at not in spared}
                findings = self._check(kept, unspared)[name].findings if kept else []
                results[name] = replace(results[name], findings=findings)
        return results

    def _check(self, rows: Rows, policy: Policy | None = None) -> Results:
        judge = self
        if policy is not None:  # `check` reads the policy from its judge
            judge = copy(self)
            judge.policy = policy
        return judge.check(self._served, rows, self._decoding)

    def check(self, served: Served, rows: Rows, decoding: Decoding) -> Results:
        engine = self._session.engine
        if engine.steers_unboundedly or self._penalties_unknown:
            decoding = replace(decoding, steered=True)
        results = run_checks(REFERENCE_CHECKS, Evidence.of(served, rows, decoding), self.policy)
        if (engine.penalties or served.penalties) and not decoding.steered:
            allowed = Evidence.of(served, self._allowed(served, rows), decoding)
            results |= run_checks(_PICK_CHECKS, allowed, self.policy)
        return results

    def _worst(self, finding: Finding) -> tuple[int, ...]:
        return finding.suspects[: self.policy.reference.confirming_probes]

    def _suspects(self, findings: Iterable[Finding]) -> set[int]:
        return {at for finding in findings for at in self._worst(finding)}

    def _random_positions(self) -> list[int]:
        everywhere = range(len(self._served.rows))
        positions = [at for at in everywhere if self._served.rows[at]] or list(everywhere)
        return self._rng.sample(positions, min(len(positions), self.policy.reference.screening_probes))


def _findings(results: Results) -> list[Finding]:
    return [finding for result in results.values() for finding in result.findings]


def _spared_shares(policy: Policy) -> dict[str, float]:
    shares = {name: getattr(getattr(policy, name), "spare_fraction", 0) for name in REFERENCE_CHECKS}
    return {name: share for name, share in shares.items() if share}


def _sparing_nothing(policy: Policy) -> Policy:
    return policy.changed(**{name: {"spare_fraction": 0} for name in _spared_shares(policy)})


def _discounted(mean: float, claimed: Floats, found: Floats) -> float:
    """The screen's mean, less as much as it overstated the probed positions, by a sum or a factor."""
    if not claimed.any():  # a penalty that the probes showed explains them all
        return 0
    excess = np.maximum(claimed - np.nan_to_num(found), 0)
    return float(min(mean - excess.mean(), mean * (1 - excess.sum() / claimed.sum())))


def _largest_difference(screen: Rows, probed: Rows) -> tuple[float, int]:
    """In nats, and at which position."""
    return max(
        (abs(max(logprob, TAIL) - max(screen[at].get(token, _bound(screen[at], logprob)), TAIL)), at)
        for at, row in probed.items()
        for token, logprob in row.items()
    )


def _bound(row: Row, logprob: float) -> float:
    """The nearest to `logprob` that a token missing from a top list can be.

    The list's lowest entry may be the served token, from anywhere in the tail, so the next one bounds it.
    """
    return min(logprob, sorted(row.values())[:2][-1])
