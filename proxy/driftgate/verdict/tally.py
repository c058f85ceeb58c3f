"""The fold. Whatever is in doubt counts against `pass`, and never toward `fail`."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from driftgate.evidence import CANDIDATE_FAILURES, CONTROL, OUTCOMES, Finding, Record
from driftgate.policy import CHECKS, Policy
from driftgate.verdict.arrival import ArrivalOrder
from driftgate.verdict.bets import OverBudget, WrongSampler, wealth_under_budget
from driftgate.verdict.kinds import Served, kinds_of
from driftgate.verdict.passing import Bearing, PassEvidence
from driftgate.verdict.slices import MAX_MODELS, REPEATED, WORDS, slices_of

TESTS = len(WORDS) + MAX_MODELS + 2
"""One for each slice, one for gross violations, and one for the sampler."""

REMEMBERED = 200_000
"""How many distinct replies are remembered, to know a repeat."""


REPEAT_SPACING = 250
"""Sampled requests that must pass before a repeat keeps a pass fresh again."""


class FailTests:
    def __init__(self, policy: Policy) -> None:
        self._rules = policy.verdict
        self._threshold = TESTS / self._rules.alpha
        self.gross = OverBudget(self._rules.gross_budget, self._threshold)
        self.slices = {name: OverBudget(self._rules.budget, self._threshold) for name in WORDS}
        self.failed = False

    def add(self, names: list[str], findings: Sequence[Finding], base: bool, outran: int) -> None:
        check = findings[0].check if findings else None
        for name in names:
            if (test := self.test_for(name)) and test.add(check, outran):
                self.failed = True
        gross = next((each.check for each in findings if each.gross), None) if check else None
        if base and self.gross.add(gross, outran):
            self.failed = True

    def test_for(self, name: str) -> OverBudget | None:
        if name not in self.slices and len(self.slices) < len(WORDS) + MAX_MODELS:
            self.slices[name] = OverBudget(self._rules.budget, self._threshold)
        return self.slices.get(name)


class Seen(OrderedDict[str | None, int]):
    """The latest fingerprints, each with the count of sampled requests at which it was noted."""

    def note(self, key: str | None, at: int) -> None:
        if key is not None:
            self[key] = at
            if len(self) > REMEMBERED:
                self.popitem(last=False)


class Tally:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.outcomes: dict[str, int] = dict.fromkeys(OUTCOMES, 0)
        self.unaudited: Counter[str] = Counter()
        self.applied: Counter[str] = Counter()
        """For each check, the choices that it applied to."""
        self.repeats = 0
        self.fail = FailTests(policy)
        logged = any(policy.action(check) == "log" for check in CHECKS)
        self.enforced = FailTests(policy) if logged else self.fail
        """The same tests, on only the checks that may block. These trip the breaker."""
        self.as_audited = PassEvidence(policy.verdict)
        """Every audit that has ended, so that bad news never waits for a slow reply."""
        self.as_arrived = PassEvidence(policy.verdict)
        """Only the audits that no open one arrived before. A pass needs both."""
        self.order = ArrivalOrder()
        self.neutral: Counter[str] = Counter()
        self.controls: Counter[str] = Counter()
        """By whether they were `judged`, `failed` by the candidate, or `unjudged`."""
        self.unverified: Counter[str] = Counter()
        """Clean audits with a stage that could not be verified, by API and stage, such as "chat prompt"."""
        self.tokens_scored = (0, 0)
        """In the clean audits: the tokens that the reference scored, and all their tokens."""
        self.since_gross: int | None = None
        self.last_clean: float | None = None
        self.waived: tuple[str, ...] = ()
        self.scoring_fault: str | None = None
        self.sampler = WrongSampler(TESTS / policy.verdict.alpha)
        self.levels: set[str] = set()
        self.first_token_kl = [0.0, 0.0]
        """Over the violations: the sum of the first position's KL, and of the mean's."""
        self._seeds = Seen()
        self._sampled = 0
        self._replies = Seen()
        self._violating_replies = Seen()
        self._violating_prompts = Seen()

    def add(self, record: Record) -> None:
        outcome, control = record.outcome, CONTROL in record.traits.drawn
        self._sampled += 1
        self.outcomes[outcome] += 1
        if outcome in ("skipped", "error") and record.reason and not control:
            self.unaudited[record.reason] += 1
        bearing = None
        if not record.build_changed:
            bearing = self._add_control(record) if control else self._add_sampled(record)
        if bearing:
            self.as_audited.add(bearing)
        for due in self.order.add(record, bearing):
            self.as_arrived.add(due)

    @property
    def evidence(self) -> int:
        """Distinct replies that bear on `pass`."""
        return self.as_audited.replies.audits

    @property
    def against(self) -> int:
        """Those among them that are violations, or were flagged and never cleared."""
        return self.as_audited.replies.against

    def proves_budget(self) -> bool:
        return self.as_audited.proves_budget() and self.as_arrived.proves_budget()

    @property
    def wealth(self) -> tuple[float, float]:
        """Of the best bet on `fail`, which pays at `TESTS / alpha`, and that on `pass`, at `1 / alpha`."""
        tests = (*self.fail.slices.values(), self.fail.gross)
        against = max(self.sampler.wealth, *(test.wealth for test in tests))
        rates, budget = (self.as_arrived.replies, self.as_arrived.requests), self.policy.verdict.budget
        return against, min(wealth_under_budget(each.audits, each.against, budget) for each in rates)

    def _add_sampled(self, record: Record) -> Bearing | None:
        outcome, base = record.outcome, "base" in record.traits.drawn
        checked = outcome in ("clean", "violation")
        # A reply that was partly scored could have convicted, so leaving it out would bias the failing tests.
        examined = (
            checked
            or record.flagged
            or outcome == "reference_fault"
            or any(choice.checked for choice in record.choices)
        )
        if record.choices:
            self._draws(record)
        if examined:
            self._note(record)
        last_seen = self._replies.get(record.fingerprint)
        new, violated_before = last_seen is None, record.fingerprint in self._violating_replies
        if checked and (last_seen is None or self._sampled - last_seen >= REPEAT_SPACING):
            self._replies.note(record.fingerprint, self._sampled)
            if outcome == "clean":
                self.last_clean = max(record.time, self.last_clean or 0)
        if examined and new:
            self._toward_fail(record, slices_of(record.traits), base)
        elif examined:
            self.repeats += 1
            if not violated_before:  # a fault can change the numbers and keep the tokens
                self._toward_fail(record, [REPEATED], base=False)
        if record.findings:
            self._violating_replies.note(record.fingerprint, self._sampled)
        if not base:
            return None
        if record.neutral and not record.flagged:
            self.neutral[record.reason or outcome] += 1
            return None
        if new and outcome == "clean" and self.since_gross is not None:
            self.since_gross += 1
        suspect = outcome == "violation" or record.flagged
        judged = checked or suspect
        failed = record.reason in CANDIDATE_FAILURES and not self.policy.verdict.failures_tolerated
        distinct = new or (outcome == "violation" and not violated_before)
        return Bearing(
            record.time,
            Served(kinds_of(record), None if checked else record.reason or outcome),
            among_replies=suspect if judged and distinct else None,
            among_requests=suspect or failed if judged or failed else None,
        )

    def _add_control(self, record: Record) -> Bearing | None:
        """Text alone often cannot be judged, and then the control is neutral."""
        if record.outcome not in ("clean", "violation"):
            failed = record.reason in CANDIDATE_FAILURES
            self.controls["failed" if failed else "unjudged"] += 1
            if failed and not self.policy.verdict.failures_tolerated:
                return Bearing(record.time, control="failed")
            return Bearing(record.time, control="flagged" if record.flagged else "unjudged")
        self.controls["judged"] += 1
        # The same reply may have been clean when its request was edited.
        key = record.fingerprint and f"{CONTROL} {record.fingerprint}"
        if key not in self._replies:
            self._replies.note(key, self._sampled)
            self._toward_fail(record, [CONTROL], base=False)
        return Bearing(record.time, control="violation" if record.outcome == "violation" else "clean")

    def _note(self, record: Record) -> None:
        """Keep what any examined reply tells, even a repeat."""
        self.scoring_fault = record.scoring_fault
        if not record.neutral:
            self.levels.add(record.evidence)
        if record.outcome == "clean":
            picks = any(
                "agreement" in each.measures or "sampling" in each.measures for each in record.choices
            )
            for stage in record.unverified if picks else (*record.unverified, "pick"):
                self.unverified[f"{record.traits.endpoint} {stage}"] += 1
            for choice in record.choices:
                scored, tokens = self.tokens_scored
                self.tokens_scored = scored + choice.checked, tokens + choice.tokens
        for choice in record.choices:
            self.applied.update(choice.measures.keys())
            if record.findings and "first" in (kl := choice.measures.get("kl", {})):
                self.first_token_kl = [
                    self.first_token_kl[0] + kl["first"],
                    self.first_token_kl[1] + kl["mean"],
                ]
        if record.findings and any(finding.gross for finding in record.findings):
            self.since_gross = 0
        if record.waived != self.waived:
            if not set(self.waived) <= set(record.waived):  # what was gathered without a check is void
                self.as_audited, self.as_arrived = (PassEvidence(self.policy.verdict) for _ in range(2))
                self.order.waiting.clear()
                self._replies.clear()
            self.waived = record.waived

    def _draws(self, record: Record) -> None:
        """Unseeded repeats are fresh draws, and leaving them out would bias the test. A seed is one draw."""
        ratios = record.choices[0].measures.get("sampling")
        if ratios and record.seed_fingerprint not in self._seeds:
            self._seeds.note(record.seed_fingerprint, self._sampled)
            if self.sampler.add(ratios):
                self.fail.failed = True
                self.enforced.failed |= self.policy.action("sampling") == "block"

    def _toward_fail(self, record: Record, names: list[str], base: bool) -> None:
        # A client picks `n`, and each choice has its own chance of a false alarm, so only one of them counts.
        findings = record.findings and [
            each for each in record.findings if each.gross or each.choice == record.counted_choice
        ]
        if findings:
            # A borderline prompt is one piece of evidence, however many replies are drawn from it.
            beyond_doubt = any(each.gross for each in findings) and not record.traits.greedy
            if record.prompt_fingerprint in self._violating_prompts and not beyond_doubt:
                return
            self._violating_prompts.note(record.prompt_fingerprint, self._sampled)
        self.fail.add(names, findings, base, record.outran)
        if self.enforced is not self.fail:
            blocking = [finding for finding in findings if self.policy.action(finding.check) == "block"]
            self.enforced.add(names, blocking, base, record.outran)
