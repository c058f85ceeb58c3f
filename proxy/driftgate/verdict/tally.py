"""The fold. Whatever is in doubt counts against `pass`, and never toward `fail`."""

from collections import Counter, OrderedDict, deque
from collections.abc import Sequence

from driftgate.evidence import CANDIDATE_FAILURES, OUTCOMES, Finding, Record
from driftgate.policy import CHECKS, Policy
from driftgate.verdict.bets import OverBudget, under_budget
from driftgate.verdict.slices import MAX_MODELS, MODEL, WORDS, slices_of

TESTS = len(WORDS) + MAX_MODELS + 1
"""One for each slice, and one for gross violations."""

REMEMBERED = 200_000
"""How many distinct replies are remembered, to know a repeat."""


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
            if (test := self.slices.get(name) or self._model_test(name)) and test.add(check):
                self.failed = True
        if base and self.gross.add(
            next((each.check for each in findings if each.gross), None) if check else None
        ):
            self.failed = True

    def _model_test(self, name: str) -> OverBudget | None:
        assert name.startswith(MODEL)
        if len(self.slices) < len(WORDS) + MAX_MODELS:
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


class Seen:
    def __init__(self) -> None:
        self._keys: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, key: str | None) -> bool:
        return key in self._keys

    def add(self, key: str | None) -> None:
        if key is not None:
            self._keys[key] = None
            if len(self._keys) > REMEMBERED:
                self._keys.popitem(last=False)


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
        self._replies = Seen()
        self._violating_requests = Seen()

    def add(self, record: Record) -> None:
        outcome, base = record.outcome, "base" in record.traits.drawn
        checked = outcome in ("clean", "violation")
        self.outcomes[outcome] += 1
        if outcome in ("skipped", "error") and record.reason:
            self.unaudited[record.reason] += 1
        if base:
            self.checked.add(checked)
            self.candidate_failures.add(record.reason in CANDIDATE_FAILURES)
        if not (checked or record.flagged or outcome == "reference_fault"):
            return
        self._note(record)
        if record.fingerprint in self._replies:
            self.repeats += 1
            return
        if checked:
            self._replies.add(record.fingerprint)
        self._toward_fail(record, base)
        if base and (checked or record.flagged):
            self.evidence += 1
            self.against += outcome != "clean"
            if outcome == "clean" and self.since_gross is not None:
                self.since_gross += 1

    def proves_budget(self, more: int = 0, rate: float = 0) -> bool:
        """Whether the evidence is enough to pass, or would be after `more` audits with violations at
        `rate`."""
        rules, audits = self.policy.verdict, self.evidence + more
        return audits >= rules.min_audits and under_budget(
            audits, self.against + rate * more, rules.budget, rules.alpha
        )

    def _note(self, record: Record) -> None:
        """What even a repeat tells."""
        self.scoring_fault = record.scoring_fault
        for choice in record.choices:
            self.applied.update(choice.measures.keys())
        if record.outcome == "clean":
            self.last_clean = max(record.time, self.last_clean or 0)
        elif any(finding.gross for finding in record.findings):
            self.since_gross = 0
        if record.waived != self.waived:
            if not set(self.waived) <= set(record.waived):  # what was gathered without a check is void
                self.evidence = self.against = 0
            self.waived = record.waived

    def _toward_fail(self, record: Record, base: bool) -> None:
        findings = record.findings
        if findings:
            # Noise forks even a greedy request into several replies. They are one piece of evidence.
            if record.request_fingerprint in self._violating_requests:
                return
            self._violating_requests.add(record.request_fingerprint)
        names = slices_of(record.traits)
        self.fail.add(names, findings, base)
        if self.enforced is not self.fail:
            blocking = [finding for finding in findings if self.policy.action(finding.check) == "block"]
            self.enforced.add(names, blocking, base)
