"""The fold. Whatever is in doubt counts against `pass`, and never toward `fail`."""

import copy
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence

from driftgate.evidence import CANDIDATE_FAILURES, OUTCOMES, Finding, Record
from driftgate.policy import CHECKS, Policy
from driftgate.verdict.bets import OverBudget, WrongSampler, under_budget, wealth_under_budget
from driftgate.verdict.slices import MAX_MODELS, MODEL, REPEATED, WORDS, slices_of

TESTS = len(WORDS) + MAX_MODELS + 2
"""One for each slice, one for gross violations, and one for the sampler."""

REMEMBERED = 200_000
"""How many distinct replies are remembered, to know a repeat."""


REPEAT_SPACING = 250
"""Sampled requests that must pass before a repeat counts for coverage and freshness again."""

_CANDIDATES_FAULT = (*CANDIDATE_FAILURES, "candidate_bad_reply")


class FailTests:
    def __init__(self, policy: Policy) -> None:
        self._rules = policy.verdict
        self._threshold = TESTS / self._rules.alpha
        self.gross = OverBudget(self._rules.gross_budget, self._threshold)
        self.slices = {name: OverBudget(self._rules.budget, self._threshold) for name in WORDS}
        self.failed = False

    def add(self, names: list[str], findings: Sequence[Finding], base: bool) -> None:
        check = findings[0].check if findings else None
        for name in names:
            if (test := self.test_for(name)) and test.add(check):
                self.failed = True
        if base and self.gross.add(
            next((each.check for each in findings if each.gross), None) if check else None
        ):
            self.failed = True

    def test_for(self, name: str) -> OverBudget | None:
        if name not in self.slices and len(self.slices) < len(WORDS) + MAX_MODELS:
            assert name.startswith(MODEL)
            self.slices[name] = OverBudget(self._rules.budget, self._threshold)
        return self.slices.get(name)


class Window:
    """The share of the last few sampled requests of which something was true."""

    def __init__(self, size: int) -> None:
        self._values: deque[bool] = deque(maxlen=size)
        self.count = 0

    def add(self, value: bool) -> None:
        if len(self._values) == self._values.maxlen:
            self.count -= self._values[0]
        self._values.append(value)
        self.count += value

    def __len__(self) -> int:
        return len(self._values)

    @property
    def share(self) -> float:
        return self.count / len(self) if self._values else 0.0

    def steps_until(self, value: bool, enough: Callable[[float], bool]) -> int:
        """How many more of `value` it takes for the share to be enough."""
        future = copy.copy(self)
        future._values = self._values.copy()
        steps = 0
        while self._values and not enough(future.share):
            future.add(value)
            steps += 1
        return steps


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
        self.evidence = 0
        """Distinct replies that bear on `pass`."""
        self.against = 0
        """Those among them that are violations, or were flagged and never cleared."""
        self.since_gross: int | None = None
        self.checked = Window(policy.verdict.recent_audits)
        self.candidate_failures = Window(policy.verdict.recent_audits)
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
        outcome, base = record.outcome, "base" in record.traits.drawn
        self._sampled += 1
        self.outcomes[outcome] += 1
        if outcome in ("skipped", "error") and record.reason:
            self.unaudited[record.reason] += 1
        if record.build_changed:
            return
        self.levels.add(record.evidence)
        if record.choices:
            self._draws(record)
        checked = outcome in ("clean", "violation")
        judged = checked or record.flagged or outcome == "reference_fault"
        if judged:
            self._note(record)
        last_seen = self._replies.get(record.fingerprint)
        # One popular request must not stand in for all the traffic that went unchecked.
        if not checked or last_seen is None or self._sampled - last_seen >= REPEAT_SPACING:
            self._recent(record, checked, base)
        if not judged:
            return
        if last_seen is not None:
            self._repeat(record)
        else:
            self._toward_fail(record, slices_of(record.traits), base)
            if base and (checked or record.flagged):
                self.evidence += 1
                self.against += outcome != "clean"
                if outcome == "clean" and self.since_gross is not None:
                    self.since_gross += 1
        if record.findings:
            self._violating_replies.note(record.fingerprint, self._sampled)

    def proves_budget(self, more: int = 0, rate: float = 0) -> bool:
        """Whether the evidence is enough to pass, or would be after `more` audits with violations at
        `rate`."""
        rules, audits = self.policy.verdict, self.evidence + more
        return audits >= rules.min_audits and under_budget(
            audits, self.against + rate * more, rules.budget, rules.alpha
        )

    @property
    def wealth(self) -> tuple[float, float]:
        """Of the best bet on `fail`, which pays at `TESTS / alpha`, and that on `pass`, at `1 / alpha`."""
        tests = (*self.fail.slices.values(), self.fail.gross)
        against = max(self.sampler.wealth, *(test.wealth for test in tests))
        return against, wealth_under_budget(self.evidence, self.against, self.policy.verdict.budget)

    def _note(self, record: Record) -> None:
        """What even a repeat tells."""
        self.scoring_fault = record.scoring_fault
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
                self.evidence = self.against = 0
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

    def _recent(self, record: Record, checked: bool, base: bool) -> None:
        if base:
            self.checked.add(checked)
            self.candidate_failures.add(record.reason in _CANDIDATES_FAULT)
        if checked:
            self._replies.note(record.fingerprint, self._sampled)
        if record.outcome == "clean":
            self.last_clean = max(record.time, self.last_clean or 0)

    def _repeat(self, record: Record) -> None:
        """A fault can change the numbers and keep the tokens, so a clean reply may turn into a
        violation, once."""
        self.repeats += 1
        if record.fingerprint not in self._violating_replies:
            self._toward_fail(record, [REPEATED], base=False)
            self.against = min(self.evidence, self.against + bool(record.findings))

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
        self.fail.add(names, findings, base)
        if self.enforced is not self.fail:
            blocking = [finding for finding in findings if self.policy.action(finding.check) == "block"]
            self.enforced.add(names, blocking, base)
