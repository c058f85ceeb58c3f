"""Running the checks on the reference's logprobs for one choice, with allowance for penalties.

Where the logprobs come from, and how a finding is confirmed, is up to a class in `references`.
"""

import math
import random
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from driftgate.audit.calls import probes
from driftgate.audit.calls.session import Session
from driftgate.audit.windows import WindowChecks
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks import PICK_CHECKS, REFERENCE_CHECKS, CheckResult, surprise
from driftgate.core.checks.markup import SPECIAL
from driftgate.core.evidence import (
    STAND_IN,
    AuditError,
    Decoding,
    Evidence,
    Finding,
    Method,
    Reason,
    Row,
    Served,
    Unauditable,
    likeliest,
    mass,
)
from driftgate.core.evidence.penalty_bounds import allowed_for
from driftgate.core.policy import Policy, run_checks
from driftgate.engines import ModelTokenizer, Scoring
from driftgate.engines.tasks import MANY_TOKENS, run_in_thread

Rows = Mapping[int, Row]
"""The reference's logprobs, by position in the reply."""
Results = dict[str, CheckResult]

_NOT_IN_STRINGS = re.compile(rf"[\x00-\x1f]|\A(?:{SPECIAL.pattern})?\Z")
_SLIGHT = 0.05
"""A grammar that rules out less probability than this leaves the reference's row usable."""

TAIL = -10.0
"""Logprobs below this are not compared between scoring and probes, since honest servers are noisy there."""


@dataclass(slots=True)
class Judgement:
    """The model stage's result for one choice. It stays valid if the reference stops answering midway."""

    method: Method | None = None
    rows: Rows = field(default_factory=dict)
    results: Results = field(default_factory=dict)
    confirmed: list[Finding] = field(default_factory=list)
    flagged: bool = False
    """The screen found something that was neither confirmed nor cleared."""
    reference_fault: str | None = None
    contradicted_again: str | None = None
    """How the reference contradicted itself, if it was still distrusted for an earlier contradiction."""
    self_diff: float | None = None
    """The largest difference between the reference's scoring and its probes, in nats."""


@dataclass(slots=True)
class Judge:
    session: Session
    served: Served
    decoding: Decoding
    policy: Policy
    rng: random.Random
    judgement: Judgement
    request: GenerationRequest | None = None
    candidate_tokenizer: ModelTokenizer | None = None
    """This and `request` are needed only by a reference that takes no token ids."""
    compare: Callable[[Served, Rows, Decoding, Policy], Results] | None = None
    """Replaces the usual run of the checks, when `compare` has a live candidate and a recorded reference."""
    near_surprise_fail: bool = False
    """The run's `surprise` test is near a fail, so each reply that it measures gets a cold probe."""
    window_checks: WindowChecks | None = None
    """Set for a reply that is released in windows. Every position is then screened, but only once."""
    shared_salt: str | None = None
    """Set if the screen is warm: it may read what earlier audits left in the reference's cache."""
    salt_ignored: bool = False
    """A probe that should have been cold read the cache."""
    _penalties_unknown: AuditError | None = None

    async def adopt(self, method: Method, rows: Rows, screen: Rows | None = None) -> list[Finding]:
        """Make `rows` the judgement's evidence, and return the findings that would convict if confirmed.

        If `rows` are a second look at part of the reply, `screen` holds the first look at all of it.
        """
        judgement = self.judgement
        rows = await self._judgeable(rows)
        judgement.results = await self.results(rows, screen)
        judgement.method, judgement.rows = method, rows
        findings = findings_in(judgement.results)
        judgement.flagged = bool(findings)
        if not findings or self.served.guessed_from is None:
            return findings
        self.served = self.served.first(self.served.certain)
        certain = {at: row for at, row in rows.items() if at < self.served.certain}
        if certain and (findings := await self.adopt(method, certain, screen)):
            return findings
        judgement.flagged = True
        raise Unauditable(
            Reason.TOKENS_UNCERTAIN, "a limit was exceeded only after token ids that had to be guessed"
        )

    async def _judgeable(self, rows: Rows) -> Rows:
        """The rows that checks may use. Also looks up the text of their tokens, where that is needed."""
        served = self.served
        rows = {at: row for at, row in rows.items() if at not in served.unjudged}
        if served.sampler or served.in_strings:
            tokens = {*served.token_ids, *(token for row in rows.values() for token in row)}
            pieces = await self.session.text_tokenizer.each_piece(tokens)
            names = {token: piece.encode(errors="replace") for token, piece in pieces.items()}
            self.served = replace(served, names={**served.names, **names})
            for at in served.in_strings & rows.keys():
                if mass({t: v for t, v in rows[at].items() if _NOT_IN_STRINGS.search(pieces[t])}) > _SLIGHT:
                    del rows[at]
        if not rows:
            raise Unauditable(Reason.NO_CHECK_APPLIED, "a grammar may have picked each token that is known")
        return rows

    async def settle(self, confirmed: list[Finding]) -> None:
        """Close the judgement with these findings, which may be none."""
        order = list(REFERENCE_CHECKS)
        judgement, rows = self.judgement, self.judgement.rows
        if self.session.engine.penalties:  # a probe may just have revealed one, which changes the measures
            judgement.results = await run_in_thread(len(rows) > MANY_TOKENS, self._check, rows, self.policy)
        judgement.confirmed = sorted(confirmed, key=lambda finding: order.index(finding.check))
        judgement.flagged = False

    def graded(self, finding: Finding, confirmed_value: float) -> Finding:
        return replace(finding, gross=self.policy.verdict.is_gross(confirmed_value, finding.limit))

    def suspects(self, findings: Iterable[Finding]) -> set[int]:
        """The positions to probe to confirm these findings. On a long prompt, as few as will do."""
        usual, long = self.policy.reference.confirming_probes, self.session.is_long(self.served)
        return {
            at for each in findings for at in each.suspects[: min(usual, 1 + each.pooled) if long else usual]
        }

    def worth_confirming(self, findings: list[Finding]) -> list[Finding]:
        """On a long prompt, where cold probes are costly, keep only the worst finding per policy action."""
        if not self.session.is_long(self.served):
            return findings
        by_severity = sorted(findings, key=lambda each: each.severity)
        return list({self.policy.action(each.check): each for each in by_severity}.values())

    async def probe_cold(self, positions: Iterable[int], screen: Rows) -> Rows:
        reads = self.session.meter.cache_reads
        rows = await probes.cold(self.session, self.served, positions, screen)
        self.salt_ignored |= self.session.meter.cache_reads > reads
        return rows

    def spot_check_is_due(self) -> bool:
        return self.rng.random() < self.policy.reference.spot_check_rate

    def most_surprising(self) -> set[int]:
        """The most surprising position, to probe cold if this reply could push `surprise` toward a fail."""
        result = self.judgement.results.get(surprise.CHECK.name)
        if (
            not result
            or result.left_out
            or not (self.near_surprise_fail or surprise.is_unusual(result.measures))
        ):
            return set()
        return {sorted(self.judgement.rows)[int(np.nanargmax(np.abs(result.scores)))]}

    def contradiction(
        self, screen: Rows, probed: Rows, lists_best: bool = True, what: str = "scoring and its generation"
    ) -> str | None:
        """How the reference's two answers disagree, if by more than the policy allows."""
        worst, at = largest_difference(screen, probed, lists_best)
        if worst <= self.policy.reference.max_self_diff:
            return None
        fault, server = f"its {what} differ by {worst:.3g} nats at position {at}", self.session.server
        if server.trust.fault or server.cache.trust.fault:
            self.judgement.contradicted_again = fault
        return fault

    def cache_contradiction(self, screen: Rows, probed: Rows, lists_best: bool = True) -> str | None:
        return self.contradiction(screen, probed, lists_best, "cached and its cold answers")

    async def try_cache(self, screen: Rows, at: int, salt: str, lists_best: bool = True) -> str | None:
        """Test a new or distrusted cache: probe position `at` again, and say how it differs from `screen`."""
        session, trust = self.session, self.session.server.cache.trust
        long, reads = session.is_long(self.served), session.meter.cache_reads
        if trust.proven if long else not trust.fault:
            return None
        again = await probes.in_series(session, self.served, [at], salt)
        fault = self.cache_contradiction(screen, again, lists_best)
        if not fault and (long or session.meter.cache_reads > reads):
            trust.matched(self.policy.reference.recovery_audits)
        return fault

    @property
    def stale_warmth(self) -> str | None:
        """Why the warm screen may not be used after all: another audit has since doubted the cache."""
        return self.session.server.cache.trust.fault if self.shared_salt else None

    def distrust_cache(self, fault: str) -> None:
        """Blame the reference's cache, and drop the screen's results unless they flagged something."""
        if not self.judgement.flagged:
            self.judgement.rows, self.judgement.results = {}, {}
        self.judgement.reference_fault = fault
        self.session.server.cache.doubt(fault)

    def distrust_scoring(self, fault: str) -> None:
        self.judgement.reference_fault = fault
        self.session.server.trust.contradicted(fault)

    def review_trust(self, scoring: Scoring, generated: Rows) -> None:
        trust = self.session.server.trust
        if fault := scoring.fault or self.contradiction(
            dict(enumerate(scoring.rows)), generated, scoring.lists_best
        ):
            trust.contradicted(fault)
        else:
            trust.matched(self.policy.reference.recovery_audits)

    def require_known_penalties(self) -> None:
        """Raise if the checks were relaxed because a call to learn the penalties or end tokens failed."""
        if self._penalties_unknown and not self.judgement.confirmed:
            self.judgement.flagged = True
            raise self._penalties_unknown

    async def results(self, rows: Rows, screen: Rows | None) -> Results:
        """Check `rows`. Before a pick is blamed, find out whether a default penalty or a ban explains it."""
        long, engine = len(rows) + len(screen or ()) > MANY_TOKENS, self.session.engine
        known = engine.penalties
        results = await run_in_thread(long, self.check_within, rows, screen)
        if "agreement" in results and results["agreement"].findings:
            try:
                await engine.learn_penalties(self.session.model)
            except AuditError as error:  # the other checks can still convict
                self._penalties_unknown = error
            if self._penalties_unknown or engine.penalties != known:
                results = await run_in_thread(long, self.check_within, rows, screen)
        while await self._learn_end_tokens(rows, results):
            results = await run_in_thread(long, self.check_within, rows, screen)
        return results

    def check_within(self, rows: Rows, screen: Rows | None) -> Results:
        """Check `rows`. The positions that `spare_fraction` excuses are chosen from the whole `screen`."""
        results, shares = self._check(rows, self.policy), _spared_shares(self.policy)
        if not (screen and shares):
            return results
        seen = {**screen, **rows}
        positions = np.array(sorted(seen))
        for name, overall in self.check_unspared(seen).items():
            if name in shares and not overall.left_out:
                count = math.ceil(shares[name] * np.count_nonzero(~np.isnan(overall.scores)))
                spared = set(positions[np.argsort(-overall.scores)[:count]].tolist())
                kept = {at: row for at, row in rows.items() if at not in spared}
                findings = self.check_unspared(kept)[name].findings if kept else []
                results[name] = replace(results[name], findings=findings)
        return results

    def check_unspared(self, rows: Rows) -> Results:
        """Check `rows` as if no check had a `spare_fraction`."""
        changes = {name: {"spare_fraction": 0} for name in _spared_shares(self.policy)}
        return self._check(rows, self.policy.changed(**changes))

    def _check(self, rows: Rows, policy: Policy) -> Results:
        engine, served, decoding = self.session.engine, self.served, self.decoding
        if self.compare:
            return self.compare(served, rows, decoding, policy)
        if engine.steers_unboundedly or self._penalties_unknown:
            decoding = replace(decoding, steered=True)
        results = run_checks(REFERENCE_CHECKS, Evidence.of(served, rows, decoding), policy)
        if (engine.penalties or served.penalties) and not decoding.steered:
            results |= run_checks(PICK_CHECKS, Evidence.of(served, self._penalised(rows), decoding), policy)
        return results

    def _penalised(self, rows: Rows) -> Rows:
        """`rows`, adjusted for the largest effect of the reference's default penalties and the request's."""
        served = self.served
        return allowed_for(served.penalties, served, allowed_for(self.session.engine.penalties, served, rows))

    async def _learn_end_tokens(self, rows: Rows, results: Results) -> bool:
        """Find out whether the tokens passed over at the worst positions are end tokens that were banned.

        True if this changed the known end tokens, so that the checks must run again.
        """
        penalties = self.served.penalties
        blamed = self.suspects(each for each in findings_in(results) if each.check in PICK_CHECKS)
        suspects = {at: rows[at] for at in blamed if penalties.bans_ends(at)}
        if not suspects or penalties.ends is None:
            return False
        rivals = {likeliest(row) for row in self._penalised(suspects).values()}
        ends: frozenset[int] | None = None
        try:
            ends = penalties.ends | {token for token in sorted(rivals) if await self._may_end(token)}
        except AuditError as error:
            if error.reason != Reason.REFERENCE_LACKS:
                self._penalties_unknown = error
        self.served = replace(self.served, penalties=replace(penalties, ends=ends))
        return ends != penalties.ends

    async def _may_end(self, token: int) -> bool:
        """Any special token counts as an end token here, since engines differ on which ones end a reply."""
        tokenizer = self.session.tokenizer
        if token >= STAND_IN or not tokenizer:
            raise self.session.engine.connection.lacks("a way to tell an end token")
        piece = await tokenizer.piece(token)
        return not piece or bool(SPECIAL.fullmatch(piece)) or await tokenizer.is_end_token(token)


def findings_in(results: Results) -> list[Finding]:
    return [finding for result in results.values() for finding in result.findings]


def _spared_shares(policy: Policy) -> dict[str, float]:
    shares = {name: getattr(getattr(policy, name), "spare_fraction", 0) for name in REFERENCE_CHECKS}
    return {name: share for name, share in shares.items() if share}


def largest_difference(screen: Rows, probed: Rows, lists_best: bool = True) -> tuple[float, int]:
    """The largest difference between two answers' logprobs, in nats, and its position."""
    differences = (
        (abs(max(logprob, TAIL) - max(screen[at].get(token, _bound(screen[at], logprob)), TAIL)), at)
        for at, row in probed.items()
        for token, logprob in row.items()
        if lists_best or token in screen[at]
    )
    return max(differences, default=(0.0, 0))


def _bound(row: Row, logprob: float) -> float:
    """The value nearest to `logprob` that a token can have, given that it is missing from a top list.

    The list's lowest entry may be the served token, from anywhere in the tail, so the next one is the bound.
    """
    return min(logprob, sorted(row.values())[:2][-1])
